"""A decoded frame as the pixels that a model may be given.

Programs do not agree on transparency. Pillow's ``convert`` and OpenCV drop it, and others flatten it on
white or on black. Each gives another image, so such a frame has three readings, in that order. Nor do they
agree on the orientation tag, so a frame that has one is read upright and then as it is stored.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from depthguard.data.bit_depth import refuse_low_values, scaled
from depthguard.data.decoders.frames import Frame, Raster, Turned, size_of, upright
from depthguard.errors import DepthguardError, warn
from depthguard.models.preprocessing import Preprocessing

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as in Pillow
_WITH_ALPHA = (2, 4)  # channel counts at which the model gets a picture's opacity as it is
_TURNS = {  # by the orientation that each sets upright
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def render(frame: Frame, preprocessing: Preprocessing) -> Iterator[Tensor]:
    """Each reading as C×H×W floats at the model's size. The frame may be changed."""
    if isinstance(frame, Turned):
        return _render_turned(frame, preprocessing)
    if isinstance(frame, Raster):
        return _render_raster(frame, preprocessing)
    if frame.mode in ("RGBX", "CMYK") and preprocessing.channels == 4:
        return _render_raster(Raster.of(np.asarray(frame), 8), preprocessing)

    return _render_picture(frame, preprocessing)


def _render_turned(frame: Turned, preprocessing: Preprocessing) -> Iterator[Tensor]:
    shown = frame.upright
    details = {} if isinstance(shown, Raster) else dict(shown.info)  # rendering drops the transparency
    yield from render(shown, preprocessing)

    # A program that does not resize cannot give its model an oblong picture on its side.
    width, height = size_of(shown)
    if preprocessing.resize is None and frame.orientation >= 5 and width != height:
        return

    undoing = {6: 8, 8: 6}.get(frame.orientation, frame.orientation)
    if isinstance(shown, Raster):
        yield from render(replace(shown, values=upright(shown.values, undoing)), preprocessing)
        return

    stored = shown.transpose(_TURNS[undoing])
    stored.info = details
    yield from render(stored, preprocessing)


def _render_picture(picture: Image.Image, preprocessing: Preprocessing) -> Iterator[Tensor]:
    if preprocessing.channels in _WITH_ALPHA:
        if not picture.has_transparency_data:
            warn(
                f"the model takes {preprocessing.channels} channels and an image has no alpha, so the last "
                "is filled as opaque: if that channel is a band, save all the bands as TIFF"
            )
        yield preprocessing.fit_picture(picture)
        return

    rgba = picture.convert("RGBA") if picture.has_transparency_data and picture.mode != "RGBA" else picture
    yield preprocessing.fit_picture(picture)

    if rgba.mode != "RGBA":
        return
    opacity = rgba.getchannel("A")
    if opacity.getextrema() == (255, 255):
        return

    for background in ("white", "black"):
        flattened = Image.new("RGB", picture.size, background)
        flattened.paste(rgba, mask=opacity)
        yield preprocessing.fit_picture(flattened)


def _render_raster(raster: Raster, preprocessing: Preprocessing) -> Iterator[Tensor]:
    if raster.may_be_clipped and raster.bits <= 16:
        refuse_low_values(raster.values[..., 0], preprocessing.bits)

    bands = raster.values.shape[2]
    channels = preprocessing.channels or (3 if raster.colours == 1 else raster.colours)

    # Then no band is taken for opacity: writers mark a fourth one as alpha, whatever it holds.
    if channels == bands:
        yield _fit(_first_bands(raster, bands, preprocessing.bits), preprocessing)
        return

    if raster.colours != channels and {raster.colours, channels} != {1, 3}:
        raise DepthguardError(f"it has {bands} band(s) and the model takes {channels}; save it with as many")

    colours = _first_bands(raster, raster.colours, preprocessing.bits)
    yield _fit(_with_channels(colours, channels), preprocessing)
    if raster.alpha is None:
        return

    # Opacity fills the file's range, whatever the sensor's is.
    opacity = _floats(scaled(raster.values[..., raster.alpha, None], raster.bits, raster.bits))
    if opacity.min() == 1:
        return

    for background in (1, 0):
        flattened = _floats(colours) * opacity + background * (1 - opacity)
        yield _fit(_with_channels(flattened, channels), preprocessing)


def _first_bands(raster: Raster, count: int, sensor_bits: int | None) -> np.ndarray:
    """As uint8, or as floats in [0, 1]."""
    values = scaled(raster.values[..., :count], raster.bits, sensor_bits)
    if not raster.white_is_zero:
        return values

    return (255 if values.dtype == np.uint8 else 1) - values


def _with_channels(values: np.ndarray, channels: int) -> np.ndarray:
    """Grey to colour, or colour to grey."""
    if values.shape[2] == channels:
        return values
    if channels == 3:
        return values.repeat(3, 2)
    if values.dtype == np.uint8:
        return np.atleast_3d(np.asarray(Image.fromarray(values).convert("L")))

    return (values @ _LUMA)[..., None].clip(0, 1)


def _fit(values: np.ndarray, preprocessing: Preprocessing) -> Tensor:
    if values.dtype == np.uint8 and values.shape[2] == preprocessing.channels in (1, 3):
        picture = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
        return preprocessing.fit_picture(picture)

    planes = np.ascontiguousarray(_floats(values).transpose(2, 0, 1))
    return preprocessing.fit_file(torch.from_numpy(planes))


def _floats(values: np.ndarray) -> np.ndarray:
    return values / np.float32(255) if values.dtype == np.uint8 else values
