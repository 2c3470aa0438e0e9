"""Reading one image file: identify it, check its size, decode it, and give its readings.

A reading is one way in which a program may turn the file into the model's input. Most files have one.
Each frame or page is another, and transparency and orientation add more (see ``frame_pixels``).
"""

import os
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from inspect import iscoroutinefunction
from io import BytesIO, TextIOBase
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import torch
from PIL import Image
from torch import Tensor

from depthguard.data.decoders.dicom import open_dicom
from depthguard.data.decoders.frames import Both, Decoder, Size, size_of
from depthguard.data.decoders.pillow import PillowDecoder, as_frame, is_tagged, open_picture
from depthguard.data.frame_pixels import render
from depthguard.data.imageset import ImageSet
from depthguard.errors import DepthguardError, DepthguardWarning, first_line, warn
from depthguard.models.picture_functions import OwnFunction
from depthguard.models.preprocessing import Preprocessing

MAX_PIXELS = 210_000_000  # a 200-megapixel camera gives 201 million
MAX_SIDE = 1_000_000  # libpng's limit too: each row costs time, however short it is
MAX_FRAMES = 256
MAX_BYTES = 2**30
READINGS_OF_A_FRAME = 7  # at most
THREADS = min(os.cpu_count() or 1, 8)  # that decode at once

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_LONG_PATH = 255
_LARGE_PIXELS = 30_000_000
_large_picture_lock = threading.RLock()


@dataclass(frozen=True)
class Encoded:
    """An image file that is held in memory."""

    content: bytes
    name: str = "the image"  # for an error

    @classmethod
    def of(cls, upload: Any) -> "Encoded":
        """Bytes, or all of an open binary file, which is left where it was."""
        if isinstance(upload, bytes | bytearray | memoryview):
            return cls(bytes(upload))

        name = getattr(upload, "name", None)
        name = name if isinstance(name, str) else cls.name
        with _reading(upload, name):
            return cls(_content(upload), name)


def is_upload(value: Any) -> bool:
    """Whether this is the bytes of a file, or an open file."""
    is_file = callable(getattr(value, "read", None)) and not isinstance(value, ImageSet)

    return is_file or isinstance(value, bytes | bytearray | memoryview)


Source = str | os.PathLike[str] | Encoded | BinaryIO


def read_readings(
    source: Source, preprocessing: Preprocessing, *, name: str | None = None, max_pixels: int = MAX_PIXELS
) -> Generator[Tensor, None, None]:
    """Every reading of a path or a seekable binary file, as C×H×W floats. A guard must check them all.

    The first is the first frame without its transparency. ``name`` is what an error calls the file, and
    ``max_pixels`` is for all its frames together.
    """
    with _reading(source, name), _decoder(source, preprocessing) as decoder:
        sizes = list(islice(decoder.sizes(), MAX_FRAMES + 1))
        _check_sizes(sizes, max_pixels)

        readings = _render_frames(decoder, sizes, preprocessing, max_pixels)
        yield from _distinct(_with_own_reading(readings, decoder, preprocessing))


def read_first(source: Source, preprocessing: Preprocessing, *, name: str | None = None) -> Tensor:
    """The first reading alone. That is enough for images that are trusted, such as those of a fit."""
    with _reading(source, name), _decoder(source, preprocessing) as decoder:
        width, height = next(decoder.sizes())
        _check_sizes([(width, height)], MAX_PIXELS)

        with _turn_to_decode(width * height):
            readings = (reading for frame in decoder.frames() for reading in render(frame, preprocessing))
            return next(_with_own_reading(readings, decoder, preprocessing))


def picture_readings(picture: Image.Image, preprocessing: Preprocessing) -> Iterator[Tensor]:
    """Every reading of the current frame of a picture that is already open, which is left as it is."""
    with _reading(picture, None):
        _check_sizes([picture.size], MAX_PIXELS)
        readings = render(as_frame(picture), preprocessing)
        if isinstance(preprocessing.resize, OwnFunction):
            readings = _around(readings, picture.copy(), is_tagged(picture), preprocessing)
        yield from _distinct(readings)

        if getattr(picture, "is_animated", False):
            warn("only the current frame of an open picture is checked: give its path to check every frame")


