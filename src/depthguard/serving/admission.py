"""Which requests get in: the token, the limits on one request, and the capacity for all of them."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from depthguard.serving.settings import Settings

_ENCODINGS = ("identity", "gzip", "deflate")
_FULL_BODIES = 8  # the memory for request bodies, in bodies of the largest size
_BODY_SECONDS = 60
_LONGEST_SIDE = 2**16 - 1  # as in JPEG


def check_token(request: Request, settings: Settings) -> None:
    token = settings.token
    if token is None:
        return

    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), token.encode()):
        raise HTTPException(
            401,
            "the token is missing or wrong: send the header 'Authorization: Bearer TOKEN'",
            {"WWW-Authenticate": "Bearer"},
        )


def check_size(size: int, settings: Settings) -> None:
    if size > settings.body_bytes:
        raise HTTPException(
            413,
            f"the body is too large: the limit is {settings.max_body_mb} MiB; send fewer or smaller images",
        )


def check_images(count: int, settings: Settings) -> None:
    if count > settings.request_images:
        raise HTTPException(
            413, f"too many images: the limit is {settings.request_images} in a request; split it"
        )


def check_pixels(count: int, settings: Settings) -> None:
    if count > settings.max_pixels:
        raise HTTPException(
            413,
            f"too many pixels: the limit is {settings.max_pixels:,} in a request; "
            "send fewer or smaller images",
        )


def check_sides(width: int, height: int) -> None:
    """A narrow strip costs far more to decode and resize than its pixels suggest."""
    if max(width, height) > _LONGEST_SIDE:
        raise HTTPException(
            413, f"an image is {width}×{height}: the limit is {_LONGEST_SIDE:,} pixels on a side; resize it"
        )


@dataclass(frozen=True)
class Body:
    parts: list[bytes]
    encoding: str


@dataclass(eq=False)
class Share:
    """What one request holds."""

    images: int = 0
    size: int = 0  # bytes of its body


class Capacity:
    """Counts what accepted requests hold. It is used on the event loop only.

    A request takes its place in the queue once its images are decoded, so a stalled upload holds only the
    bytes that it has sent.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

        self._images = 0
        self._size = 0
        self._shares: set[Share] = set()

    @property
    def queued(self) -> int:
        """Images that await an answer. A request that is not yet decoded counts as one."""
        return sum(share.images or 1 for share in self._shares)

    @contextmanager
    def place(self) -> Iterator[Share]:
        """One request's share. A full queue refuses the request unread."""
        if self._images >= self._settings.max_queue:
            raise _full()

        share = Share()
        self._shares.add(share)
        try:
            yield share
        finally:
            self._shares.remove(share)
            self._images -= share.images
            self._size -= share.size

    def enqueue(self, share: Share, images: int) -> None:
        if self._images + images > self._settings.max_queue:
            raise _full()

        self._images += images
        share.images += images

    async def read_body(self, request: Request, share: Share) -> Body:
        check_size(int(request.headers.get("content-length", 0)), self._settings)

        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in _ENCODINGS:
            raise HTTPException(415, f"cannot read the encoding {encoding!r}: use gzip, deflate or none")

        parts = []
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for part in request.stream():
                    self._reserve(share, len(part))
                    parts.append(part)
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(
                408, "the body did not arrive in time: send it again", {"Connection": "close"}
            ) from None

        return Body(parts, encoding)

    def _reserve(self, share: Share, size: int) -> None:
        """A body leaves at least its own size free, so that large ones cannot shut small ones out."""
        grown = share.size + size
        check_size(grown, self._settings)
        if self._size + size + grown > _FULL_BODIES * self._settings.body_bytes:
            raise _full()

        self._size += size
        share.size = grown


def _full() -> HTTPException:
    return HTTPException(503, "the queue is full: try again shortly", {"Retry-After": "1"})
