"""How a picture gets the model's size: what every way has in common, and the ways that are built in."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from depthguard.errors import DepthguardError

Size = tuple[int, int]  # height, width
Mode = Literal["crop", "stretch", "letterbox"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]

# A scaled picture with more than this many times the model's pixels is never made whole.
_MOST_OVERHANG = 64


class Resize(ABC):
    """The step from a picture to the model's pixels. Each kind is a dataclass that a guard file can hold."""

    @abstractmethod
    def __call__(self, picture: Image.Image, size: Size | None) -> Tensor:
        """An 8-bit picture, which is left as it is, as C×H×W floats in [0, 1]."""

    @abstractmethod
    def __str__(self) -> str:
        """What messages and ``inspect`` call it."""

    @property
    def is_chosen(self) -> bool:
        """Whether the user asked for it, so that a guard which resizes otherwise must refuse it."""
        return True

    def agrees_with(self, other: "Resize") -> bool:
        return str(self) == str(other)

    def require_same_pixels(self) -> None:  # noqa: B027
        """For someone else's code: refuse it if it now makes other pixels of the test pictures."""

    def remembering_pixels(self) -> Self:
        """With what it now makes of those pictures, for a guard to keep."""
        return self

    def picture_mode(self, usual: str) -> str:
        """The Pillow mode that it takes, where ``usual`` has the model's channels."""
        return usual

    def at_size(self, size: Size) -> Self:
        """The same way of resizing, for a model of another size."""
        return self

    def with_interpolation(self, interpolation: Interpolation) -> Self:
        raise DepthguardError(f"{self} does its own interpolation: leave out --interpolation")

    def interpolation_for_built_in(self) -> Interpolation:
        """For a built-in resize that takes its place, and names none."""
        return "bilinear"


@dataclass(frozen=True)
class BuiltIn(Resize):
    """A crop is torchvision's ``Resize`` and ``CenterCrop``, and a letterbox is Pillow's ``ImageOps.pad``."""

    mode: Mode
    interpolation: Interpolation

    def __call__(self, picture: Image.Image, size: Size | None) -> Tensor:
        if size is None:
            return as_pixels(picture)
        if picture.mode in ("LA", "RGBA"):  # Pillow would weigh the other channels by the last
            return torch.cat([self(band, size) for band in picture.split()])

        rows, columns = size
        height, width = self._scaled(picture.height, picture.width, size)
        if height * width > _MOST_OVERHANG * rows * columns:
            return CentralWindow(1.0, self.interpolation)(picture, size)

        scaled = picture.resize((width, height), resampling(self.interpolation))

        # Pillow fills with black where a crop reaches past the picture.
        top = round((height - rows) / 2)
        left = round((width - columns) / 2)
        return as_pixels(scaled.crop((left, top, left + columns, top + rows)))

    def __str__(self) -> str:
        return f"{self.mode}, {self.interpolation}"

    def with_interpolation(self, interpolation: Interpolation) -> Self:
        return replace(self, interpolation=interpolation)

    def interpolation_for_built_in(self) -> Interpolation:
        return self.interpolation

    def _scaled(self, height: int, width: int, size: Size) -> Size:
        rows, columns = size
        is_wider = width * rows > height * columns

        if self.mode == "crop":
            return (rows, width * rows // height) if is_wider else (height * columns // width, columns)
        if self.mode == "stretch":
            return size
        if is_wider:
            return max(round(height / width * columns), 1), columns

        return rows, max(round(width / height * rows), 1)


@dataclass(frozen=True)
class CentralWindow(Resize):
    """A central window, resized in one step. Guard files 1 and 2 hold this, and so keep their verdicts."""

    share: float | None  # of the shorter side. None stretches the whole picture
    interpolation: str
    # Half of an odd margin is rounded to an even number, as in torchvision, or down, as in transformers.
    margin_rounds_down: bool = False
    crops_every_file: bool = False  # even one that has the model's size
    takes_arrays: bool = True

    def __call__(self, picture: Image.Image, size: Size | None) -> Tensor:
        if size is None or (picture.size == size[::-1] and not self.crops_every_file):
            return as_pixels(picture)
        if picture.mode in ("LA", "RGBA"):
            return torch.cat([self(band, size) for band in picture.split()])

        return as_pixels(picture.resize(size[::-1], resampling(self.interpolation), self._box(picture, size)))

    def __str__(self) -> str:
        if self.share is None:
            return f"stretch, {self.interpolation}"

        part = "" if self.share == 1 else f" to {self.share:.1%}"
        return f"crop{part}, {self.interpolation}"

    def with_interpolation(self, interpolation: Interpolation) -> Self:
        return replace(self, interpolation=interpolation)

    def interpolation_for_built_in(self) -> Interpolation:
        return nearest_built_in(self.interpolation)

    def _box(self, picture: Image.Image, size: Size) -> tuple[float, float, float, float]:
        width, height = picture.size
        if self.share is None:
            return 0, 0, width, height

        rows, columns = size
        scale = max(_whole(columns / self.share) / width, _whole(rows / self.share) / height)
        left, right = self._central_span(width, columns, scale)
        top, bottom = self._central_span(height, rows, scale)

        return left, top, right, bottom

    def _central_span(self, length: int, kept: int, scale: float) -> tuple[float, float]:
        """Where the ``kept`` central pixels of a side, once it is scaled, begin and end on the original."""
        resized = max(_whole(length * scale), kept)
        margin = resized - kept
        start = margin // 2 if self.margin_rounds_down else round(margin / 2)

        return start * length / resized, (start + kept) * length / resized


def as_pixels(picture: Image.Image) -> Tensor:
    """An 8-bit picture as C×H×W floats in [0, 1]."""
    planes = np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1).astype(np.float32, order="C")

    return torch.from_numpy(planes / np.float32(255))


def as_picture(image: Tensor) -> Image.Image:
    """C×H×W floats, with at most four channels, as an 8-bit picture."""
    levels = image.detach().clamp(0, 1).mul(255).round().to(torch.uint8).permute(1, 2, 0).cpu().numpy()

    return Image.fromarray(levels[..., 0] if len(image) == 1 else levels)


def resampling(interpolation: str) -> Image.Resampling:
    return Image.Resampling[interpolation.upper()]


def nearest_built_in(interpolation: str) -> Interpolation:
    """A hub's config may also name Pillow's box and Hamming filters."""
    same: dict[str, Interpolation] = {"nearest": "nearest", "bicubic": "bicubic", "lanczos": "lanczos"}

    return same.get(interpolation, "bilinear")


def _whole(length: float) -> int:
    return int(length + 1e-6)
