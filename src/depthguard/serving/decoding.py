"""From a request's body to its images: what the workers run, and the limits that they get."""

import math
import os
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from starlette.exceptions import HTTPException

from depthguard.data.batch import Batch
from depthguard.models.preprocessing import Preprocessing
from depthguard.serving import protocol, uploads
from depthguard.serving.admission import Body, check_size
from depthguard.serving.settings import Settings
from depthguard.serving.workers import Limits, T, Work, Workers

_GZIP_OR_DEFLATE = zlib.MAX_WBITS + 32  # zlib tells them apart by the header

_QUICK_MEMORY = 2**28
_QUICK_BODY_MB = 8
_QUICK_PIXELS = 16_000_000  # a phone's usual photograph has 12 million
_SMALL_TENSOR = 2**18  # bytes

_BYTES_FOR_A_PIXEL = 32  # while a file is decoded and resized
_BYTES_FOR_A_BYTE = 24  # of JSON, once its numbers are Python's objects
_BYTES_FOR_A_VALUE = 12  # of the result, with its copies


def workers_for(preprocessing: Preprocessing, settings: Settings) -> Workers:
    quick = Limits(
        replace(
            settings,
            max_body_mb=min(settings.max_body_mb, _QUICK_BODY_MB),
            max_pixels=min(settings.max_pixels, _QUICK_PIXELS),
        ),
        workers=min(max((os.cpu_count() or 1) // 2, 2), 4),
        requests=settings.max_queue,
        seconds=0.25,
        deadline=5,
        memory=_QUICK_MEMORY,
        niceness=5,
    )

    decoding = max(_BYTES_FOR_A_PIXEL * settings.max_pixels, _BYTES_FOR_A_BYTE * settings.body_bytes)
    result = _BYTES_FOR_A_VALUE * settings.request_readings * math.prod(preprocessing.shape)
    memory = max(decoding + result, _QUICK_MEMORY)
    slow = Limits(settings, workers=1, requests=16, seconds=15, deadline=60, memory=memory, niceness=10)

    return Workers(preprocessing, quick, slow)


async def decode_form(body: Body, boundary: bytes, workers: Workers) -> Batch:
    return await workers.run(
        partial(_inflating, body.encoding, partial(uploads.decode, boundary)), body.parts
    )


async def decode_tensor(
    body: Body, json_length: str | None, offered: Sequence[str], workers: Workers
) -> protocol.Inference:
    """A small raw tensor of the model's size has nothing to decode, and would cost more to send away."""
    decode = partial(protocol.decode, json_length, offered)

    if body.encoding == "identity" and sum(map(len, body.parts)) <= _SMALL_TENSOR:
        content = b"".join(body.parts)
        if protocol.is_final(content, json_length, workers.preprocessing):
            return decode(content, workers.preprocessing, workers.settings)

    return await workers.run(partial(_inflating, body.encoding, decode), body.parts)


def _inflating(
    encoding: str, decode: Work[T], content: bytes, preprocessing: Preprocessing, settings: Settings
) -> T:
    if encoding != "identity":
        content = _inflated(content, encoding, settings)

    return decode(content, preprocessing, settings)


def _inflated(content: bytes, encoding: str, settings: Settings) -> bytes:
    inflater = zlib.decompressobj(_GZIP_OR_DEFLATE)
    try:
        inflated = inflater.decompress(content, settings.body_bytes + 1)
    except zlib.error as error:
        raise HTTPException(400, f"the body is not {encoding} data ({error}): check its header") from None

    check_size(len(inflated), settings)
    if not inflater.eof or inflater.unused_data:
        raise HTTPException(400, f"the body is not one whole {encoding} stream: compress it in one piece")

    return inflated
