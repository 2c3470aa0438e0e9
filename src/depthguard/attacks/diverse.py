"""Momentum (Dong et al. 2018) over randomly shifted and flipped copies of the image (Xie et al. 2019).

g ← momentum × g + ∇ loss(T(x)) / ‖∇ loss(T(x))‖₁, with a new transform T at every step. The result keeps
fooling under small changes of view, and often fools other models, so it is hard to detect by either.
"""

import math

import torch
from torch import Tensor

from depthguard.attacks.budgets import within
from depthguard.attacks.problem import Budget, Problem, log_odds_against
from depthguard.models.gradients import input_gradient
from depthguard.numerics.noise import Noise
from depthguard.numerics.norms import INF, direction, per_row
from depthguard.specs import Count, Index, Norm, Share


def diverse(
    problem: Problem,
    *,
    norm: Norm = INF,
    eps: Budget | None = None,
    steps: Count = 20,
    momentum: Share = 0.9,
    shift: Index | None = None,
    flip: bool = True,
) -> Tensor:
    """``shift`` is in pixels; by default it is a sixteenth of the shorter side."""
    assert eps is not None
    x = problem.x
    reach = math.ceil(min(x.shape[2:]) / 16) if shift is None else min(shift, max(x.shape[2:]))
    length = per_row(eps * min(2.5 / steps, 1.0), x)

    current = x
    velocity = torch.zeros_like(x)
    for step in range(steps):
        leaf = current.detach().requires_grad_()
        logits = problem.model(random_view(leaf, problem.noise, step, reach, flip))
        gradient = input_gradient(log_odds_against(logits, problem.y), leaf)

        velocity = momentum * velocity + direction(gradient, 1)
        current = within(x, current + length * direction(velocity, norm), norm, eps)

    return current


def random_view(x: Tensor, noise: Noise, step: int, reach: int, flip: bool) -> Tensor:
    """Each image shifted by whole pixels, with its edge repeated, and mirrored half of the time."""
    height, width = x.shape[2:]
    offsets = noise.integers(2 * reach + 1, (2,), "shift", step) - reach
    rows = (torch.arange(height, device=x.device) + offsets[:, :1]).clamp(0, height - 1)
    columns = (torch.arange(width, device=x.device) + offsets[:, 1:]).clamp(0, width - 1)
    if flip:
        columns = torch.where(noise.uniform((1,), "flip", step) < 0.5, columns.flip(1), columns)

    indices = (rows[:, :, None] * width + columns[:, None]).flatten(1)
    return x.flatten(2).gather(2, indices[:, None].expand(-1, x.shape[1], -1)).view(x.shape)
