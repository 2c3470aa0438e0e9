"""Small differentiable image filters. Edges repeat their last pixel."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def gaussian_blur(x: Tensor, sigma: float) -> Tensor:
    """Each channel on its own, under a window that reaches two standard deviations."""
    radius = math.ceil(2 * sigma)
    offsets = torch.arange(-radius, radius + 1, device=x.device)
    weights = (-0.5 * (offsets / sigma) ** 2).softmax(0)

    channels = x.shape[1]
    kernel = (weights[:, None] * weights).expand(channels, 1, -1, -1)
    padded = F.pad(x, (radius,) * 4, "replicate")

    return F.conv2d(padded, kernel, groups=channels)


def random_warp(x: Tensor, draws: Tensor, *, mirrors: bool = True) -> Tensor:
    """A turn of up to 10°, a zoom of up to 10%, a shift of up to 5%, and half of the time a mirror.

    ``draws`` has five uniform numbers for each image.
    """
    height, width = x.shape[2:]
    turn, zoom, down, across, mirror = (2 * draws.to(x) - 1).unbind(1)

    angle = math.radians(10) * turn
    cos = (1 + 0.1 * zoom) * angle.cos()
    sin = (1 + 0.1 * zoom) * angle.sin()
    flip = torch.where(mirror < 0, -1, 1) if mirrors else 1

    rows = [flip * cos, -sin * height / width, 0.1 * across, flip * sin * width / height, cos, 0.1 * down]
    grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(x.shape), align_corners=False)

    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)
