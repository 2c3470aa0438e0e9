"""Changes that hide a query from a monitor, and leave the model's answer much as it was."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from depthguard.attacks.grids import enlarge, grid_size

# A convolutional network hardly notices a shift by a multiple of its total stride. These are the usual ones.
_SMALL_STRIDE = 4
_LARGE_STRIDE = 32
_LARGE_SIDE = 128
_WOBBLE = 0.4  # by which a warp may exceed its size, so that no search fits a few views

# Of a scattered view.
_LEAST_WARP = 0.15
_MOST_WARP = 0.35
_MOST_ROTATION = 20
_MOST_SHIFT = 0.2


@dataclass(frozen=True)
class Disguise:
    """How far a query is moved from the image that it stands for."""

    rotation: float = 0.0  # in degrees
    stretch: float = 0.0  # the logarithm of the factor along one axis; the other shrinks as much
    shear: float = 0.0  # the same along the diagonals
    mirror: bool = False
    shift: float = 0.0  # sideways, as a share of the width; what leaves comes in opposite
    brightness: float = 0.0  # added to every pixel
    noise: float = 0.0  # the deviation, drawn afresh for each query

    def draw(self, rng: Generator) -> "Disguise":
        """A view: each change goes one way or the other, and each warp perhaps a little further."""
        draws = 2 * torch.rand(4, generator=rng) - 1
        turn, stretch, shear, side = (draws.sign() + _WOBBLE * draws).tolist()

        return replace(
            self,
            rotation=turn * self.rotation,
            stretch=stretch * self.stretch,
            shear=shear * self.shear,
            shift=math.copysign(self.shift, side),
        )

    def show(self, image: Tensor, rng: Generator) -> Tensor:
        if self.rotation or self.stretch or self.shear:
            image = _warp(image, self.rotation, self.stretch, self.shear)
        if self.mirror:
            image = image.flip(3)
        if self.shift:
            image = _roll(image, self.shift)
        if self.noise:
            image = image + self.noise * gaussian_field(image, 1, rng)

        return image + self.brightness


@dataclass(frozen=True)
class Scattered(Disguise):
    """Each view is a disguise of its own, far from the image and from most other views."""

    def draw(self, rng: Generator) -> Disguise:
        turn, axis, size, mirror, side = torch.rand(5, generator=rng).tolist()
        size = _LEAST_WARP + size * (_MOST_WARP - _LEAST_WARP)

        return Disguise(
            rotation=(2 * turn - 1) * _MOST_ROTATION,
            stretch=size * math.cos(2 * math.pi * axis),
            shear=size * math.sin(2 * math.pi * axis),
            mirror=mirror < 0.5,
            shift=(2 * side - 1) * _MOST_SHIFT,
        )


def gaussian_field(image: Tensor, spacing: float, rng: Generator) -> Tensor:
    """Noise with a deviation of 1, drawn at points that lie ``spacing`` pixels apart."""
    field = torch.randn(1, image.shape[1], *grid_size(image, spacing), generator=rng)
    if spacing <= 1:
        return field

    field = enlarge(field, image)
    return field / field.square().mean().sqrt()


def _warp(image: Tensor, rotation: float, stretch: float, shear: float) -> Tensor:
    angle = math.radians(rotation)
    linear = torch.linalg.matrix_exp(torch.tensor([[stretch, shear - angle], [shear + angle, -stretch]]))

    grid = F.affine_grid(F.pad(linear, (0, 1))[None], list(image.shape), align_corners=False)
    return F.grid_sample(image, grid, "bicubic", "reflection", align_corners=False)


def _roll(image: Tensor, share: float) -> Tensor:
    side = image.shape[3]
    stride = _LARGE_STRIDE if side >= _LARGE_SIDE else _SMALL_STRIDE

    return image.roll(stride * round(share * side / stride), 3)
