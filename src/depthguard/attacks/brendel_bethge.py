"""Brendel and Bethge (2019): follow the decision boundary towards the clean image. foolbox does the walk.

Its own start is random, and one image without a start fails the whole batch. So the start is made here:
DeepFool's result or, failing that, noise.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from depthguard.attacks.boundary import random_start, to_boundary
from depthguard.attacks.deepfool import deepfool
from depthguard.attacks.problem import CLEARANCE, Budget, Problem
from depthguard.errors import import_extra
from depthguard.models.gradients import input_gradient
from depthguard.numerics.norms import INF, per_row, size
from depthguard.specs import Count, Norm

_REGION = 0.3  # the first trust region's radius, as a share of the start's L2 distance
_DECAYS = 5


def brendel_bethge(
    problem: Problem, *, norm: Norm = 2.0, eps: Budget | None = None, steps: Count = 50
) -> Tensor:
    """An image with no start comes back as it was."""
    foolbox = import_extra("foolbox", "foolbox")

    result = deepfool(problem, norm=norm, steps=20, rivals=3)
    found = problem.fools(result)
    if not found.all():
        lost = ~found
        result[lost], found[lost] = random_start(problem[lost])

    result = to_boundary(problem, result, norm, 10)
    rows = found & (size(result - problem.x, 2) > 0)
    if rows.any():
        result[rows] = _walk(foolbox, problem[rows], result[rows], norm, steps)
    return result


def _walk(foolbox: Any, problem: Problem, start: Tensor, norm: float, steps: int) -> Tensor:
    x = problem.x.clamp(0, 1)
    attacks = foolbox.attacks
    kind = attacks.LinfinityBrendelBethgeAttack if norm == INF else attacks.L2BrendelBethgeAttack

    # foolbox multiplies the rate by the number of values in the whole batch. Undo that.
    rates = _REGION * size(start - x, 2).cpu().double().numpy() / x.numel()
    model = foolbox.PyTorchModel(_Shielded(problem).eval(), (0, 1), x.device)

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "At the first initialisation|The given NumPy array is not writable"
            )
            walker = kind(steps=steps, lr=rates, lr_num_decay=_DECAYS, binary_search_steps=0)
            end = walker.run(model, x, problem.y, starting_points=start).detach().clamp(0, 1)
    except (AssertionError, ZeroDivisionError):
        # foolbox rejects a start, or its solver meets a zero gradient. Only that image keeps its start.
        if len(x) == 1:
            return start
        halves = slice(len(x) // 2), slice(len(x) // 2, None)
        return torch.cat([_walk(foolbox, problem[half], start[half], norm, steps) for half in halves])

    fooled = problem.model(end).argmax(1) != problem.y
    return torch.where(per_row(fooled, x), end, start)


class _Shielded(nn.Module):
    """The model as foolbox sees it: with no parameters, and with a boundary a little beyond the real one."""

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.problem = problem

    def forward(self, x: Tensor) -> Tensor:
        model = self.problem.model
        y = self.problem.y[:, None]

        logits = _InputOnly.apply(x, model) if x.requires_grad else model(x)
        return logits.scatter_add(1, y, logits.new_full(y.shape, CLEARANCE / 2))


class _InputOnly(torch.autograd.Function):
    """foolbox calls ``backward()``, which would otherwise fill the ``.grad`` of the user's parameters."""

    @staticmethod
    def forward(context: Any, x: Tensor, model: Callable[[Tensor], Tensor]) -> Tensor:
        with torch.enable_grad():
            context.x = x.detach().requires_grad_()
            context.logits = model(context.x)
        return context.logits.detach()

    @staticmethod
    def backward(context: Any, *weights: Tensor) -> tuple[Tensor, None]:
        with torch.enable_grad():
            return input_gradient(context.logits * weights[0], context.x), None