def frame_sizes(source: Source, preprocessing: Preprocessing) -> list[Size]:
    """The width and height of each frame, found without decoding."""
    with _reading(source, None), _decoder(source, preprocessing) as decoder:
        return list(islice(decoder.sizes(), MAX_FRAMES + 1))


# Opening


@contextmanager
def _reading(source: Source | Image.Image, name: str | None) -> Iterator[None]:
    """Turn any error into one line that names the file."""
    try:
        yield
    except (DepthguardWarning, MemoryError):  # neither says anything of the file
        raise
    except DepthguardError as error:
        raise DepthguardError(f"cannot read {_name(source, name)}: {error}") from error
    except Exception as error:  # decoders raise many kinds of error on damaged bytes
        reason = getattr(error, "strerror", None) or f"it is truncated or damaged ({first_line(error)})"
        raise DepthguardError(f"cannot read {_name(source, name)}: {reason}") from error


def _name(source: Source | Image.Image, name: str | None) -> str:
    if name:
        return name
    if isinstance(source, Encoded):
        return source.name

    return str(source)[:_LONG_PATH] if isinstance(source, str | os.PathLike) else "the image"


@contextmanager
def _decoder(source: Source, preprocessing: Preprocessing) -> Iterator[Decoder]:
    """The content chooses the library, and the file's name plays no part."""
    with ExitStack() as stack:
        file = stack.enter_context(_opened(source))
        _check_length(file)
        file.seek(0)
        start = file.read(132)

        if start[128:] != b"DICM":
            yield _picture_decoder(file, start, preprocessing, stack)
            return

        # DICOM leaves its first 128 bytes free, so other programs may find a picture of their own there.
        decoder: Decoder = open_dicom(file)
        if _opens_as_a_picture(file):
            decoder = Both(decoder, _picture_decoder(file, start, preprocessing, stack))

        yield decoder


def _picture_decoder(file: BinaryIO, start: bytes, preprocessing: Preprocessing, stack: ExitStack) -> Decoder:
    decoder = _tiff_decoder(file, preprocessing, stack) if start.startswith(_TIFF_SIGNATURES) else None

    return decoder or PillowDecoder(stack.enter_context(open_picture(file)), file, preprocessing.bits)


def _opens_as_a_picture(file: BinaryIO) -> bool:
    try:
        open_picture(file)
    except MemoryError:
        raise
    except Exception:
        return False

    return True


def _tiff_decoder(file: BinaryIO, preprocessing: Preprocessing, stack: ExitStack) -> Decoder | None:
    from tifffile import TiffFile

    from depthguard.data.decoders.tiff import choose_decoder

    file.seek(0)
    # OME metadata may name other files, which must not be opened.
    tiff = stack.enter_context(TiffFile(file, name="image.tif", _multifile=False))
    return choose_decoder(tiff, file, preprocessing.channels)


def _content(file: Any) -> bytes:
    if isinstance(file, TextIOBase):
        raise DepthguardError("it is open as text; open it with 'rb'")
    if iscoroutinefunction(file.read):
        raise DepthguardError("it is read asynchronously; give `await file.read()`")
    if getattr(file, "closed", False):
        raise DepthguardError("it is closed")

    if not getattr(file, "seekable", lambda: False)():
        content = bytearray()
        while len(content) <= MAX_BYTES and (chunk := file.read(2**20)):
            content += chunk
        return bytes(content)

    position = file.tell()
    try:
        _check_length(file)
        file.seek(0)
        return file.read()
    finally:
        file.seek(position)


def refuse_long_path(path: Path) -> None:
    if len(str(path)) > _LONG_PATH and not os.path.exists(path):  # noqa: PTH110, never raises
        raise DepthguardError(
            f"there is no file {str(path)[:60]}…: text is taken for a path, so decode any base64 to bytes"
        )


