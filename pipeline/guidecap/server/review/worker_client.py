"""The server's side of the worker: a separate process, so that inference never holds the server's GIL."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
from queue import SimpleQueue

from guidecap.compute.process import configure_process
from guidecap.server.review.messages import CaptionChanges, Cursor, Ranking, Status, WorkerSetup

WORKER_NICENESS = 5  # the server and the browser go first, but a concurrent `dvc repro` does not starve it


class WorkerClient:
    """Holds the worker's latest `status` and `ranking`."""

    def __init__(self, connection: Connection) -> None:
        self.status = Status("Loading the model…")
        self.ranking = Ranking([], {})
        self._connection = connection
        self._sender = ThreadPoolExecutor(1)
        threading.Thread(target=self._receive_results, daemon=True).start()

    def send_request(self, request: WorkerSetup | CaptionChanges | Cursor) -> None:
        """Return at once. If the worker has exited, `status` says so and `request` is dropped."""
        self._sender.submit(self._connection.send, request)

    def _receive_results(self) -> None:
        try:
            while True:
                match self._connection.recv():
                    case Status() as status:
                        self.status = status
                    case Ranking() as ranking:
                        self.ranking = ranking
        except EOFError, OSError:
            message = "Drafting has stopped: see the terminal. Edits are still saved."
            self.status = Status(message, has_failed=True)


@contextmanager
def start_worker(setup: WorkerSetup) -> Iterator[WorkerClient]:
    context = multiprocessing.get_context("spawn")
    server_connection, worker_connection = context.Pipe()
    process = context.Process(target=_run_worker, args=(worker_connection,))
    with worker_connection:
        process.start()
    try:
        client = WorkerClient(server_connection)
        client.send_request(setup)
        yield client
    finally:
        process.kill()  # all of its writes are atomic
        process.join()


def _run_worker(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C also reaches the server, which ends this process
    if hasattr(os, "nice"):
        os.nice(WORKER_NICENESS)
    configure_process()
    setup = connection.recv()
    os.chdir(setup.project_directory)
    requests: SimpleQueue[CaptionChanges | Cursor] = SimpleQueue()
    threading.Thread(target=_receive_requests, args=(connection, requests), daemon=True).start()

    from guidecap.server.review.worker import Worker

    Worker(setup, connection.send).process_requests(requests)


def _receive_requests(connection: Connection, requests: SimpleQueue[CaptionChanges | Cursor]) -> None:
    try:
        while True:
            requests.put(connection.recv())
    finally:
        os._exit(0)  # the server was killed
