"""A statistic on the scale of −log p, so that unlike tests can share a false-alarm rate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

_LEVELS = (0.9, 0.5, 0.25, 0.12, 0.06, 0.03, 0.015, 0.007)
_FEWEST_BEYOND = 5  # ordinary values beyond a knot, for it to be trusted
_SHARPNESS = 4.0  # of the smooth maximum


@dataclass
class TailProbability:
    """Straight lines between the quantiles of ordinary values, and an exponential tail beyond them."""

    knots: Tensor
    heights: Tensor

    @classmethod
    def fit(cls, values: Tensor) -> "TailProbability":
        levels = values.new_tensor([p for p in _LEVELS if p > 0.2 or p * len(values) >= _FEWEST_BEYOND])
        apart = 1e-3 * (values.std() + 1e-3) * torch.arange(len(levels), device=values.device)
        knots = values.quantile(1 - levels) + apart
        heights = -levels.log()

        # One more knot sets the tail's slope from several quantiles, not from the last two alone.
        start = max(len(levels) - 4, 0)
        knots = torch.cat([knots, 2 * knots[-1:] - knots[start]])
        heights = torch.cat([heights, 2 * heights[-1:] - heights[start]])

        return cls(knots, heights)

    def __call__(self, values: Tensor) -> Tensor:
        knots = self.knots.to(values.device)
        heights = self.heights.to(values.device)

        piece = torch.bucketize(values.detach().contiguous(), knots[1:-1])
        slopes = heights.diff() / knots.diff()
        return heights[piece] + slopes[piece] * (values - knots[piece])


def smallest_p(
    statistics: Mapping[str, Tensor], tails: Mapping[str, TailProbability], shares: Mapping[str, float]
) -> Tensor:
    """Several tests as one: the largest of their −log(p / share), smoothed."""
    surprises = [tails[name](value) + math.log(shares[name]) for name, value in statistics.items()]

    return (_SHARPNESS * torch.stack(surprises)).logsumexp(0) / _SHARPNESS
