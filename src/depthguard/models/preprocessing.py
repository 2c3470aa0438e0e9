"""From an image to a model's input: channels, resizing, cropping and normalisation.

Channels and size are settled as an image is read, and give the pixels in [0, 1] that guards and attacks
work on. Normalisation comes last, inside each call of the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self

import torch
from PIL import Image
from torch import Tensor

from depthguard.errors import DepthguardError
from depthguard.models.picture_functions import OwnFunction, pattern_picture
from depthguard.models.resizing import (
    CentralWindow,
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

    def for_shape(self, shape: Sequence[int]) -> Self:
        channels, height, width = shape
        return replace(self, channels=channels, size=(height, width))

    def normalised_like(self, model: "Preprocessing") -> Self:
        """For a witness or a stand-in, which takes the model's normalisation if it has none."""
        return replace(self, mean=model.mean, std=model.std) if self.mean is None else self

    def fit_picture(self, picture: Image.Image) -> Tensor:
        """An 8-bit picture as C×H×W floats. Transparency is dropped, as by ``convert("RGB")``."""
        if self.channels not in _PILLOW_MODES:
            raise DepthguardError(f"the model takes {self.channels} channels, so give it arrays")

        return self._checked(self._resized(picture))

    def fit_as_opened(self, picture: Image.Image) -> Tensor | None:
        """What the user's function makes of a picture that nothing has converted, if it can take that."""
        try:
            return self._checked(self.resize(picture, self.size)) if self.resize else None
        except DepthguardError:
            return None

    def _checked(self, pixels: Tensor) -> Tensor:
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


@lru_cache(32)
def _per_channel(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Kept, since each copy to a GPU waits for the work that is queued there."""
    return torch.tensor(values, dtype=torch.float32, device=device)[:, None, None]
