"""Senders that misbehave, for the load benchmark. They reach only its own server, on loopback."""

import gzip
import socket
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from io import BytesIO

from PIL import Image

HOST = "127.0.0.1"
INFER = "/v2/models/guard/infer"
SENDERS = 4
TOKEN = "benchmark"  # abusers have it too, or they would be turned away at once
AUTHORISED = f"Authorization: Bearer {TOKEN}\r\n"
MEBIBYTE = 2**20

# Given the server's port and a stack that closes when the abuse ends, it starts the abuse.
Abuse = Callable[[int, ExitStack], None]


@contextmanager
def abused(port: int, name: str) -> Iterator[None]:
    with ExitStack() as stack:
        ABUSES[name](port, stack)
        yield


def nested_json(port: int, stack: ExitStack) -> None:
    """60 KB of gzip that holds 15 million lists."""
    head = b'{"inputs":[{"name":"images","datatype":"UINT8","shape":[1,32,32,3],"data":['
    body = gzip.compress(head + b"[0]," * 15_000_000 + b"[0]]}]}")
    repeat(port, stack, INFER, body, {"Content-Encoding": "gzip"})


def long_json(port: int, stack: ExitStack) -> None:
    """27 million numbers that agree with their shape, so that all are read."""
    head = b'{"inputs":[{"name":"images","datatype":"UINT8","shape":[1,3000,3000,3],"data":['
    body = gzip.compress(head + b"0," * (27_000_000 - 1) + b"0]}]}")
    repeat(port, stack, INFER, body, {"Content-Encoding": "gzip"})


def idle_connections(port: int, stack: ExitStack) -> None:
    for _ in range(min(3000, spare_files())):
        hold(port, stack, b"")


def stalled_uploads(port: int, stack: ExitStack) -> None:
    """More than the queue has places, and more bytes than the server keeps."""
    head = f"POST {INFER} HTTP/1.1\r\nHost: x\r\n{AUTHORISED}Content-Length: {64 * MEBIBYTE}\r\n\r\n".encode()
    for size in [60 * MEBIBYTE] * 10 + [1] * min(1100, spare_files()):
        hold(port, stack, head + bytes(size))


def unread_answers(port: int, stack: ExitStack) -> None:
    for _ in range(50):
        hold(port, stack, f"GET /metrics HTTP/1.1\r\nHost: x\r\n{AUTHORISED}\r\n".encode() * 5000)


def padded_files(port: int, stack: ExitStack) -> None:
    """A small JPEG with 30 MiB of fill bytes before its first marker."""
    file = BytesIO()
    Image.new("RGB", (32, 32)).save(file, "JPEG")
    upload(port, stack, file.getvalue()[:2] + b"\xff" * (30 * MEBIBYTE) + file.getvalue()[2:])


def narrow_files(port: int, stack: ExitStack) -> None:
    upload(port, stack, blank_png(1, 50_000_000))


def huge_files(port: int, stack: ExitStack) -> None:
    """48 KB that are within every limit, and so are decoded."""
    upload(port, stack, blank_png(7000, 7000))


ABUSES: dict[str, Abuse] = {
    "nested-json": nested_json,
    "long-json": long_json,
    "idle-connections": idle_connections,
    "stalled-uploads": stalled_uploads,
    "unread-answers": unread_answers,
    "padded-files": padded_files,
    "narrow-files": narrow_files,
    "huge-files": huge_files,
}


def blank_png(width: int, height: int) -> bytes:
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0),
        b"IDAT": zlib.compress(bytes((width + 1) * height)),
        b"IEND": b"",
    }

    file = b"\x89PNG\r\n\x1a\n"
    for kind, data in chunks.items():
        file += len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    return file


def upload(port: int, stack: ExitStack, file: bytes) -> None:
    body = b'--b\r\nContent-Disposition: form-data; name="f"; filename="f"\r\n\r\n' + file + b"\r\n--b--\r\n"
    repeat(port, stack, "/check", body, {"Content-Type": "multipart/form-data; boundary=b"})


def repeat(port: int, stack: ExitStack, path: str, body: bytes, headers: dict[str, str]) -> None:
    """Each sender asks again as soon as it is answered."""
    headers = headers | {"Authorization": f"Bearer {TOKEN}"}
    stop = threading.Event()

    def send() -> None:
        line = HTTPConnection(HOST, port, timeout=300)
        while not stop.is_set():
            try:
                line.request("POST", path, body, headers)
                line.getresponse().read()
            except (OSError, HTTPException):
                line.close()
        line.close()

    for _ in range(SENDERS):
        sender = threading.Thread(target=send)
        sender.start()
        stack.callback(sender.join)

    stack.callback(stop.set)


def hold(port: int, stack: ExitStack, sent: bytes) -> None:
    line = stack.enter_context(socket.create_connection((HOST, port), timeout=30))
    with suppress(OSError):
        line.sendall(sent)


def spare_files() -> int:
    import resource

    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 100
