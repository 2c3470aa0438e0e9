"""Carlini and Wagner (2017): the smallest change that makes f(x) = margin + confidence negative.

L2 minimises ‖δ‖² + c × max(f, 0) with Adam, and searches for the smallest c that works. L∞ minimises f with
every pixel held within τ, and shrinks τ whenever it succeeds. Pixels are clipped to [0, 1], since the
paper's tanh cannot move those that are already black or white. The first c, the first τ and the step size
come from each image's linearised distance, so a few short searches are enough at any scale.

Beside the authors' code (carlini/nn_robust_attacks), this:
- seeks any wrong class unless it is given a target;
- takes up to 4 searches of 30 steps for their 9 of 10,000, and starts each where the last one ended;
- lowers Adam's rate along a cosine, where theirs is fixed;
- clips pixels to τ in L∞ where they penalise them, and has no floor of 1/256 under τ;
- bisects the nearest fooling iterate towards the clean image.
"""

import math

import torch
from torch import Tensor

from depthguard.attacks.adam import Adam, cosine_decay
from depthguard.attacks.boundary import to_boundary
from depthguard.attacks.budgets import within
from depthguard.attacks.problem import CLEARANCE, Budget, Problem
from depthguard.attacks.targets import Target, aimed
from depthguard.models.gradients import input_gradient
from depthguard.numerics.norms import INF, dual, per_row, size
from depthguard.specs import Count, NonNegative, Norm

_RATE = {2: 1.0, INF: 0.5}  # Adam's first step, as a share of the typical change of a pixel
_SETTLED = 1.3  # the search for c ends once it is known to within this factor


def cw(
    problem: Problem,
    *,
    norm: Norm = 2.0,
    eps: Budget | None = None,
    steps: Count = 30,
    searches: Count = 4,
    confidence: NonNegative = 0.0,
    target: Target | None = None,
) -> Tensor:
    """Each of up to ``searches`` takes ``steps``. An image on which they all fail comes back as it was."""
    problem = aimed(problem, target, confidence)
    nearest = _Nearest(problem, norm)

    shortfall, gradient = nearest.visit(problem.x)
    steepness = size(gradient, dual(norm)).clamp_min(1e-12)
    diameter = gradient[0].numel() ** (1 / norm)
    guess = ((shortfall.clamp_min(0) + CLEARANCE) / steepness).clamp_max(diameter)

    if norm == INF:
        _shrink_box(problem, nearest, guess, steps, searches)
    else:
        # On a linear model, the smallest c that works is 2 × distance / steepness.
        _search_weight(problem, nearest, guess, 4 * guess / steepness, steps, searches)

    return to_boundary(problem, nearest.image, norm, 10)


class _Nearest:
    """The nearest fooling image that each row has visited."""

    def __init__(self, problem: Problem, norm: float) -> None:
        self.problem = problem
        self.norm = norm
        self.image = problem.x.clone()
        self.distance = torch.full((len(problem.x),), torch.inf, device=problem.x.device)

    def visit(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """f at ``image``, and its gradient."""
        leaf = image.detach().requires_grad_()
        value = self.problem.shortfall(self.problem.model(leaf)) + CLEARANCE

        distance = size(image - self.problem.x, self.norm)
        nearer = (value < 0) & (distance < self.distance)
        self.image = torch.where(per_row(nearer, image), image, self.image)
        self.distance = torch.where(nearer, distance, self.distance)

        return value.detach(), input_gradient(value, leaf)


def _search_weight(
    problem: Problem, nearest: _Nearest, guess: Tensor, weight: Tensor, steps: int, searches: int
) -> None:
    current = problem.x.clone()
    low = torch.zeros_like(weight)
    high = torch.full_like(weight, torch.inf)

    for _ in range(searches):
        rows = (high > _SETTLED * low).nonzero()[:, 0]
        if not len(rows):
            break

        guess = torch.where(nearest.distance.isfinite(), nearest.distance, guess)
        found = _Nearest(problem[rows], 2)
        current[rows] = _descend(found, current[rows], guess[rows], weight[rows], steps)

        nearer = found.distance < nearest.distance[rows]
        nearest.image[rows[nearer]] = found.image[nearer]
        nearest.distance[rows[nearer]] = found.distance[nearer]

        worked = found.distance.isfinite()
        high[rows[worked]] = weight[rows[worked]]
        low[rows[~worked]] = weight[rows[~worked]]
        weight = torch.where(high.isfinite(), (low + high) / 2, (10 * weight).clamp_max(1e12))
        guess = 3 * guess


def _descend(nearest: _Nearest, current: Tensor, guess: Tensor, weight: Tensor, steps: int) -> Tensor:
    x = nearest.problem.x
    adam = Adam(current)
    rate = per_row(_RATE[2] * guess / math.sqrt(x[0].numel()), x)

    for step in range(steps):
        value, value_gradient = nearest.visit(current)
        gradient = 2 * (current - x) + per_row(weight * (value >= 0), x) * value_gradient
        current = (current - rate * cosine_decay(step, steps) * adam(gradient)).clamp(0, 1)

    return current


def _shrink_box(problem: Problem, nearest: _Nearest, bound: Tensor, steps: int, searches: int) -> None:
    x = problem.x
    current = x

    for search in range(searches):
        adam = Adam(x)
        for step in range(steps):
            value, gradient = nearest.visit(current)

            change = 0.1 * cosine_decay(search * steps + step, searches * steps)
            wider = torch.where(nearest.distance.isfinite(), bound * (1 + change), bound * 1.2)
            bound = torch.where(value < 0, bound * (1 - change), wider.minimum(nearest.distance)).clamp_max(1)

            rate = per_row(_RATE[INF] * cosine_decay(step, steps) * bound, x)
            current = within(x, current - rate * adam(gradient), INF, bound)
