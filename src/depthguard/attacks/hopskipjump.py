"""HopSkipJump (Chen, Jordan and Wainwright 2020): a minimal attack that sees only the model's decisions.

On the boundary, the mean of random directions, each signed by whether it fools the model, points along the
boundary's normal. Each iteration steps that way, and bisects back towards the clean image.

Beside the authors' code (Jianbo-Lab/HSJA), this:
- has no target, and starts from the nearest of many draws of noise, of several grains;
- takes 30 steps for their 40, and 100 queries at step t for their 100 √t;
- probes in uniform directions in both norms, at 0.05 of the L2 distance;
- bisects to about 1 / (80 √d) of the distance for d values, and gives a step up after 10 halvings;
- returns the nearest iterate, and not the last.
"""

import math

import torch
from torch import Tensor

from depthguard.attacks.boundary import random_image, random_start, to_boundary
from depthguard.attacks.budgets import within
from depthguard.attacks.problem import Budget, Problem
from depthguard.numerics.noise import Noise
from depthguard.numerics.norms import direction, per_row, size
from depthguard.specs import Count, Norm

_PROBE = 0.05  # the length of a probe, as a share of the perturbation's
_BACKOFFS = 10
_OTHER_STARTS = 50


def hopskipjump(
    problem: Problem, *, norm: Norm = 2.0, eps: Budget | None = None, steps: Count = 30, queries: Count = 100
) -> Tensor:
    """``queries`` go into each step's estimate of the normal. An image with no start comes back as it was."""
    result, found = random_start(problem)
    if found.any():
        result[found] = _walk(problem[found], result[found], norm, steps, queries)
    return result


def _walk(problem: Problem, start: Tensor, norm: float, steps: int, queries: int) -> Tensor:
    x = problem.x

    # A probe crosses the boundary by about 1/√d of its length, so the bisection must be finer than that.
    halvings = math.ceil(math.log2(math.sqrt(x[0].numel()) / _PROBE)) + 2
    current = to_boundary(problem, _nearer_start(problem, start, norm), norm, halvings)
    best = current

    for step in range(steps):
        normal = _estimate_normal(problem, current, queries, step)
        length = size(current - x, norm) / math.sqrt(step + 1)
        ahead = _hop(problem, current, per_row(length, x) * direction(normal, norm))
        current = to_boundary(problem, ahead, norm, halvings)

        nearer = size(current - x, norm) < size(best - x, norm)
        best = torch.where(per_row(nearer, x), current, best)

    return best


def _nearer_start(problem: Problem, start: Tensor, norm: float) -> Tensor:
    """Other random directions, each tried a little short of the best so far. One query each is well spent."""
    x = problem.x
    best = to_boundary(problem, start, norm, 8)

    for attempt in range(1, _OTHER_STARTS + 1):
        candidate = within(x, random_image(problem, -attempt), norm, 0.85 * size(best - x, norm))
        best = torch.where(per_row(problem.fools(candidate), x), candidate, best)

    return best


def _estimate_normal(problem: Problem, current: Tensor, queries: int, step: int) -> Tensor:
    """The probes of all the images share batches, and only their sums are kept."""
    shape = current.shape[1:]
    rows = torch.arange(len(current), device=current.device)
    group_size = max(problem.batch_size // len(current), 1)

    # Uniform noise in ±1 has a variance of 1/3.
    reach = per_row(_PROBE * size(current - problem.x, 2) * math.sqrt(3 / shape.numel()), current)

    signed_moves = torch.zeros_like(current)
    all_moves = torch.zeros_like(current)
    votes = torch.zeros_like(reach)

    for group in torch.arange(queries, device=current.device).split(group_size):
        # A stream for each probe, so that the grouping does not change the draws.
        noise = Noise((group[:, None] + problem.noise.seeds).flatten())
        offsets = 2 * noise.uniform(shape, "probe", step).view(-1, *current.shape) - 1
        probes = (current + reach * offsets).clamp(0, 1)

        fooled = problem[rows.repeat(len(group))].fools(probes.flatten(0, 1))
        signs = torch.where(fooled, 1.0, -1.0).view(-1, *reach.shape)
        moves = probes - current

        signed_moves += (signs * moves).sum(0)
        all_moves += moves.sum(0)
        votes += signs.sum(0)

    return voted_normal(signed_moves, all_moves, votes, queries)


def voted_normal(signed_moves: Tensor, all_moves: Tensor, votes: Tensor, queries: int) -> Tensor:
    """From sums over the probes. Taking off the mean vote lowers the variance, unless it is unanimous."""
    return signed_moves - torch.where(votes.abs() < queries, votes / queries, 0) * all_moves


def _hop(problem: Problem, current: Tensor, move: Tensor) -> Tensor:
    """The longest of ``move``, its half, its quarter and so on that still fools the model."""
    result = current.clone()
    rows = torch.arange(len(current), device=current.device)

    for backoff in range(_BACKOFFS):
        candidate = (current[rows] + move[rows] / 2**backoff).clamp(0, 1)
        works = problem[rows].fools(candidate)
        result[rows] = torch.where(per_row(works, candidate), candidate, result[rows])

        rows = rows[~works]
        if not len(rows):
            break

    return result
