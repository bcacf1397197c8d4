"""Listening, until a signal says to stop."""

import signal
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from kernelgate.service.core.errors import BadInput, Unfinished
from kernelgate.service.web import safety

MAX_HEAD_BYTES = 64 << 10  # a request's address and headers
_GRACE_SECONDS = 5  # for the requests in hand


class _Connection(H11Protocol):
    """Its requests share `scope["state"]["connection"]`. httptools' protocol would take headers of any size."""

    def __init__(self, app_state: dict[str, Any], **more: Any) -> None:
        super().__init__(app_state=app_state | {"connection": {}}, **more)


def listen(host: str, port: int, token: str | None) -> socket.socket:
    host = host.strip().removeprefix("[").removesuffix("]")
    if not token and not safety.is_loopback(host):
        raise BadInput(f"--host {host} would let other machines in; set KERNELGATE_TOKEN to a long random secret first")
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, ValueError) as error:
        raise BadInput(f"--host: {host!r} isn't an address of this machine ({error})") from None
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    # Made with its protocol, or asyncio leaves Nagle's algorithm on, and each reply waits 40 ms.
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except OSError as error:
        listener.close()
        raise Unfinished(
            f"can't listen on {host}, port {port}: {error.strerror}; choose another with --host or --port"
        ) from None
    return listener


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def config_for(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        http=_Connection,
        h11_max_incomplete_event_size=MAX_HEAD_BYTES,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )


def serve(app: ASGIApp, listener: socket.socket, ready: Callable[[], None]) -> None:
    server = uvicorn.Server(config_for(app))
    # Uvicorn raises the signal again once it has stopped. These stay, so that it can't cut the clean-up short.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    ready()
    server.run([listener])
