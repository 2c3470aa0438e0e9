"""Two attacks in the form of the script that HAMPER's authors used, aldahdooh/detectors_review."""

from torch import Tensor

import depthguard as dg
from depthguard.attacks.problem import Budget, Problem
from depthguard.attacks.spatial import transform
from depthguard.numerics.norms import direction, per_row, size
from depthguard.specs import Count, Norm

_DENSE_STEP = 4.0


def dense_pgd(problem: Problem, *, norm: Norm = 1.0, eps: Budget | None = None, steps: Count = 20) -> Tensor:
    """PGD in L1 that rescales onto the ball, so it changes every pixel a little."""
    x = problem.x

    current = x
    for _ in range(steps):
        gradient, _ = problem.ascent(current)
        change = current + _DENSE_STEP * direction(gradient, norm) - x
        current = (x + change * per_row((eps / size(change, norm)).clamp_max(1), x)).clamp(0, 1)

    return current


def one_transform(problem: Problem) -> Tensor:
    """The spatial attack with no search: the largest turn and shift."""
    x = problem.x

    return transform(x, x.new_full((len(x),), -30), x.new_full((len(x), 2), -8), "black")


def register() -> None:
    dg.register_attack("dense-pgd", dense_pgd, family="iterated", kind="budget", norms=[1])
    dg.register_attack("one-transform", one_transform, family="spatial", kind="free", needs_gradients=False)
