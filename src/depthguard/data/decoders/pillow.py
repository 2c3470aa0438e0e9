"""Ordinary pictures, through Pillow. HEIC is a Pillow plug-in."""

import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from depthguard.data.bit_depth import refuse_low_values, warn_if_dark
from depthguard.data.decoders.frames import Frame, Raster, Size, turned, upright
from depthguard.errors import DepthguardError, import_extra

# Pillow knows many more, among them one that runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF")
_HEIC = re.compile(rb"....ftyp(he[iv][cxms]|mif1|msf1)", re.DOTALL)
_ONE_CANVAS = ("GIF", "PNG", "WEBP", "AVIF")  # to seek a frame is to decode all those before it

_DEEP_COLOUR = ("RGB;16B", "RGBA;16B", "LA;16B")  # Pillow's raw modes
_STRETCHED = "stretched"  # a PPM file names its own white, and Pillow scales the values by that

# Tags of TIFF and EXIF.
_BITS_PER_SAMPLE = 258
_PHOTOMETRIC = 262
_ORIENTATION = 274

# Pillow decodes text and deep PPM, and run-length BMP, in Python.
_SLOW_CODECS = ("ppm", "ppm_plain", "bmp_rle")
_MOST_SLOW_PIXELS = 4096**2
# Each scan of a JPEG goes over all its pixels. A progressive one has about ten.
_START_OF_SCAN = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
_MOST_SCANS = 100


def open_picture(file: BinaryIO) -> Image.Image:
    """``Image.open`` without its limit on pixels, which is process-wide and below what cameras produce."""
    file.seek(0)
    signature = file.read(16)
    file.seek(0)

    for factory in _factories(signature):
        try:
            return factory(file, "")
        except SyntaxError:
            if not _HEIC.match(signature):  # AVIF and HEIC share some signatures
                raise
            file.seek(0)

    if _HEIC.match(signature):
        return import_extra("pillow_heif", "heic").HeifImageFile(file, "")

    raise DepthguardError("it is not an image in a known format; use JPEG, PNG, BMP, TIFF, WebP or GIF")


def _factories(signature: bytes) -> Iterator[Callable[..., Image.Image]]:
    Image.init()
    for name in _FORMATS:
        factory, accepts = Image.OPEN.get(name, (None, None))
        if factory and accepts and accepts(signature) is True:  # text means that the codec is missing
            yield factory


@dataclass(frozen=True)
class PillowDecoder:
    picture: Image.Image
    file: BinaryIO
    bits: int | None  # the sensor's depth, if the user gave it

    def sizes(self) -> Iterator[Size]:
        self._refuse_many_scans()
        if self.picture.format not in _ONE_CANVAS:
            yield from (self.picture.size for _ in self._seek_each_frame())
            return

        yield self.picture.size
        for _ in range(1, getattr(self.picture, "n_frames", 1)):
            yield self.picture.size

    def frames(self) -> Iterator[Frame]:
        self._refuse_slow_encoding()
        is_animated = getattr(self.picture, "is_animated", False)
        layout = _stored_layout(self.picture)

        # Pillow keeps only the top 8 bits of deep colour, and a sensor's values are in the bottom ones.
        if self.bits is not None and layout in _DEEP_COLOUR:
            if is_animated or self.picture.format != "PNG":
                raise DepthguardError("--bits cannot be applied to it; save it as a still PNG or a TIFF")
            yield turned(self._deep_png(), _orientation(self.picture))
            return

        for _ in self._seek_each_frame():
            # A frame of an animation is the canvas of the next one.
            orientation = _orientation(self.picture)
            frame = _upright_frame(self.picture, in_place=not is_animated)
            if isinstance(frame, Raster) and layout == _STRETCHED:
                refuse_low_values(frame.values, self.bits)
                frame = Raster.of((frame.values >> 8).astype(np.uint8), 8)
            elif layout in _DEEP_COLOUR:
                brightest = int(np.asarray(frame)[..., :3].max())
                warn_if_dark(brightest << 8, 16)

            yield turned(frame, orientation)

    def _seek_each_frame(self) -> Iterator[None]:
        """The frame that Pillow opens comes first. In HEIC that may be any one."""
        first = self.picture.tell()
        is_colour_jpeg = self.picture.format == "MPO" and self.picture.mode != "L"
        yield

        for index in self._frames_present():
            if index == first:
                continue
            self.picture.seek(index)

            is_map = is_colour_jpeg and self.picture.mode == "L"  # of depth or gain, as phones attach
            if not is_map:
                yield

        self.picture.seek(first)

    def _frames_present(self) -> Iterator[int]:
        """Editors drop a JPEG's further pictures, and keep the header that lists them."""
        listed = range(getattr(self.picture, "n_frames", 1))
        if self.picture.format != "MPO":
            yield from listed
            return

        spare = open_picture(self.file)  # a seek that fails leaves a picture unusable
        for index in listed:
            try:
                spare.seek(index)
            except (ValueError, SyntaxError, OSError, IndexError, struct.error):
                continue
            yield index

    def _refuse_slow_encoding(self) -> None:
        is_slow = any(tile[0] in _SLOW_CODECS for tile in getattr(self.picture, "tile", ()))
        if is_slow and self.picture.width * self.picture.height > _MOST_SLOW_PIXELS:
            raise DepthguardError("it is too large for its encoding, which is slow to decode; save it as PNG")

    def _refuse_many_scans(self) -> None:
        if self.picture.format in ("JPEG", "MPO"):
            self.file.seek(0)
            n_scans = len(_START_OF_SCAN.findall(self.file.read()))
            if n_scans > _MOST_SCANS:
                raise DepthguardError(
                    f"it has {n_scans:,} JPEG scans, which is slow to decode; save it again"
                )

    def _deep_png(self) -> Raster:
        import imagecodecs

        self.file.seek(0)
        values = imagecodecs.png_decode(self.file.read())
        values = upright(values, _orientation(self.picture))

        bands = values.shape[2]
        if bands == 3:
            return Raster.of(values, 16)
        return Raster(values, 16, colours=bands - 1, alpha=bands - 1)


