"""Natural evolution strategies (Ilyas et al. 2018): projected ascent on a gradient estimated from scores.

∇ loss(x) ≈ Σᵢ (loss(x + σuᵢ) − loss(x − σuᵢ)) uᵢ / (2nσ), for n Gaussian directions uᵢ. On large images
the directions are drawn on a coarser grid (Ilyas et al. 2019), since neighbours have similar gradients.
"""

import torch
from torch import Tensor

from depthguard.attacks.budgets import round_within, within
from depthguard.attacks.grids import enlarge, grid_size, magnification
from depthguard.attacks.problem import Budget, Problem, log_odds_against
from depthguard.numerics.noise import Noise
from depthguard.numerics.norms import INF, direction, per_row
from depthguard.specs import Count, Norm, Positive, Share

_STEP = {INF: 0.5, 2: 0.4}  # as a share of the budget


def nes(
    problem: Problem,
    *,
    norm: Norm = INF,
    eps: Budget | None = None,
    steps: Count = 50,
    queries: Count = 40,
    sigma: Positive = 2 / 255,
    momentum: Share = 0.9,
    scale: Positive | None = None,
) -> Tensor:
    """Each step spends ``queries`` on the gradient, in pairs. An image stops at its first success.

    ``scale`` is the spacing of the directions' grid, in pixels: by default 1 at 32×32, and 7 at 224×224.
    """
    assert eps is not None
    x = problem.x
    radius = per_row(eps, x).to(x).expand(len(x), 1, 1, 1)
    grid = grid_size(x, scale or magnification(x))

    current = x.clone()
    result = x.clone()
    velocity = torch.zeros_like(x)
    rows = torch.arange(len(x), device=x.device)

    for step in range(steps):
        part = problem[rows]
        gradient = estimate_gradient(part, current[rows], grid, (queries + 1) // 2, sigma, step)
        current[rows], velocity[rows] = ascend(
            part.x, current[rows], velocity[rows], gradient, norm, radius[rows], _STEP[norm], momentum
        )
        if problem.discrete:
            result[rows] = round_within(part.x, current[rows], norm, radius[rows])
        else:
            result[rows] = current[rows]

        rows = rows[~part.fools(result[rows])]
        if not len(rows):
            break

    return result


def ascend(
    x: Tensor,
    current: Tensor,
    velocity: Tensor,
    gradient: Tensor,
    norm: float,
    radius: float | Tensor,
    step: float,
    momentum: float,
) -> tuple[Tensor, Tensor]:
    """The next image and velocity. ``step`` is a share of the ``radius``."""
    velocity = momentum * velocity + direction(gradient, 2)
    move = step * radius * direction(velocity, norm)

    return within(x, current + move, norm, radius), velocity


def estimate_gradient(
    problem: Problem, current: Tensor, grid: tuple[int, int], pairs: int, sigma: float, step: int
) -> Tensor:
    """The probes of all the images share batches. If the problem is discrete, they are 8-bit images."""
    count, channels = current.shape[:2]
    total = torch.zeros_like(current)
    group_size = max(problem.batch_size // count, 1)

    for group in torch.arange(pairs, device=current.device).split(group_size):
        # A stream for each probe, so that the grouping does not change the draws.
        noise = Noise((group[:, None] + problem.noise.seeds).flatten())
        directions = enlarge(noise.normal((channels, *grid), "nes", step), current)
        centres = current.repeat(len(group), 1, 1, 1)
        y = problem.y.repeat(len(group))

        ahead = log_odds_against(problem.model(problem.as_saved(centres + sigma * directions)), y)
        behind = log_odds_against(problem.model(problem.as_saved(centres - sigma * directions)), y)
        weighted = per_row(ahead - behind, directions) * directions
        total += weighted.unflatten(0, (len(group), count)).sum(0)

    return total / (2 * pairs * sigma)
