"""A hub model's pixels, made by its own library. A guard file holds the settings that it is called with."""

import json
import tempfile
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image
from torch import Tensor, nn

from depthguard.errors import DepthguardError, import_extra
from depthguard.models.picture_functions import (
    MeasuredFunction,
    PictureFunction,
    are_alike,
    as_levels,
    common_size,
)
from depthguard.models.resizing import Interpolation, Resize, Size, nearest_built_in, resampling

_SIZE_SETTINGS = ("size", "crop_size", "pad_size")


@dataclass(frozen=True)
class Library(Resize):
    settings: dict[str, Any]
    mode: str  # of the pictures that the library is given
    is_edited: bool = field(default=False, compare=False)
    patterns: list[Tensor] | None = field(default=None, compare=False)  # as it was at the fit, in uint8

    def __call__(self, picture: Image.Image, size: Size | None) -> Tensor:
        return self.measured(picture)

    @cached_property
    def measured(self) -> MeasuredFunction:
        return MeasuredFunction.of(self._function(), self.mode)

    @property
    def size(self) -> Size | None:
        return common_size(self.measured.on_patterns(self.mode))

    @property
    def is_chosen(self) -> bool:
        return self.is_edited

    def require_same_pixels(self) -> None:
        if not are_alike(pixels := as_levels(self.measured.on_patterns(self.mode)), self.patterns or pixels):
            raise DepthguardError(
                f"the resize '{self}' makes other pixels here than at the fit, as when torchvision is "
                "installed on one side only: install the same libraries, or fit a new guard with fit --like"
            )

    def remembering_pixels(self) -> Self:
        return replace(self, patterns=as_levels(self.measured.on_patterns(self.mode)))

    @property
    @abstractmethod
    def interpolation(self) -> str: ...

    def interpolation_for_built_in(self) -> Interpolation:
        return nearest_built_in(self.interpolation)

    @abstractmethod
    def _function(self) -> PictureFunction: ...


@dataclass(frozen=True)
class HfProcessor(Library):
    """``settings`` is the content of ``preprocessor_config.json``."""

    def __str__(self) -> str:
        return f"transformers' {self.settings.get('image_processor_type')}, {self.interpolation}"

    @property
    def interpolation(self) -> str:
        return Image.Resampling(self.settings.get("resample") or 0).name.lower()

    @cached_property
    def gives_bgr(self) -> bool:
        """The pixels are RGB all the same, so the model must turn them again."""
        if self.mode != "RGB":
            return False

        red = MeasuredFunction.of(self._process)(Image.new("RGB", (64, 64), "red"))
        return bool(red.mean((1, 2)).argmax() == 2)

    def at_size(self, size: Size) -> Self:
        """Every side in the settings grows in proportion, so a crop keeps its share."""
        own = self.size
        if own is None or own == size:
            return self

        def scaled(sides: dict[str, Any]) -> dict[str, Any]:
            axes = {name: 1 if "width" in name else 0 for name in sides}
            return {
                name: side and round(side * size[axes[name]] / own[axes[name]])
                for name, side in sides.items()
            }

        sized = {key: scaled(self.settings[key]) for key in _SIZE_SETTINGS if self.settings.get(key)}
        resized = replace(self, settings=self.settings | sized)
        if resized.size != size:
            raise DepthguardError(
                f"the model's processor cannot give {size[0]}×{size[1]} pixels: say how to with --resize"
            )

        return resized

    def with_interpolation(self, interpolation: Interpolation) -> Self:
        settings = self.settings | {"resample": int(resampling(interpolation))}
        return replace(self, settings=settings, is_edited=True)

    @cached_property
    def _processor(self) -> Any:
        transformers = import_extra("transformers", "hub")

        # Only a folder lets the library choose the class, and the back end that is installed.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "preprocessor_config.json").write_text(json.dumps(self.settings))
            return transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)

    def _process(self, picture: Image.Image) -> np.ndarray:
        outputs = self._processor(picture)
        if "pixel_values" not in outputs:
            raise ValueError(f"it gives {', '.join(outputs)}, not pixel_values")

        return np.asarray(outputs["pixel_values"][0], np.float32)

    def _function(self) -> PictureFunction:
        return (lambda picture: self._process(picture)[::-1]) if self.gives_bgr else self._process


@dataclass(frozen=True)
class TimmTransform(Library):
    """``settings`` are arguments of ``timm.data.create_transform``."""

    def __str__(self) -> str:
        return f"timm's {self.settings['crop_mode']} transform, {self.interpolation}"

    @property
    def interpolation(self) -> str:
        return self.settings["interpolation"]

    def at_size(self, size: Size) -> Self:
        return replace(self, settings=self.settings | {"input_size": [self.settings["input_size"][0], *size]})

    def with_interpolation(self, interpolation: Interpolation) -> Self:
        return replace(self, settings=self.settings | {"interpolation": interpolation}, is_edited=True)

    def _function(self) -> PictureFunction:
        timm = import_extra("timm", "hub")
        settings = self.settings | {"input_size": tuple(self.settings["input_size"])}

        return timm.data.create_transform(**settings, normalize=False)


def to_bgr(_: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A hook for a model whose processor ``gives_bgr``."""
    return (inputs[0].flip(1), *inputs[1:])


def turns_to_bgr(model: nn.Module) -> bool:
    return to_bgr in model._forward_pre_hooks.values()
