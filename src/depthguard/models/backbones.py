"""A backbone is a network with no head. Its ``Classifier`` gives features in the place of logits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.models.preprocessing import Shape


def as_input(x: Tensor, shape: Shape) -> Tensor:
    """A model's pixels, stretched to a backbone's shape. Gradients pass."""
    channels, height, width = shape
    if x.shape[1] != channels:
        x = x.mean(1, keepdim=True).expand(-1, channels, -1, -1)

    return _stretching(x.shape[2], height, x.device) @ x @ _stretching(x.shape[3], width, x.device).T


def _stretching(old: int, new: int, device: torch.device) -> Tensor:
    """New × old: a triangle filter, which widens as it shrinks. As a matrix, any runtime applies it alike."""
    centres = (torch.arange(new, device=device) + 0.5) * old / new - 0.5
    distances = (centres[:, None] - torch.arange(old, device=device)).abs()

    return F.normalize((1 - distances / max(old / new, 1)).clamp_min(0), p=1, dim=1)
