"""Texture signals: the image's energy in each principal component of its patches. No model is run."""

import torch
from torch import Tensor

# The variance that rounding to 8 bits adds. Energy below it means nothing.
FLOOR = 1 / (12 * 255**2)


def texture_signals(x: Tensor, coefficients: Tensor) -> Tensor:
    """The mean energy shows strong patterns. The mean log energy shows noise in the flat parts."""
    energy = coefficients.square() + FLOOR
    # Smooth counts of the pixels at either end of the range, which clipping and padding leave behind.
    extremes = torch.stack([(1 + 255 * gap).reciprocal().square().mean((1, 2, 3)) for gap in (x, 1 - x)], 1)
    return torch.cat([energy.mean((2, 3)).log(), energy.log().mean((2, 3)), (extremes + 1e-3).log()], 1)
