"""Fields: how parameters in [−1, 1] spread over an image, as planes of values in about that range."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.numerics.rng import Rng

PIXEL_NOISE = frozenset({"one-step", "iterated", "minimal", "diverse", "transfer", "universal"})
_SMOOTH = frozenset({"smooth"})
_BLOCKY = frozenset({"smooth", "query"})  # Square paints stripes and blocks
_COLOUR = frozenset({"colour"})


@dataclass(frozen=True)
class Field:
    shape: tuple[int, ...]  # of one plane's parameters
    spread: Callable[[Tensor], Tensor]  # N × planes × shape to N × planes × H × W
    grain: float  # the distance in pixels over which its values change
    resembles: frozenset[str] = frozenset()  # families of attack


def pixels(x: Tensor, rng: Rng) -> Field:
    """A parameter for each pixel."""
    return Field(x.shape[2:], lambda parameters: parameters, 1, PIXEL_NOISE)


def grid(x: Tensor, rng: Rng, finest: int | None = None) -> Field:
    """A coarse grid, enlarged."""
    height, width = x.shape[2:]
    rows = rng.count(3, height / 1.5) if finest is None else rng.count(1, finest)
    stretch = rng.log_uniform(0.25, 4) if rng.chance(0.2) else 1
    columns = min(max(round(rows * stretch * width / height), 1), width)
    mode = rng.weighted({"bilinear": 2, "bicubic": 2, "nearest": 1 if finest is None else 0})

    def spread(parameters: Tensor) -> Tensor:
        return F.interpolate(parameters, (height, width), mode=mode)

    grain = min(height / rows, width / columns)
    return Field((rows, columns), spread, grain, _BLOCKY if mode == "nearest" else _SMOOTH)


def constant(x: Tensor, rng: Rng) -> Field:
    """The same value everywhere."""
    height, width = x.shape[2:]

    return Field((1, 1), lambda parameters: parameters.expand(-1, -1, height, width), height, _COLOUR)


def stripes(x: Tensor, rng: Rng) -> Field:
    """A value for each of some parallel lines, in one direction or two."""
    height, width = x.shape[2:]
    count = rng.count(min(12, width), max(height, width) * 1.4)
    first = rng.choice([0, math.pi / 2, rng.uniform(0, math.pi)])
    angles = [first, first + math.pi / 2][: rng.randint(1, 2)]

    rows, columns = coordinates(x)
    lines = []
    for angle in angles:
        across = rows * math.sin(angle) + columns * math.cos(angle)
        across = (across - across.min()) / (across.max() - across.min() + 1e-6)
        lines.append((across * (count - 1)).round().long())

    def spread(parameters: Tensor) -> Tensor:
        return torch.stack([parameters[:, :, i, line] for i, line in enumerate(lines)]).mean(0)

    return Field((len(angles), count), spread, max(width / count, 1), frozenset({"query"}))


def tile(x: Tensor, rng: Rng) -> Field:
    """A small pattern, repeated."""
    height, width = x.shape[2:]
    side = rng.count(3, min(height, width) / 2)

    def spread(parameters: Tensor) -> Tensor:
        repeated = parameters.repeat(1, 1, math.ceil(height / side), math.ceil(width / side))
        return repeated[..., :height, :width]

    return Field((side, side), spread, 1, frozenset({"universal"}))


def band(x: Tensor, rng: Rng) -> Field:
    """A ring of spatial frequencies, or a wedge of that ring."""
    height, width = x.shape[2:]
    centre = rng.log_uniform(min(2 / height, 0.25), 0.6)  # cycles for each pixel
    down = torch.fft.fftfreq(height, device=x.device)[:, None]
    across = torch.fft.rfftfreq(width, device=x.device)

    octaves = ((down.hypot(across) + 1e-4) / centre).log2()
    gain = (-0.5 * (octaves / rng.uniform(0.2, 1)) ** 2).exp()
    if rng.chance(0.3):
        gain = gain * (torch.atan2(down, across) - rng.uniform(0, math.pi)).cos() ** 8
    gain = gain / (gain.square().mean().sqrt() + 1e-9)
    drive = 0.5 * min(3 * centre, 1)  # optimised parameters put most of their energy inside a narrow band

    def spread(parameters: Tensor) -> Tensor:
        return (drive * torch.fft.irfft2(torch.fft.rfft2(parameters) * gain, (height, width))).tanh()

    return Field((height, width), spread, max(0.5 / centre, 1), _SMOOTH if centre < 0.2 else PIXEL_NOISE)


def cosines(x: Tensor, rng: Rng) -> Field:
    """Some of the cosines of each block, as JPEG has them."""
    height, width = x.shape[2:]
    side = rng.choice([2, 4, 8, 8])
    positions = torch.arange(side, device=x.device)
    waves = (math.pi * positions[:, None] * (positions + 0.5) / side).cos()

    lowest = rng.randint(0, side - 1)
    highest = rng.randint(max(lowest, 1), 2 * side - 2)
    orders = [(i, j) for i in range(side) for j in range(side) if lowest <= i + j <= highest]
    atoms = torch.stack([waves[i, :, None] * waves[j] for i, j in orders]) / math.sqrt(len(orders))

    def spread(parameters: Tensor) -> Tensor:
        planes = F.conv_transpose2d(parameters.flatten(0, 1), atoms[:, None], stride=side)
        return planes[:, 0, :height, :width].unflatten(0, parameters.shape[:2])

    shape = (len(orders), math.ceil(height / side), math.ceil(width / side))
    return Field(shape, spread, 1, _SMOOTH if highest <= side / 2 else PIXEL_NOISE)


def tones(x: Tensor, rng: Rng, finest: int = 24) -> Field:
    """A curve over the pixel's own value, the same at every place."""
    knots = rng.count(min(6, finest / 2), finest) + 1
    values = x if rng.chance(0.75) else x.mean(1, keepdim=True)

    def spread(parameters: Tensor) -> Tensor:
        channels = torch.arange(parameters.shape[1], device=x.device) % values.shape[1]
        position = values[:, channels].flatten(2) * (knots - 1)
        below = position.floor().clamp_max(knots - 2).long()
        curve = torch.lerp(parameters.gather(2, below), parameters.gather(2, below + 1), position - below)
        return curve.unflatten(2, x.shape[2:])

    return Field((knots,), spread, 2, _COLOUR)


