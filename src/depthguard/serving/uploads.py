"""The images among a form's parts, decoded at a bounded cost."""

import hashlib
import math
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from io import BytesIO

import torch
from starlette.exceptions import HTTPException
from torch import Tensor

from depthguard.data.files import count_pixels, identify, read_readings
from depthguard.errors import DepthguardError
from depthguard.models.preprocessing import Preprocessing
from depthguard.serving import buffers, forms
from depthguard.serving.admission import check_images, check_pixels, check_sides
from depthguard.serving.lanes import PER_BYTE, PER_IMAGE, PER_PIXEL, Meter, Overrun
from depthguard.serving.settings import Settings
from depthguard.serving.submissions import Submission

_PER_ROW = 2e-7  # seconds
_JPEG_SCAN = b"\xff\xda\x00"  # each is a pass over the pixels
_USUAL_SCANS = 10

_SMALL_READ = 128  # bytes
_READS_AT_A_TIME = 256
_ODD_READS = 1024  # small ones, which send a request to the slowest lane
_MOST_READS = 50_000
_SLOW_SECONDS = 1.0
_BYTES_FOR_A_READ = 1024  # a long file may make more small reads
_TEXT_FORMATS = (b"P1", b"P2", b"P3")  # which Pillow parses in Python, a block at a time
_TEXT_BLOCK = 2048
_READINGS_OF_A_STILL = 3  # with transparency


@dataclass(frozen=True)
class _File:
    name: str
    content: bytes


class _MeteredFile(BytesIO):
    """Decoders walk over padding in Python, a few bytes at a time. Here that work is seen, and stopped."""

    def __init__(self, content: bytes, meter: Meter) -> None:
        super().__init__(content)
        self._meter = meter
        self._small_reads = 0
        self._is_text = content.startswith(_TEXT_FORMATS)

    def read(self, size: int | None = -1, /) -> bytes:
        if self._is_text and size is not None and size > _TEXT_BLOCK:
            self._meter.give_way()
            size = _TEXT_BLOCK

        data = super().read(size)
        if len(data) >= _SMALL_READ:
            self._small_reads = max(self._small_reads - len(data) // _BYTES_FOR_A_READ, 0)
            self._meter.check()
            return data

        self._small_reads += 1
        if self._small_reads > _MOST_READS:
            raise Overrun(math.inf)
        if self._small_reads == _ODD_READS:
            self._meter.expect(_SLOW_SECONDS)
        if self._small_reads % _READS_AT_A_TIME == 0:
            self._meter.give_way()

        return data


def decode(
    body: bytes, boundary: bytes, preprocessing: Preprocessing, settings: Settings, meter: Meter
) -> Submission:
    """The readings that a scan of the form's files would check. Sizes are summed before any is decoded."""
    meter.expect(len(body) * PER_BYTE)
    files = _files(forms.parse(body, boundary, settings.request_images, meter), meter)
    if not files:
        raise forms.unreadable("it holds no file")

    check_images(len(files), settings)
    _check_cost(files, preprocessing, settings, meter)

    readings: list[Tensor] = []
    counts = []
    for file in files:
        room = min(_READINGS_OF_A_STILL * settings.max_images, settings.max_queue) - len(readings)
        found = _readings(file, room, preprocessing, settings, meter)
        readings += found
        counts.append(len(found))

    digests = [hashlib.sha256(file.content).hexdigest() for file in files] if settings.log else []
    return Submission(torch.stack(readings), counts, digests, [file.name for file in files])


def _readings(
    file: _File, most: int, preprocessing: Preprocessing, settings: Settings, meter: Meter
) -> list[Tensor]:
    source = _MeteredFile(file.content, meter)
    readings = read_readings(source, preprocessing, name=repr(file.name), max_pixels=settings.max_pixels)

    found: list[Tensor] = []
    with closing(readings):
        for reading in readings:
            if len(found) == most:
                raise HTTPException(413, "too many images, with each frame counted: send fewer in a request")

            found.append(reading)
            meter.check()

    return found


def _files(parts: Sequence[forms.FormPart], meter: Meter) -> list[_File]:
    """Every part but the plain text fields. One without a file name goes by its field's."""
    files = []
    for part in parts:
        content = part.content.joined()
        _, options = part.header(b"content-disposition")
        kind, _ = part.header(b"content-type")

        is_declared = b"filename" in options or kind.lower().startswith((b"image/", b"multipart/"))
        if is_declared or not forms.is_text(content, meter) or _size(content, meter):
            name = options.get(b"filename", options.get(b"name", b""))
            files.append(_File(_text(name), content))

        meter.check()

    return files


def _text(name: bytes) -> str:
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.decode("latin-1")


def _check_cost(
    files: Sequence[_File], preprocessing: Preprocessing, settings: Settings, meter: Meter
) -> None:
    pixels = 0
    seconds = len(files) * (PER_IMAGE + math.prod(preprocessing.shape[1:]) * PER_PIXEL)
    meter.expect(seconds)

    for file in files:
        width, height = _size(file.content, meter) or (0, 0)  # reading it will say what is wrong
        check_sides(width, height)

        is_jpeg = file.content.startswith(b"\xff\xd8")
        scans = buffers.count(file.content, _JPEG_SCAN, meter) if is_jpeg else 0
        in_all_frames = _pixels(file.content, preprocessing, meter)
        pixels += in_all_frames
        seconds += in_all_frames * PER_PIXEL * max(scans / _USUAL_SCANS, 1) + height * _PER_ROW

    check_pixels(pixels, settings)
    meter.expect(seconds)


def _pixels(content: bytes, preprocessing: Preprocessing, meter: Meter) -> int:
    with suppress(DepthguardError):
        return count_pixels(_MeteredFile(content, meter), preprocessing)

    return 0


def _size(content: bytes, meter: Meter) -> tuple[int, int] | None:
    with suppress(Exception), identify(_MeteredFile(content, meter)) as picture:
        return picture.size

    return None
