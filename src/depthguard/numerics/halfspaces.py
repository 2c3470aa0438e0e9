"""Halfspace-mass depth on projected points: Algorithms 1 and 2 of HAMPER (Picot et al. 2023).

Along each direction k, a sub-sample of a class gives a random cut κₖ and the share of the sub-sample on
either side. A point's depth in the class is the mean, over the directions, of the share on its own side.
Classes share the directions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

MAX_SUBSAMPLE = 255  # counts are stored as bytes
_SOFTNESS = 0.2  # width of the surrogate's sigmoid, in standard deviations of the projection
_WORKSPACE = {"cpu": 2**20, "other": 2**27}  # values in one N × classes × K intermediate


class Subsample:
    """Algorithm 1's draws for one class of ``n`` points, filled in as their projections stream past."""

    def __init__(self, n: int, count: int, size: int, rng: torch.Generator, device: torch.device) -> None:
        self.rows = _without_replacement(n, min(size, n), count, rng).to(device)
        self.position = torch.rand(count, generator=rng).to(device)
        self.values = torch.zeros(self.rows.shape, device=device)
        self.seen = 0

    def add(self, projected: Tensor) -> None:
        local = self.rows - self.seen
        inside = local.clamp(0, len(projected) - 1)
        self.values = torch.where(local == inside, projected.gather(0, inside), self.values)
        self.seen += len(projected)

    def cut(self, reach: float) -> tuple[Tensor, Tensor, Tensor]:
        """For each direction: the cut, the number of points left of it, and their standard deviation."""
        values = self.values if len(self.values) else torch.zeros_like(self.position)[None]
        low, high = values.aminmax(dim=0)
        cuts = (low + high) / 2 + reach * (high - low) * (self.position - 0.5)
        return cuts, (values < cuts).sum(0).to(torch.uint8), (values - values.mean(0)).square().mean(0).sqrt()


@dataclass
class Halfspaces:
    cuts: Tensor  # classes × K
    left: Tensor  # classes × K: points of the sub-sample left of the cut
    sizes: Tensor  # classes: points in a sub-sample; a class with none has depth 0 everywhere
    spread: Tensor  # K: standard deviation along each direction, within classes

    @classmethod
    def of(cls, sample: Subsample, reach: float) -> "Halfspaces":
        """One class. ``reach`` is the paper's λ."""
        cuts, left, spread = sample.cut(reach)
        return cls(cuts[None], left[None], torch.tensor([len(sample.values)], device=cuts.device), spread)

    @classmethod
    def join(cls, classes: Sequence["Halfspaces"]) -> "Halfspaces":
        return cls(
            torch.cat([part.cuts for part in classes]),
            torch.cat([part.left for part in classes]),
            torch.cat([part.sizes for part in classes]),
            torch.stack([part.spread for part in classes]).mean(0).clamp_min(1e-6),
        )

    def depth(self, projected: Tensor) -> Tensor:
        """N × classes. The value is exact; the gradient treats each step as a sigmoid."""
        return (self._all_left + _Steps.apply(projected, self)) / self._total

    @cached_property
    def steps(self) -> Tensor:
        """What crossing each cut from left to right adds, in points."""
        return self.sizes[:, None] - 2 * self.left.float()

    @cached_property
    def _all_left(self) -> Tensor:
        return self.left.sum(1).float()

    @cached_property
    def _total(self) -> Tensor:
        return self.sizes.clamp_min(1) * self.cuts.shape[1]


def sum_steps_in_torch(projected: Tensor, halfspaces: Halfspaces) -> Tensor:
    """The compiled kernel's twin for other devices."""
    parts = projected.split(_rows_at_once(halfspaces))
    return torch.cat([((part[:, None] >= halfspaces.cuts) * halfspaces.steps).sum(2) for part in parts])


class _Steps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, halfspaces: Halfspaces) -> Tensor:
        ctx.save_for_backward(projected)
        ctx.halfspaces = halfspaces
        if projected.device.type != "cpu":
            return sum_steps_in_torch(projected, halfspaces)
        from depthguard.numerics.kernels import sum_steps  # numba is slow to import

        out = torch.zeros(len(projected), len(halfspaces.cuts))
        values = projected.detach().contiguous().numpy()
        sum_steps(values, halfspaces.cuts.numpy(), halfspaces.steps.numpy(), out.numpy())
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        halfspaces, rows = ctx.halfspaces, _rows_at_once(ctx.halfspaces)
        width = _SOFTNESS * halfspaces.spread
        cuts, slopes = halfspaces.cuts / width, halfspaces.steps / width
        parts = []
        for part, weight in zip(ctx.saved_tensors[0].split(rows), upstream.split(rows), strict=True):
            soft = torch.sigmoid((part / width)[:, None] - cuts)
            parts.append((weight[:, None] @ (soft * (1 - soft) * slopes))[:, 0])
        return torch.cat(parts), None


def _rows_at_once(halfspaces: Halfspaces) -> int:
    return max(1, _WORKSPACE["cpu" if halfspaces.cuts.is_cpu else "other"] // halfspaces.cuts.numel())


def _without_replacement(n: int, size: int, count: int, rng: torch.Generator) -> Tensor:
    """size × count: each column is a uniform subset of range(n), by Floyd's algorithm."""
    if size == n:
        return torch.arange(n)[:, None].expand(n, count)
    chosen = torch.empty(size, count, dtype=torch.int32)
    for i, top in enumerate(range(n - size, n)):
        draw = torch.randint(top + 1, (count,), generator=rng, dtype=torch.int32)
        chosen[i] = torch.where((chosen[:i] == draw).any(0), top, draw)
    return chosen.long()
