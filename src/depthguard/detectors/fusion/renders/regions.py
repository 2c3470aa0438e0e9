"""Regions: where a render acts. Each image of a batch gets a place of its own."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.detectors.fusion.renders.fields import coordinates
from depthguard.numerics.filters import gaussian_blur
from depthguard.numerics.rng import Rng

_PATCH = frozenset({"patch"})
_SPARSE = frozenset({"sparse"})


@dataclass(frozen=True)
class Region:
    mask: Tensor  # N × 1 × H × W, from 0 to 1
    resembles: frozenset[str] = frozenset()


def whole(x: Tensor, rng: Rng) -> Region:
    return Region(torch.ones_like(x[:, :1]))


def spots(x: Tensor, rng: Rng) -> Region:
    """One rectangle or ellipse, or a few."""
    height, width = x.shape[2:]
    count = rng.weighted({1: 6, 2: 1, 4: 1})
    side = math.sqrt(rng.log_uniform(0.012, 0.2) * height * width / count)
    stretch = rng.log_uniform(0.3, 3) if rng.chance(0.4) else 1
    tall = min(max(side * stretch, 1.5), height)
    wide = min(max(side / stretch, 1.5), width)

    rows, columns = coordinates(x)
    down = (rows + 0.5 - tall / 2 - (height - tall) * rng.rand(len(x), count, 1, 1)) / tall
    across = (columns + 0.5 - wide / 2 - (width - wide) * rng.rand(len(x), count, 1, 1)) / wide
    distance = down.hypot(across) if rng.chance(0.25) else torch.maximum(down.abs(), across.abs())

    return Region((distance <= 0.5).any(1, keepdim=True).float(), _PATCH)


def frame(x: Tensor, rng: Rng) -> Region:
    """A strip along some of the edges."""
    height, width = x.shape[2:]
    rows, columns = coordinates(x)
    edges = rng.sample([rows, columns, height - 1 - rows, width - 1 - columns], rng.choice([1, 2, 4, 4]))
    inside = torch.stack(edges).amin(0) < rng.count(1, min(height, width) / 8)

    return Region(inside.float().expand(len(x), 1, -1, -1), _PATCH)


def lines(x: Tensor, rng: Rng) -> Region:
    """A few thin lines."""
    height, width = x.shape[2:]
    shape = (len(x), rng.count(1, 6), 1, 1)
    angle = math.pi * rng.rand(*shape)
    if rng.chance(0.5):
        angle = (angle / (math.pi / 2)).round() * math.pi / 2

    rows, columns = coordinates(x)
    down = rows - height * rng.rand(*shape)
    across = columns - width * rng.rand(*shape)
    distance = (down * angle.cos() + across * angle.sin()).abs()
    inside = distance < 0.5 * rng.count(1, width / 40)

    return Region(inside.any(1, keepdim=True).float(), _PATCH | _SPARSE)


def scatter(x: Tensor, rng: Rng) -> Region:
    """Single pixels, strewn at random."""
    chances = rng.rand(len(x), 1, *x.shape[2:])

    return Region(_highest(chances, rng.log_uniform(0.01, 0.2)), _SPARSE)


def sensitive(gradient: Tensor, rng: Rng) -> Region:
    """The few pixels, or single channels of pixels, that the model heeds most."""
    weight = gradient.abs() if rng.chance(0.25) else gradient.abs().sum(1, keepdim=True)

    return Region(_highest(weight, rng.log_uniform(0.002, 0.04)), _SPARSE)


def blobs(x: Tensor, rng: Rng) -> Region:
    """Smooth shapes that cover a good part of the image."""
    side = rng.count(2, 8)
    heights = F.interpolate(rng.randn(len(x), 1, side, side), x.shape[2:], mode="bicubic")

    return Region(_highest(heights, rng.uniform(0.2, 0.6)))


def content(x: Tensor, rng: Rng) -> Region:
    """Where the eye notices least, in edges and texture; or else the flat, the light or the dark parts."""
    grey = x.mean(1, keepdim=True)
    busy = gaussian_blur((grey - gaussian_blur(grey, 1)).abs(), rng.uniform(0.4, 1.5))
    if rng.chance(0.4):
        return Region((busy / (2 * busy.mean((2, 3), keepdim=True) + 1e-6)).clamp_max(1))

    weight = rng.choice([busy, busy, busy, -busy, grey, -grey])
    return Region(_highest(weight, rng.uniform(0.15, 0.5)))


def _highest(values: Tensor, share: float) -> Tensor:
    """A mask of that share of each image's values."""
    flat = values.flatten(1)
    chosen = flat.topk(math.ceil(share * flat.shape[1]), sorted=False).indices

    return torch.zeros_like(flat).scatter(1, chosen, 1.0).view_as(values)


REGIONS = {
    whole: 13,
    spots: 2.5,
    frame: 0.7,
    lines: 0.7,
    scatter: 0.7,
    sensitive: 1.2,
    blobs: 0.7,
    content: 2,
}
