"""Running the service on a port until a signal stops it."""

import ipaddress
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from depthguard.errors import DepthguardError, first_line
from depthguard.serving.reloading import spare_what_lasts
from depthguard.serving.settings import TOKEN_VARIABLE

# Longer than load balancers keep an idle connection, so that they never write to a closed one.
_KEEP_ALIVE_SECONDS = 75
_SHUTDOWN_SECONDS = 20  # Kubernetes waits for 30, and the log and the history are still to be written

_LONGEST_HEAD = 2**16  # bytes
_MOST_PIPELINED = 64  # requests that wait on one connection


class _BoundedProtocol(HttpToolsProtocol):
    """uvicorn's quick parser, which by itself would keep any length of headers and any number of requests."""

    _head_bytes = 0
    _unanswered: tuple[RequestResponseCycle, ...] = ()

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)

        if self._head_bytes > _LONGEST_HEAD and not self.transport.is_closing():
            self.send_400_response("The headers are too long.")

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= _MOST_PIPELINED:
            raise OverflowError  # the parser stops, and uvicorn answers 400 and closes

        super().on_headers_complete()

        cycles = (*self._unanswered, self.cycle)
        self._unanswered = tuple(cycle for cycle in cycles if cycle and not cycle.response_complete)

    def connection_lost(self, exc: Exception | None) -> None:
        # uvicorn tells only the last request of a pipeline, and the one at work would log a traceback.
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()

        super().connection_lost(exc)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()


def listen(host: str, port: int, *, loopback_only: bool) -> socket.socket:
    """Port 0 takes any free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        *_, address = socket.getaddrinfo(host.strip("[]") or None, port, family, flags=socket.AI_PASSIVE)[0]
        if loopback_only and not ipaddress.ip_address(address[0]).is_loopback:
            raise DepthguardError(
                f"anyone who can reach {host} could query the guard: "
                f"set {TOKEN_VARIABLE}, or give --allow-anyone"
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise DepthguardError(
            f"cannot listen on {host} port {port} ({first_line(error)}): choose another --host or --port"
        ) from error

    # Connections inherit this. Without it, each answer's body waits for the header to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    return listener


def make_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=_BoundedProtocol,
        proxy_headers=False,  # any sender can write X-Forwarded-For
        lifespan="on",
        ws="none",
        log_level="error",  # any sender could fill the disk with warnings
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )

    return uvicorn.Server(config)


def run(app: ASGIApp, listener: socket.socket, announce: Callable[[str], None]) -> None:
    """On SIGTERM or SIGINT, stop listening, answer what was accepted, and return."""
    server = make_server(app)
    server.config.load()
    spare_what_lasts()

    def stop(*_: object) -> None:
        server.should_exit = True

    # uvicorn raises the signal again once it has finished, which would end the process as killed.
    with ExitStack() as undo:
        for number in (signal.SIGTERM, signal.SIGINT):
            previous = signal.signal(number, stop)
            undo.callback(signal.signal, number, previous)

        announce(_url(listener))
        server.run([listener])


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