def _opened(source: Source) -> AbstractContextManager[BinaryIO]:
    if isinstance(source, Encoded):
        return BytesIO(source.content)
    if not isinstance(source, str | os.PathLike):
        return nullcontext(source)

    path = Path(source)
    refuse_long_path(path)
    if not path.is_file():  # opening a pipe would wait for ever
        raise DepthguardError("it is not a file" if path.exists() else "it does not exist; check the path")

    return path.open("rb")


# Limits


def _check_length(file: BinaryIO) -> None:
    file.seek(0, os.SEEK_END)
    size = file.tell()
    if size == 0:
        raise DepthguardError("it is empty")
    if size > MAX_BYTES:
        raise DepthguardError(f"it is too large, at {size:,} bytes; the limit is {MAX_BYTES:,}, so resize it")


def _check_sizes(sizes: list[Size], max_pixels: int) -> None:
    if len(sizes) > MAX_FRAMES:
        raise DepthguardError(f"it has over {MAX_FRAMES} frames, which is too many to check; split it")

    width, height = max(sizes, key=max)
    if sum(columns * rows for columns, rows in sizes) > max_pixels:
        frames = f" in {len(sizes)} frames" if len(sizes) > 1 else ""
        raise DepthguardError(
            f"it is too large, at {width}×{height}{frames}; the limit is {max_pixels:,} pixels, so resize it"
        )
    if max(width, height) > MAX_SIDE:
        raise DepthguardError(
            f"it is too large, at {width}×{height}; the limit is {MAX_SIDE:,} pixels on a side, so resize it"
        )


def _turn_to_decode(pixels: int) -> AbstractContextManager[Any]:
    """Large pictures take hundreds of megabytes each, so threads decode them one at a time."""
    return _large_picture_lock if pixels > _LARGE_PIXELS else nullcontext()


# Frames


def _render_frames(
    decoder: Decoder, sizes: list[Size], preprocessing: Preprocessing, max_pixels: int
) -> Iterator[Tensor]:
    largest = max(width * height for width, height in sizes)
    frames = decoder.frames()

    decoded = []  # a frame of a GIF can enlarge the canvas, and DICOM can hold more frames than it says
    while True:
        with _turn_to_decode(largest):
            frame = next(frames, None)
            if frame is None:
                return

            decoded.append(size_of(frame))
            _check_sizes(decoded, max_pixels)
            readings = list(render(frame, preprocessing))

        yield from readings


def _with_own_reading(
    readings: Iterator[Tensor], decoder: Decoder, preprocessing: Preprocessing
) -> Iterator[Tensor]:
    """The user's function also gets what a service gives it: the picture as Pillow opens it.

    That may have a palette, which Pillow resizes by its nearest pixels, or be a JPEG that is decoded in part.
    """
    file = getattr(decoder, "file", None)
    if file is None or not isinstance(preprocessing.resize, OwnFunction):
        return readings

    file.seek(0)
    content = BytesIO(file.read())
    if not _opens_as_a_picture(content):
        return readings

    has_tag = is_tagged(open_picture(BytesIO(content.getvalue())))
    return _around(readings, open_picture(content), has_tag, preprocessing)


def _around(
    readings: Iterator[Tensor], opened: Image.Image, has_tag: bool, preprocessing: Preprocessing
) -> Iterator[Tensor]:
    """The reading of the ``opened`` picture gives the label, unless an orientation tag has it on its side."""
    if has_tag:
        yield from readings

    with _turn_to_decode(opened.width * opened.height):
        own = preprocessing.fit_as_opened(opened)
    if own is not None:
        yield own

    yield from readings


def _distinct(readings: Iterable[Tensor]) -> Iterator[Tensor]:
    """Leave out repeats: a cut-out is often black where it is transparent, and an animation may pause."""
    recent: deque[Tensor] = deque(maxlen=READINGS_OF_A_FRAME)
    for reading in readings:
        if not any(torch.equal(reading, earlier) for earlier in recent):
            recent.append(reading)
            yield reading
