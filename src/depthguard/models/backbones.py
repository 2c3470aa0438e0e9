"""A backbone is a network with no head. Its ``Classifier`` gives features in the place of logits."""

import torch
from torch import Tensor

from depthguard.models.preprocessing import Shape


def as_input(x: Tensor, shape: Shape) -> Tensor:
    """A model's pixels, stretched to a backbone's shape. Gradients pass."""
    channels, height, width = shape
    if x.shape[1] != channels:
        x = x.mean(1, keepdim=True).expand(-1, channels, -1, -1)

    rows = _stretching(x.shape[2], height, x.device)
    columns = _stretching(x.shape[3], width, x.device)

    return (rows @ x @ columns.T).clamp(0, 1)


def _stretching(old: int, new: int, device: torch.device) -> Tensor:
    """New × old: Keys's cubic filter, which widens as it shrinks. Any runtime applies a matrix alike."""
    centres = (torch.arange(new, device=device) + 0.5) * old / new - 0.5
    d = (centres[:, None] - torch.arange(old, device=device)).abs() / max(old / new, 1)

    near = (1.5 * d - 2.5) * d**2 + 1
    far = -0.5 * (d - 1) * (d - 2) ** 2
    weights = torch.where(d < 1, near, far) * (d < 2)

    return weights / weights.sum(1, keepdim=True)
