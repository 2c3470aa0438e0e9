"""Running the service on a port until a signal stops it."""

import ipaddress
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack

import uvicorn
from starlette.types import ASGIApp

from depthguard.errors import DepthguardError, first_line
from depthguard.serving.reloading import spare_what_lasts
from depthguard.serving.settings import TOKEN_VARIABLE

# Longer than load balancers keep an idle connection, so that they never write to a closed one.
_KEEP_ALIVE_SECONDS = 75
_SHUTDOWN_SECONDS = 20  # Kubernetes waits for 30, and the log and the history are still to be written

_LONGEST_HEAD = 2**16  # bytes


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
        # The quicker httptools bounds neither headers nor pipelines, takes a trailer for a header, and loses
        # the body of a request that offers HTTP/2.
        http="h11",
        h11_max_incomplete_event_size=_LONGEST_HEAD,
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
