"""Small differentiable image filters. Edges repeat their last pixel."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def gaussian_blur(x: Tensor, sigma: float) -> Tensor:
    radius, channels = math.ceil(2 * sigma), x.shape[1]
    taps = (-0.5 * (torch.arange(-radius, radius + 1, device=x.device) / sigma) ** 2).softmax(0)
    kernel = (taps[:, None] * taps).expand(channels, 1, -1, -1)
    return F.conv2d(F.pad(x, (radius,) * 4, "replicate"), kernel, groups=channels)
