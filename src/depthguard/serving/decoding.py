"""From a request's body to its images: what the workers run, and the limits that they get."""

import math
import os
import zlib
from collections.abc import Sequence

from starlette.exceptions import HTTPException

from depthguard.models.preprocessing import Preprocessing
from depthguard.serving import protocol, uploads
from depthguard.serving.admission import Body, check_size
from depthguard.serving.settings import Settings
from depthguard.serving.submissions import Submission
from depthguard.serving.workers import Limits, Workers

_GZIP_OR_DEFLATE = zlib.MAX_WBITS + 32  # zlib tells them apart by the header

_QUICK_MEMORY = 2**28
_BYTES_FOR_A_PIXEL = 32  # while a file is decoded and resized
_BYTES_FOR_A_BYTE = 24  # of JSON, once its numbers are Python's objects
_BYTES_FOR_A_VALUE = 12  # of the result, with its copies


def workers_for(preprocessing: Preprocessing, settings: Settings) -> Workers:
    spare_cores = min(max((os.cpu_count() or 1) // 2, 2), 4)
    quick = Limits(
        spare_cores, settings.max_queue, seconds=0.25, deadline=5, memory=_QUICK_MEMORY, niceness=5
    )

    decoding = max(_BYTES_FOR_A_PIXEL * settings.max_pixels, _BYTES_FOR_A_BYTE * settings.body_bytes)
    result = _BYTES_FOR_A_VALUE * settings.request_readings * math.prod(preprocessing.shape)
    memory = max(decoding + result, _QUICK_MEMORY)
    slow = Limits(workers=1, requests=16, seconds=15, deadline=60, memory=memory, niceness=10)

    return Workers(preprocessing, quick, slow)


def decode_form(body: Body, boundary: bytes, settings: Settings, preprocessing: Preprocessing) -> Submission:
    return uploads.decode(_inflated(body, settings), boundary, preprocessing, settings)


def decode_tensor(
    body: Body,
    json_length: str | None,
    offered: Sequence[str],
    settings: Settings,
    preprocessing: Preprocessing,
) -> protocol.Inference:
    return protocol.decode(_inflated(body, settings), json_length, offered, preprocessing, settings)


def _inflated(body: Body, settings: Settings) -> bytes:
    if body.encoding == "identity":
        return body.content

    inflater = zlib.decompressobj(_GZIP_OR_DEFLATE)
    try:
        inflated = inflater.decompress(body.content, settings.body_bytes + 1)
    except zlib.error as error:
        raise HTTPException(
            400, f"the body is not {body.encoding} data ({error}): check its header"
        ) from None

    check_size(len(inflated), settings)
    if not inflater.eof or inflater.unused_data:
        raise HTTPException(
            400, f"the body is not one whole {body.encoding} stream: compress it in one piece"
        )

    return inflated