def segments(x: Tensor, rng: Rng) -> Field:
    """A value for each group of pixels that are alike in colour, and perhaps near each other."""
    count = rng.count(8, 48)
    nearness = rng.choice([0, rng.log_uniform(0.2, 2)])
    place = nearness * torch.stack(coordinates(x)) / max(x.shape[2:])
    points = torch.cat([x, place.expand(len(x), -1, -1, -1)], 1).flatten(2).mT

    chosen = (rng.rand(count) * points.shape[1]).long()
    distances = torch.cdist(points[:, chosen], points)
    membership = (-distances / rng.log_uniform(0.01, 0.06)).softmax(1)

    def spread(parameters: Tensor) -> Tensor:
        return (parameters @ membership).unflatten(2, x.shape[2:])

    return Field((count,), spread, 2, (_COLOUR | _SMOOTH) if nearness else _COLOUR)


def coordinates(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each pixel's row and column."""
    rows, columns = (torch.arange(side, device=x.device, dtype=x.dtype) for side in x.shape[2:])

    return rows[:, None].expand(x.shape[2:]), columns.expand(x.shape[2:])


# How often each is drawn.
FIELDS: dict[Callable[[Tensor, Rng], Field], float] = {
    pixels: 5,
    grid: 8,
    stripes: 1.5,
    tile: 1,
    band: 3,
    cosines: 1.5,
    tones: 3,
    segments: 2,
}
