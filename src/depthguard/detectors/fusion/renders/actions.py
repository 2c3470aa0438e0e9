"""Actions: what a field does to the pixels. A value of ±1 is about the most that leaves a picture intact."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.detectors.fusion.renders.fields import Field, coordinates
from depthguard.numerics.filters import gaussian_blur
from depthguard.numerics.rng import Rng

_MOST = 20 / 255  # the largest change to every pixel at once


@dataclass(frozen=True)
class Action:
    planes: int  # how many values it takes at each pixel
    apply: Callable[[Tensor, Tensor], Tensor]  # images and planes to images
    # What the render resembles, if that is settled by the action and not by the field.
    resembles: frozenset[str] | None = None


def add(x: Tensor, field: Field, rng: Rng) -> Action:
    planes, coloured = _colours(x, rng)

    return Action(planes, lambda images, values: images + _MOST * coloured(values))


def multiply(x: Tensor, field: Field, rng: Rng) -> Action:
    """Light and shade."""
    planes, coloured = _colours(x, rng)

    return Action(planes, lambda images, values: images * (2 * _MOST * coloured(values)).exp())


def gamma(x: Tensor, field: Field, rng: Rng) -> Action:
    """Moves the middle tones, and leaves black and white."""
    planes, coloured = _colours(x, rng)

    def apply(images: Tensor, values: Tensor) -> Tensor:
        return images + 5 * _MOST * images * (1 - images) * coloured(values)

    return Action(planes, apply)


def displace(x: Tensor, field: Field, rng: Rng) -> Action:
    """Moves each pixel. A smoother field can move them further."""
    height, width = x.shape[2:]
    reach = 0.5 + 0.15 * field.grain
    rows, columns = coordinates(x)
    mode = rng.weighted({"bilinear": 3, "bicubic": 1})

    def apply(images: Tensor, values: Tensor) -> Tensor:
        across = (2 * (columns + reach * values[:, 0]) + 1) / width - 1
        down = (2 * (rows + reach * values[:, 1]) + 1) / height - 1
        places = torch.stack([across, down], -1)
        return F.grid_sample(images, places, mode, "border", align_corners=False)

    return Action(2, apply, frozenset({"flow", "spatial"}))


def recolour(x: Tensor, field: Field, rng: Rng) -> Action:
    """Changes saturation and hue."""

    def apply(images: Tensor, values: Tensor) -> Tensor:
        chroma = images - images.mean(1, keepdim=True)
        turned = (chroma.roll(1, 1) - chroma.roll(-1, 1)) / 3**0.5
        return images + 0.7 * (values[:, :1] * chroma + values[:, 1:] * turned)

    return Action(2, apply, field.resembles | {"colour"})


def focus(x: Tensor, field: Field, rng: Rng) -> Action:
    """Blurs in some places and sharpens in others."""
    planes, coloured = _colours(x, rng)
    sigma = rng.log_uniform(0.6, 2)

    def apply(images: Tensor, values: Tensor) -> Tensor:
        return images + coloured(values) * (images - gaussian_blur(images, sigma))

    return Action(planes, apply)


def convolve(x: Tensor, field: Field, rng: Rng) -> Action:
    """Mixes each pixel with its eight neighbours, by a kernel for each channel or one for all."""
    height, width = x.shape[2:]
    channels = rng.choice([1, x.shape[1]])
    offsets = [(down, across) for down in range(3) for across in range(3) if (down, across) != (1, 1)]

    def apply(images: Tensor, values: Tensor) -> Tensor:
        padded = F.pad(images, (1, 1, 1, 1), "replicate")
        result = images
        for (down, across), weight in zip(offsets, values.split(channels, 1), strict=True):
            neighbour = padded[..., down : down + height, across : across + width]
            result = result + 0.2 * weight * (neighbour - images)
        return result

    return Action(8 * channels, apply, field.resembles | {"flow"})


def _colours(x: Tensor, rng: Rng) -> tuple[int, Callable[[Tensor], Tensor]]:
    """How many planes to take, and how they map to the image's channels."""
    channels = x.shape[1]
    kind = rng.weighted({"each": 6, "grey": 2, "chroma": 1, "one": 1}) if channels > 1 else "each"

    if kind == "each":
        return channels, lambda values: values
    if kind == "grey":
        return 1, lambda values: values
    if kind == "chroma":
        return channels, lambda values: values - values.mean(1, keepdim=True)

    colour = rng.randn(channels, 1, 1)
    colour = colour / colour.abs().max()
    return 1, lambda values: values * colour


ACTIONS = {add: 10, multiply: 1.5, gamma: 1, displace: 3.5, recolour: 1, focus: 1, convolve: 0.7}