def as_frame(picture: Image.Image) -> Frame:
    """The current frame of an open picture, which is left as it is."""
    orientation = _orientation(picture)  # Pillow forgets a TIFF's as it decodes

    return turned(_upright_frame(picture, in_place=False), orientation)


def is_tagged(picture: Image.Image) -> bool:
    return _orientation(picture) != 1


def _orientation(picture: Image.Image) -> int:
    """As ``exif_transpose`` finds it, to which a fraction or a float of the right value will do."""
    value = picture.getexif().get(_ORIENTATION, 1)

    return next((orientation for orientation in range(2, 9) if value == orientation), 1)


def _upright_frame(picture: Image.Image, *, in_place: bool) -> Image.Image | Raster:
    """Pillow's ``convert`` would clip a deep grey picture."""
    tags = getattr(picture, "tag_v2", {})
    bits = tags.get(_BITS_PER_SAMPLE, (16,))[0]
    white_is_zero = tags.get(_PHOTOMETRIC) == 0  # Pillow inverts these only up to 8 bits

    if in_place:
        ImageOps.exif_transpose(picture, in_place=True)
    else:
        picture = ImageOps.exif_transpose(picture)
    if picture.mode != "F" and not picture.mode.startswith("I"):
        return picture

    values = np.asarray(picture)
    transparent_value = picture.info.get("transparency")
    if transparent_value is None:
        return Raster(values[..., None], bits, colours=1, white_is_zero=white_is_zero, may_be_clipped=True)

    opacity = np.where(values == transparent_value, 0, 2**bits - 1).astype(values.dtype)
    return Raster(np.dstack([values, opacity]), bits, colours=1, alpha=1, may_be_clipped=True)


def _stored_layout(picture: Image.Image) -> str | None:
    """Pillow's raw mode for a PNG or PPM that is not decoded yet."""
    tiles = getattr(picture, "tile", ())
    if picture.format not in ("PNG", "PPM") or not tiles:
        return None

    codec, _, _, arguments = tiles[0]
    if codec not in _SLOW_CODECS or isinstance(arguments, str):
        return arguments if isinstance(arguments, str) else arguments[0]
    if arguments[-1] < 255:  # Pillow scales the values up, and OpenCV does not
        raise DepthguardError(
            f"its white is {arguments[-1]}, which programs read differently; save it as PNG"
        )
    if arguments[-1] != 2**16 - 1:
        return _STRETCHED

    return "RGB;16B" if picture.mode == "RGB" else None
