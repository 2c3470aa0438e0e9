"""Adam (Kingma and Ba 2015), with a step size for each row, and the ascent that shaped attacks share."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from depthguard.attacks.problem import CLEARANCE, Problem, log_odds_against, margin
from depthguard.models.gradients import input_gradient
from depthguard.numerics.norms import TINY, direction, per_row


class Adam:
    """Adam's direction. torch's own optimiser cannot take a step size for each row."""

    def __init__(self, like: Tensor) -> None:
        self.mean = torch.zeros_like(like)
        self.square = torch.zeros_like(like)
        self.count = 0

    def __call__(self, gradient: Tensor) -> Tensor:
        self.count += 1
        self.mean.lerp_(gradient, 0.3)
        self.square.lerp_(gradient.square(), 0.01)

        mean = self.mean / (1 - 0.7**self.count)
        spread = (self.square / (1 - 0.99**self.count)).sqrt()

        # Without a floor, values whose gradient is only rounding error would take full steps.
        floor = 1e-2 * spread.mean(tuple(range(1, spread.ndim)), keepdim=True) + TINY
        return mean / (spread + floor)


def cosine_decay(step: int, steps: int) -> float:
    """From 1 down to nearly 0."""
    return 0.01 + 0.99 * (1 + math.cos(math.pi * step / steps)) / 2


def maximise_loss(
    problem: Problem, render: Callable[[Tensor], Tensor], start: Tensor, steps: int, rate: float
) -> Tensor:
    """Raise the loss of the images ``render(parameters)``, with every parameter held within ±1.

    Returns each row's last image that fools the model, or else its last of all.
    """
    parameters = start
    adam = Adam(start)
    result = problem.x
    found = torch.zeros_like(problem.y, dtype=torch.bool)

    for step in range(steps + 1):
        last = step == steps
        parameters = parameters.detach().requires_grad_(not last)
        images = problem.as_saved(render(parameters))
        logits = problem.model(images)

        fooled = margin(logits.detach(), problem.y) < -CLEARANCE
        result = torch.where(per_row(fooled | ~found, result), images.detach(), result)
        found |= fooled
        if last:
            break

        gradient = input_gradient(log_odds_against(logits, problem.y), parameters)
        move = rate * cosine_decay(step, steps) * adam(direction(gradient, 2))
        parameters = (parameters.detach() + move).clamp(-1, 1)

    return result
