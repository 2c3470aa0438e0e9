"""From an image to a model's input: channels, resizing, cropping and normalisation.

Channels and size are settled as an image is read, and give the pixels in [0, 1] that guards and attacks
work on. Normalisation comes last, inside each call of the model.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from numbers import Integral
from typing import Any, Self, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from depthguard.errors import DepthguardError
from depthguard.models.picture_functions import OwnFunction, pattern_picture
from depthguard.models.resizing import (
    BuiltIn,
    CentralWindow,
    Interpolation,
    Mode,
    Resize,
    Size,
    as_picture,
    as_pixels,
)
from depthguard.numerics.norms import to_8_bit

Shape = tuple[int, int, int]  # channels, height, width

DEPTHS = range(8, 17)
HOW_TO_RESIZE = (
    "say how your service resizes, with --resize crop, stretch or letterbox (resize=), "
    "or with --preprocess file.py:function (preprocess=)"
)

_ANY_SIZE = (61, 83)
_PILLOW_MODES = {None: "RGB", 1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # by the number of channels


@dataclass(frozen=True)
class Preprocessing:
    """``channels`` and ``size`` are None until the model's source or the fitting data settles them."""

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    channels: int | None = None
    size: Size | None = None
    # Every file goes through it, and every array of another size. Without one, other sizes are refused.
    resize: Resize | None = None
    # The depth of the sensor, for images that are stored in more than 8 bits. None is the file's own depth.
    bits: int | None = None
    # The model takes blue first. Images, and the mean and std, are RGB until the last step.
    bgr: bool = False

    @property
    def shape(self) -> Shape:
        assert self.channels is not None and self.size is not None
        return (self.channels, *self.size)

    @property
    def file_mode(self) -> str:
        """The Pillow mode in which a file goes into the resize."""
        mode = _PILLOW_MODES[self.channels]
        return mode if self.resize is None else self.resize.picture_mode(mode)

    @property
    def file_channels(self) -> int:
        return Image.getmodebands(self.file_mode) if self.channels in _PILLOW_MODES else self.shape[0]

    @cached_property
    def keeps_sized_files(self) -> bool:
        """Whether a file that has the model's size reaches it unchanged."""
        if self.resize is None:
            return True

        readable = self if self.channels in _PILLOW_MODES else replace(self, channels=1)
        pattern = pattern_picture(self.size or _ANY_SIZE, readable.file_mode)

        return torch.equal(readable._resized(pattern), as_pixels(pattern))

    @cached_property
    def gives_levels(self) -> bool:
        """Whether files become 8-bit pixels. A function that works on floats may give values in between."""
        if not isinstance(self.resize, OwnFunction) or self.resize.size is None:
            return True

        pixels = self._resized(pattern_picture(_ANY_SIZE, self.file_mode))
        return torch.equal(to_8_bit(pixels), pixels)

    def for_shape(self, shape: Shape) -> Self:
        return replace(self, channels=shape[0], size=shape[1:])

    def overridden(
        self,
        mean: Any = None,
        std: Any = None,
        size: Any = None,
        *,
        resize: Any = None,
        interpolation: Any = None,
        preprocess: Any = None,
        bits: Any = None,
        bgr: Any = False,
    ) -> Self:
        """With whichever of these the user gave, checked."""
        if (mean is None) != (std is None):
            raise DepthguardError("only one of mean and std was given: give both, or neither")
        if preprocess is not None and (resize is not None or interpolation is not None):
            raise DepthguardError(
                "--preprocess does all the resizing: leave out --resize and --interpolation"
            )

        result = self
        if mean is not None:
            result = replace(result, mean=channel_values(mean, "mean"), std=channel_values(std, "std"))
        if size is not None:
            result = replace(result, size=_height_and_width(size))
        if bits is not None:
            result = replace(result, bits=_depth(bits))
        if _switch(bgr, "bgr"):
            result = replace(result, bgr=True)

        if preprocess is not None:
            return result._with_function(OwnFunction.of(preprocess), mean is not None, size is not None)

        chosen = _chosen_resize(self.resize, resize, interpolation)
        if chosen is not None and size is not None:
            chosen = chosen.at_size(_height_and_width(size))

        return replace(result, resize=chosen)

    def fit_picture(self, picture: Image.Image) -> Tensor:
        """An 8-bit picture as C×H×W floats. Transparency is dropped, as by ``convert("RGB")``."""
        if self.channels not in _PILLOW_MODES:
            raise DepthguardError(f"the model takes {self.channels} channels, so give it arrays")

        pixels = self._resized(picture)
        channels, height, width = pixels.shape
        if self.channels not in (None, channels):
            raise DepthguardError(
                f"{self.resize} gives {channels} channel(s) and the model takes {self.channels}"
            )
        if self.size is None or self.size == (height, width):
            return pixels

        sizes = f"{height}×{width} pixels and the model takes {self.size[0]}×{self.size[1]}"
        if self.resize is None:
            raise DepthguardError(f"it has {sizes}; {HOW_TO_RESIZE}")
        raise DepthguardError(f"{self.resize} gives it {sizes}; a guard needs one size for every image")

    def fit_file(self, image: Tensor) -> Tensor:
        """The C×H×W floats of a file, with any number of bands. Resizing goes through 8 bits."""
        if image.shape[1:] == (self.size or image.shape[1:]) and self.keeps_sized_files:
            return image
        if len(image) in _PILLOW_MODES:
            return replace(self, channels=self.channels or len(image)).fit_picture(as_picture(image))

        grey = replace(self, channels=1)
        return torch.cat([grey.fit_picture(as_picture(band)) for band in image.split(1)])

    def fit_batch(self, x: Tensor) -> Tensor:
        """N×C×H×W floats at the model's size. An array of that size is final, and others go as files do."""
        if self.size is None or x.shape[2:] == self.size:
            return x

        return torch.stack([self.fit_file(image) for image in x.cpu()]).to(x.device)

    def fitted_shape(self, shape: Shape, description: str) -> Shape:
        """What ``fit_batch`` makes of images of this shape. A refusal calls them ``description``."""
        channels, height, width = shape
        if self.channels not in (None, channels):
            raise DepthguardError(
                f"{description} have {channels} channel(s): the model takes {self.channels}"
            )

        size = self.size or (height, width)
        wrong_size = f"wrong size, {description}: the model takes {size[0]}×{size[1]} pixels; resize them"
        if size != (height, width):
            if self.resize is None:
                raise DepthguardError(f"{wrong_size}, or {HOW_TO_RESIZE}")
            if isinstance(self.resize, CentralWindow) and not self.resize.takes_arrays:
                raise DepthguardError(wrong_size)

        return (channels, *size)

    def check_normalisation(self, channels: int) -> None:
        if self.bgr and channels < 3:
            raise DepthguardError(f"the images have {channels} channel(s): leave out --bgr (bgr=True)")

        for name, values in (("mean", self.mean), ("std", self.std)):
            if values and len(values) not in (1, channels):
                raise DepthguardError(
                    f"the images have {channels} channel(s) but {name} has {len(values)} values: "
                    "give images and a normalisation with the model's channel count"
                )

    def normalise(self, x: Tensor) -> Tensor:
        if self.mean and self.std:
            x = (x - _per_channel(self.mean, x.device)) / _per_channel(self.std, x.device)
        if self.bgr:
            x = torch.cat([x[:, :3].flip(1), x[:, 3:]], 1)

        return x

    def _resized(self, picture: Image.Image) -> Tensor:
        mode = self.file_mode
        if "A" not in mode:
            picture.info.pop("transparency", None)
        if picture.mode != mode:
            picture = picture.convert(mode)

        return as_pixels(picture) if self.resize is None else self.resize(picture, self.size)

    def _with_function(self, own: OwnFunction, has_mean: bool, has_size: bool) -> Self:
        """The function settles the size, and any normalisation. What the user gave must agree."""
        if has_size and own.size not in (None, self.size):
            assert own.size is not None
            raise DepthguardError(f"{own} gives {own.size[0]}×{own.size[1]} pixels: leave out --size")

        # One that gives colour may only be passing on what it gets.
        channels = self.channels if own.channels == 3 else own.channels
        result = replace(self, resize=own, size=own.size or self.size, channels=channels)

        assert own.measured is not None
        if own.measured.normalisation is None:
            return result

        mean, std = own.measured.normalisation
        if self.mean and not (same_values(mean, self.mean) and same_values(std, self.std)):
            fix = (
                "leave out --mean and --std"
                if has_mean
                else "give those as --mean and --std, if they are right"
            )
            raise DepthguardError(
                f"{own} normalises with mean={mean} and std={std}, and the model has mean={self.mean} and "
                f"std={self.std}: {fix}, or make the function return pixels in [0, 1]"
            )

        return replace(result, mean=mean, std=std)


