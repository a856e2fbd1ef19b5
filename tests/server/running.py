"""Run an application on a real socket, in a thread of the test process."""

import threading
from contextlib import contextmanager


@contextmanager
def run_in_thread(listener, app):
    """Yield the base URL. The socket is already listening, so a request waits for the server to start."""
    server = listener.create_server(app)
    thread = threading.Thread(target=server.run, args=([listener.server_socket],))
    url = listener.url
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()
