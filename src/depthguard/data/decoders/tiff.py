"""TIFF files with more than 8 bits, or with bands that are not colours, through tifffile."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile

from depthguard.data.decoders.frames import Frame, Raster, Size, turned, upright
from depthguard.data.decoders.pillow import open_picture
from depthguard.errors import DepthguardError

_PLAIN_VALUES = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
_ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
# The other codecs hold whole images, with sizes of their own that no limit has seen.
_COMPRESSIONS = (
    COMPRESSION.NONE,
    COMPRESSION.LZW,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.DEFLATE,
    COMPRESSION.PACKBITS,
    COMPRESSION.ZSTD,
    COMPRESSION.LZMA,
)
_PILLOWS_COMPRESSIONS = (
    *_COMPRESSIONS,
    *(COMPRESSION.JPEG, COMPRESSION.OJPEG),
    *map(COMPRESSION, (2, 3, 4)),  # CCITT's, whose names differ between releases of tifffile
)
_MOST_PAGES = 4096
_MOST_GUESSED_BANDS = 16
_BYTES_IN_A_PIXEL = 4  # of Pillow's, for which the limit on pixels was set


def choose_decoder(tiff: TiffFile, file: BinaryIO, channels: int | None) -> "Pages | StackedBands | None":
    """None if Pillow reads the file rightly for a model with this many channels."""
    pages: list[Any] = list(islice(tiff.pages, _MOST_PAGES + 1))
    if len(pages) > _MOST_PAGES:
        raise DepthguardError(f"it has over {_MOST_PAGES:,} pages; split it")

    if not pages:
        raise ValueError("it has no pages")
    for page in pages:
        _refuse_faint_palette(page)

    if len(pages) > 1:
        axis = _axis_of_stacked_bands(tiff, channels)
        if axis is not None:
            return StackedBands(tiff.series[0], axis)

    images = [page for page in pages if page.photometric != PHOTOMETRIC.MASK]
    has_masks = 0 < len(images) < len(pages)  # Pillow cannot step over one
    if has_masks or any(_needs_tifffile(page, channels) for page in images) or not _suits_pillow(file, pages):
        return Pages(images)

    return None


@dataclass(frozen=True)
class Pages:
    """Each page is a frame, and its samples are the bands."""

    pages: list[Any]

    def sizes(self) -> Iterator[Size]:
        for page in self.pages:
            yield _size(page, n_pages=1)

    def frames(self) -> Iterator[Frame]:
        for page in self.pages:
            _require_readable(page)

            # The axes are separate samples, depth, height, width and interleaved samples.
            planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
            values = np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1)

            orientation = page.tags.valueof("Orientation", 1)
            yield turned(_raster(upright(values, orientation), page), orientation)


@dataclass(frozen=True)
class StackedBands:
    """One frame that is spread over grey pages, as tifffile, ImageJ and OME save an array with bands."""

    series: Any
    axis: int

    def sizes(self) -> Iterator[Size]:
        page = self.series.keyframe
        yield _size(page, n_pages=self.series.size // page.size)

    def frames(self) -> Iterator[Frame]:
        page = self.series.keyframe
        _require_readable(page)

        values = np.moveaxis(self.series.asarray(maxworkers=1), self.axis, 2)
        yield Raster.of(values, page.bitspersample, white_is_zero=page.photometric == PHOTOMETRIC.MINISWHITE)


def _refuse_faint_palette(page: Any) -> None:
    """Pillow reads a colour map with no value over 255 as black, and libtiff as one of 8 bits."""
    if page.photometric == PHOTOMETRIC.PALETTE and 0 < page.colormap.max() <= 255:
        raise DepthguardError("its colour map has 8 bits, which programs read differently; save it as PNG")


def _axis_of_stacked_bands(tiff: TiffFile, channels: int | None) -> int | None:
    if len(tiff.series) != 1:
        return None
    series = tiff.series[0]
    if series.ndim != 3 or series.keyframe.samplesperpixel != 1 or len(series.pages) < len(tiff.pages):
        return None

    first, middle, last = series.shape
    if series.kind == "shaped" and last < min(first, middle):  # tifffile made a page of each row
        return 2 if last == channels or last <= _MOST_GUESSED_BANDS else None

    # Three grey pages are more often three pictures than one in colour.
    are_bands = series.axes[0] == "C" or channels not in (1, 3)
    return 0 if are_bands and first == channels else None


def _needs_tifffile(page: Any, channels: int | None) -> bool:
    if page.photometric not in _PLAIN_VALUES or page.bitspersample < 8:
        return False

    is_deep = page.bitspersample > 8
    is_premultiplied = EXTRASAMPLE.ASSOCALPHA in page.extrasamples
    if page.photometric == PHOTOMETRIC.RGB:
        has_other_bands = page.samplesperpixel > 4
    else:
        has_other_bands = page.samplesperpixel > 1

    return is_deep or is_premultiplied or has_other_bands or channels not in (None, 1, 3)


def _suits_pillow(file: BinaryIO, pages: list[Any]) -> bool:
    if any(page.compression not in _PILLOWS_COMPRESSIONS or page.imagedepth > 1 for page in pages):
        return False

    try:
        picture = open_picture(file)
        for index in range(1, len(pages)):
            picture.seek(index)
    except (SyntaxError, TypeError):  # it does not know their layout
        return False

    return True


def _size(page: Any, n_pages: int) -> Size:
    """A tile is decoded whole, even if it is larger than the image."""
    width = max(page.imagewidth, page.tilewidth)
    height = max(page.imagelength, page.tilelength)
    n_bytes = n_pages * max(page.imagedepth, page.tiledepth) * page.samplesperpixel * page.bitspersample / 8

    return width, height * math.ceil(n_bytes / _BYTES_IN_A_PIXEL)


def _require_readable(page: Any) -> None:
    if page.compression not in _COMPRESSIONS:
        feature = f"the compression {getattr(page.compression, 'name', page.compression)}"
    elif page.photometric not in _PLAIN_VALUES:
        feature = f"the colours {getattr(page.photometric, 'name', page.photometric)}"
    elif page.imagedepth != 1:
        feature = "a volume in one page"
    elif page.bitspersample < 8:
        feature = "so few bits"
    else:
        return

    raise DepthguardError(
        f"TIFF with {feature} is not supported in {page.samplesperpixel} band(s) of "
        f"{page.bitspersample} bits; save it as grey or RGB pages, with LZW or deflate"
    )


def _raster(values: np.ndarray, page: Any) -> Raster:
    bands = values.shape[2]
    is_rgb = page.photometric == PHOTOMETRIC.RGB
    first_extra = bands - len(page.extrasamples)

    alpha = next((first_extra + i for i, kind in enumerate(page.extrasamples) if kind in _ALPHA), None)
    if is_rgb and bands == 4 and not page.extrasamples:  # as Pillow and OpenCV read it
        alpha = 3

    colours = 3 if is_rgb else alpha or bands
    if alpha is not None and EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
        values = _not_premultiplied(values, colours, alpha, page.bitspersample)

    white_is_zero = page.photometric == PHOTOMETRIC.MINISWHITE
    return Raster(values, page.bitspersample, colours, alpha, white_is_zero, may_be_clipped=bands == 1)


def _not_premultiplied(values: np.ndarray, colours: int, alpha: int, bits: int) -> np.ndarray:
    white = 1 if values.dtype.kind == "f" else 2**bits - 1
    opacity = values[..., alpha, None].astype(np.float32) / white

    # Pillow drops such colours, and OpenCV shows them. A lossy step may leave a level or two.
    if (values[..., :colours] > (opacity + 2 / 255) * white).any():
        raise DepthguardError("its colours exceed their premultiplied opacity; save it with straight alpha")

    straight = values.copy()
    straight[..., :colours] = (values[..., :colours] / opacity.clip(1e-9)).clip(max=white)
    return straight