def same_values(a: tuple[float, ...], b: tuple[float, ...] | None) -> bool:
    """Of a mean or a std. A single value stands for every channel."""
    if b is None or (len(a) != len(b) and 1 not in (len(a), len(b))):
        return False

    return np.allclose(a, b, atol=1e-6)


def channel_values(values: Any, name: str) -> tuple[float, ...] | None:
    """A mean or a standard deviation, however it was given, as one number for each channel."""
    if values is None:
        return None

    try:
        array = np.asarray(values.detach().cpu() if torch.is_tensor(values) else values, float).ravel()
    except (TypeError, ValueError):
        array = np.empty(0)

    are_numbers = array.size > 0 and np.isfinite(array).all()
    if not are_numbers or (name == "std" and (array <= 0).any()):
        kind = "positive numbers" if name == "std" else "numbers"
        raise DepthguardError(f"{name}={values!r} is not valid: give {kind}, one for each channel")
    if name == "mean" and array.max() > 1:
        raise DepthguardError(f"mean={values!r} is not for pixels in [0, 1]: divide mean and std by 255")

    return tuple(array.tolist())


def _height_and_width(size: Any) -> Size:
    sides = np.asarray(size)
    if sides.shape not in ((), (2,)) or sides.dtype.kind not in "iu" or sides.min() < 1:
        raise DepthguardError(f"size={size!r}: give a number of pixels from 1 up, or (height, width)")

    height, width = np.broadcast_to(sides, 2).tolist()
    return height, width


