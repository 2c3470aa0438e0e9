"""A few pixels, which may take any colour: projected gradient ascent in L0 (Croce and Hein 2019).

Each step moves a dense perturbation, and shows the model only its largest pixels. The others keep what they
have gathered, so a pixel that goes on promising more can displace a chosen one. The number shown starts
higher and shrinks to the budget, which finds better pixels than choosing them all at once.
"""

import math
from typing import Any

import torch
from torch import Tensor

from depthguard.attacks.problem import Problem, log_odds_against
from depthguard.models.gradients import input_gradient
from depthguard.numerics.norms import direction, per_row
from depthguard.specs import Count

_SURPLUS = 16  # the first step shows this many times the budget
_SHRINKING = 0.4  # the share of the steps over which the surplus goes
_RATE = 0.25
_MEMORY = 0.9


def sparse(problem: Problem, *, pixels: Count | None = None, steps: Count = 50) -> Tensor:
    """``pixels`` may change, in all their channels: by default 8 at 32×32, and 56 at 224×224."""
    x = problem.x
    budget = _budget(x, pixels)
    shrinking = int(_SHRINKING * steps)

    delta = torch.zeros_like(x)
    worth = torch.zeros_like(x[:, :1])
    current = x
    result = x
    highest = x.new_full(problem.y.shape, -torch.inf)

    for step in range(steps + 1):
        leaf = current.detach().requires_grad_()
        loss = log_odds_against(problem.model(leaf), problem.y)
        if step > shrinking:
            result = torch.where(per_row(loss.detach() > highest, x), current, result)
            highest = torch.fmax(loss.detach(), highest)
        if step == steps:
            break

        gradient = direction(input_gradient(loss, leaf), 2)
        delta = (x + delta + _RATE * gradient.sign()).clamp(0, 1) - x
        worth = _MEMORY * worth + (gradient * delta).sum(1, keepdim=True)

        surplus = _SURPLUS ** (1 - step / shrinking) if step < shrinking else 1
        current = problem.as_saved(x + delta * _largest(worth, round(budget * surplus)))

    return result


def within_pixels(problem: Problem, candidate: Tensor, options: dict[str, Any]) -> Tensor:
    """``candidate`` with all but its most changed pixels undone."""
    x = problem.x
    change = (candidate - x).square().sum(1, keepdim=True)
    return torch.where(_largest(change, _budget(x, options["pixels"])), candidate, x)


def _budget(x: Tensor, pixels: int | None) -> int:
    return pixels or math.ceil(math.sqrt(x.shape[2] * x.shape[3]) / 4)


def _largest(values: Tensor, count: int) -> Tensor:
    """A mask of each row's ``count`` largest values."""
    flat = values.flatten(1)
    chosen = flat.topk(min(count, flat.shape[1])).indices
    return torch.zeros_like(flat, dtype=torch.bool).scatter(1, chosen, True).view(values.shape)
