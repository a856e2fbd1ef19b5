"""A server's socket and token. A command opens it before loading a model, so that it fails quickly."""

import errno
import importlib.util
import ipaddress
import os
import re
import secrets
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from guidecap.base.errors import UserError
from guidecap.server.access import AccessPolicy

if TYPE_CHECKING:
    import uvicorn
    from fastapi import FastAPI

DEFAULT_HOST = "127.0.0.1"
TOKEN_VARIABLE = "GUIDECAP_TOKEN"  # not an option, because other users can read a command line
MIN_TOKEN_LENGTH = 16
TOKEN_HINT = f'Set it with: export {TOKEN_VARIABLE}="$(openssl rand -hex 24)"'
SHUTDOWN_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Listener:
    server_socket: socket.socket
    policy: AccessPolicy

    @property
    def url(self) -> str:
        """The base URL, with the assigned port if 0 was requested, and no trailing slash."""
        address, port, *_ = self.server_socket.getsockname()
        return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"

    def create_server(self, app: FastAPI) -> uvicorn.Server:
        import uvicorn

        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws="none",
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        return uvicorn.Server(config)

    def run_app(self, app: FastAPI) -> None:
        """Serve `app` until SIGINT or SIGTERM."""
        self.create_server(app).run([self.server_socket])


@contextmanager
def open_listener(
    host: str, port: int, *, generate_token: bool = False, allowed_hosts: Iterable[str] = ()
) -> Iterator[Listener]:
    """Listen on `host` and `port`; port 0 selects a free one.

    The token is that of the environment, or else a random one if `generate_token` is set. Only a loopback
    address may have none.
    """
    if not all(map(importlib.util.find_spec, ["fastapi", "uvicorn"])):
        raise UserError(
            "This command needs FastAPI and uvicorn, which are not installed",
            hint="Install guidecap with its server extra, guidecap[server].",
        )
    token = _read_token() or (secrets.token_urlsafe(24) if generate_token else None)
    try:
        (family, *_, address), *_ = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except socket.gaierror, UnicodeError:
        raise UserError(f'--host "{host}" is not an IP address or a known host name') from None
    host_names = {host, *allowed_hosts}
    if not ipaddress.ip_address(address[0]).is_loopback:
        if token is None:
            cause = f"--host {host} is reachable from other machines, so {TOKEN_VARIABLE} is required"
            raise UserError(cause, hint=TOKEN_HINT)
        host_names.add(socket.gethostname())
    try:
        server_socket = socket.create_server(address, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            hint = "Choose another with --port; --port 0 selects a free one."
            raise UserError(f"Port {port} is already in use on {host}", hint=hint) from None
        reason = os.strerror(error.errno or 0)
        raise UserError(f"Cannot listen on --host {host} and --port {port}: {reason}") from None
    with server_socket:
        # asyncio sets this only on sockets that it creates. Without it, a response waits for a delayed ACK.
        server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield Listener(server_socket, AccessPolicy(token, frozenset(map(str.lower, host_names))))


def _read_token() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE)
    if token and not (len(token) >= MIN_TOKEN_LENGTH and re.fullmatch(r"[!-~]+", token)):
        cause = f"{TOKEN_VARIABLE} must have at least {MIN_TOKEN_LENGTH} ASCII characters, and no spaces"
        raise UserError(cause, hint=TOKEN_HINT)
    return token or None