def _chosen_resize(current: Resize | None, mode: Any, interpolation: Any) -> Resize | None:
    if interpolation is not None:
        interpolation = _one_of(interpolation, get_args(Interpolation), "interpolation")

    if mode is not None:
        usual = "bilinear" if current is None else current.interpolation_for_built_in()
        return BuiltIn(_one_of(mode, get_args(Mode), "resize"), interpolation or usual)
    if interpolation is None:
        return current
    if current is None:
        raise DepthguardError("--interpolation needs --resize (resize=): give crop, stretch or letterbox")

    return current.with_interpolation(interpolation)


def _one_of(value: Any, choices: tuple[str, ...], name: str) -> Any:
    word = value.strip().lower() if isinstance(value, str) else None
    if word not in choices:
        raise DepthguardError(f"{name}={value!r}: give {', '.join(choices[:-1])} or {choices[-1]}")

    return word


def _depth(bits: Any) -> int:
    if not isinstance(bits, Integral) or int(bits) not in DEPTHS:
        raise DepthguardError(f"bits={bits!r}: give a whole number from {DEPTHS[0]} to {DEPTHS[-1]}")

    return int(bits)


def _switch(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise DepthguardError(f"{name}={value!r}: give True or False")

    return bool(value)


@lru_cache(32)
def _per_channel(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Kept, since each copy to a GPU waits for the work that is queued there."""
    return torch.tensor(values, dtype=torch.float32, device=device)[:, None, None]
