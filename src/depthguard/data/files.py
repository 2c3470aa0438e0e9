"""Image files as the pixels that the model will see."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from depthguard.data.resizing import fit_picture
from depthguard.errors import DepthguardError, first_line
from depthguard.models.preprocessing import Preprocessing

MAX_PIXELS = 210_000_000  # a 200-megapixel camera gives 201 million
MAX_BYTES = 2**30
THREADS = min(os.cpu_count() or 1, 8)  # that decode at once

# Pillow knows many more, among them one that runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF")
_MODES = {None: "RGB", 1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_BITS_PER_SAMPLE = 258
# Pictures above this take hundreds of megabytes each, so threads decode them one at a time.
_LARGE_PIXELS = 30_000_000
_one_at_a_time = threading.Lock()


def read_image(
    source: str | os.PathLike[str] | BinaryIO,
    preprocessing: Preprocessing,
    *,
    name: str | None = None,
    max_pixels: int = MAX_PIXELS,
) -> Tensor:
    """A path or a seekable binary file as C×H×W floats. ``name`` is what an error calls it."""
    name = name or (str(source) if isinstance(source, str | os.PathLike) else "the image")
    try:
        with _opened(source) as file, identify(file) as picture:
            width, height = picture.size
            if width * height > max_pixels:
                raise DepthguardError(
                    f"it is too large, at {width}×{height}; the limit is {max_pixels:,} pixels, so resize it"
                )
            with _one_at_a_time if width * height > _LARGE_PIXELS else nullcontext():
                ImageOps.exif_transpose(picture, in_place=True)
                return _pixels(picture, preprocessing)
    except DepthguardError as error:
        raise DepthguardError(f"cannot read {name}: {error}") from error
    except Exception as error:  # decoders raise many kinds of error on damaged bytes
        reason = getattr(error, "strerror", None) or f"it is truncated or damaged ({first_line(error)})"
        raise DepthguardError(f"cannot read {name}: {reason}") from error


def from_picture(picture: Image.Image, preprocessing: Preprocessing) -> Tensor:
    """The same for a picture that is already open, which is left as it is."""
    return _pixels(ImageOps.exif_transpose(picture), preprocessing)


def _pixels(picture: Image.Image, preprocessing: Preprocessing) -> Tensor:
    """Convert and resize. Transparency is dropped, as by ``convert("RGB")``."""
    if preprocessing.channels not in _MODES:
        raise DepthguardError(f"the model takes {preprocessing.channels} channels, so give it arrays")
    mode = _MODES[preprocessing.channels]
    bits = getattr(picture, "tag_v2", {}).get(_BITS_PER_SAMPLE, (16,))[0]
    upright = _in_8_bits(picture, bits)
    if "A" not in mode:
        upright.info.pop("transparency", None)
    fitted = fit_picture(upright if upright.mode == mode else upright.convert(mode), preprocessing)
    planes = np.atleast_3d(np.asarray(fitted)).transpose(2, 0, 1)
    return torch.from_numpy(planes.astype(np.float32, order="C") / np.float32(255))


@contextmanager
def _opened(source: str | os.PathLike[str] | BinaryIO) -> Iterator[BinaryIO]:
    if not isinstance(source, str | os.PathLike):
        yield source
    elif (path := Path(source)).is_file():
        with path.open("rb") as file:
            yield file
    else:  # opening a pipe would wait for ever
        raise DepthguardError("it is not a file" if path.exists() else "it does not exist; check the path")


def identify(file: BinaryIO) -> Image.Image:
    """``Image.open`` without its limit on pixels, which is process-wide and below what cameras produce."""
    size = file.seek(0, os.SEEK_END)
    if size == 0:
        raise DepthguardError("it is empty")
    if size > MAX_BYTES:
        raise DepthguardError(f"it is too large, at {size:,} bytes; the limit is {MAX_BYTES:,}, so resize it")
    file.seek(0)
    start = file.read(16)
    file.seek(0)
    Image.init()
    for factory, accepts in (Image.OPEN[name] for name in _FORMATS if name in Image.OPEN):
        if accepts and accepts(start) is True:
            return factory(file, "")
    raise DepthguardError("it is not an image in a known format; use JPEG, PNG, BMP, TIFF, WebP or GIF")


def _in_8_bits(picture: Image.Image, bits: int) -> Image.Image:
    """Pillow scales deep colour pictures by itself, to their top 8 bits, but would clip deep grey ones."""
    if picture.mode != "F" and not picture.mode.startswith("I"):
        return picture
    values = np.asarray(picture)
    top = 1 if picture.mode == "F" else 2**16 - 1
    if not 0 <= values.min() <= values.max() <= top or (picture.mode == "I" and bits > 16):
        raise DepthguardError(
            "its pixels have no fixed range; save it with 8 or 16 unsigned bits, or as floats in [0, 1]"
        )
    levels = np.rint(values * 255) if picture.mode == "F" else values >> (bits - 8)
    return Image.fromarray(levels.astype(np.uint8))
