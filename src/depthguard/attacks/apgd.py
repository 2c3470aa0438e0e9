"""Auto-PGD (Croce and Hein 2020): PGD with momentum, and a step size that sets itself.

z = project(xₖ + η × direction(∇ loss)), and xₖ₊₁ = project(xₖ + 0.75 (z − xₖ) + 0.25 (xₖ − xₖ₋₁)).
η starts at 2 × eps. At a checkpoint, an image that has stalled halves its η and returns to its best point.
"""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from depthguard.attacks.budgets import round_within, within
from depthguard.attacks.problem import CLEARANCE, Budget, Problem, log_odds_against, margin, without
from depthguard.attacks.targets import Target, aimed
from depthguard.errors import DepthguardError
from depthguard.models.gradients import input_gradient
from depthguard.numerics.norms import INF, direction, per_row
from depthguard.specs import Count, Index, Norm

Loss = Literal["ce", "dlr"]

_NEW_SHARE = 0.75  # of a step; the rest repeats the step before
_RISING_SHARE = 0.75  # an image has stalled unless more of its steps than this raised the loss


def apgd(
    problem: Problem,
    *,
    norm: Norm = INF,
    eps: Budget | None = None,
    steps: Count = 100,
    loss: Loss = "ce",
    restarts: Count = 1,
    target: Target | None = None,
    targets: Index = 0,
) -> Tensor:
    """``target`` is a class that must be reached. Otherwise any wrong class will do.

    ``targets`` aims at that many of the likeliest wrong classes in turn: ``loss=dlr,targets=9`` is
    AutoAttack's APGD-T. Each further run takes only the images that have not fallen yet.
    """
    assert eps is not None
    if target is not None and targets:
        raise DepthguardError("apgd: target fixes the class, and targets tries several: give one of them")
    if problem.target is None:
        problem = aimed(problem, target, 0.0)

    x = problem.x
    radius = per_row(eps, x).to(x).expand(len(x), 1, 1, 1)
    aims = _likeliest_rivals(problem, targets) if targets else [problem.target]

    result = x.clone()
    rows = torch.arange(len(x), device=x.device)
    for run in range(len(aims) * restarts):
        aim = aims[run // restarts]
        part = problem[rows]
        objective = _Objective(part, loss, None if aim is None else aim[rows], norm, radius[rows])
        _ascend(objective, _random_start(part, norm, radius[rows], run), steps)

        result[rows] = objective.image
        rows = rows[~objective.fooled]
        if not len(rows):
            break

    return result


def dlr(logits: Tensor, y: Tensor, aim: Tensor | None) -> Tensor:
    """The difference of logits ratio, which no shift or scaling of the logits changes.

    Its denominator needs three classes, or four with an aim. With fewer, it is the plain difference.
    """
    ordered = logits.sort(descending=True).values
    if aim is None:
        difference = -margin(logits, y)
        lower = ordered[:, 2:3]
    else:
        difference = (logits.gather(1, aim[:, None]) - logits.gather(1, y[:, None]))[:, 0]
        lower = ordered[:, 2:4]

    if logits.shape[1] < (3 if aim is None else 4):
        return difference
    return difference / (ordered[:, 0] - lower.mean(1) + 1e-12)


def checkpoints(steps: int) -> Iterator[int]:
    """The lengths of the periods between checkpoints: 22% of the steps, then 3% fewer each, down to 6%."""
    length = max(int(0.22 * steps), 1)
    decrease = max(int(0.03 * steps), 1)
    shortest = max(int(0.06 * steps), 1)

    while steps > 0:
        yield min(length, steps)
        steps -= length
        length = max(length - decrease, shortest)


class _Objective:
    """The loss of one run. It keeps each row's best image: one that fools, and then the highest loss."""

    def __init__(self, problem: Problem, loss: Loss, aim: Tensor | None, norm: float, radius: Tensor) -> None:
        self.problem = problem
        self.loss = loss
        self.aim = aim
        self.norm = norm
        self.radius = radius

        self.image = problem.x
        self.value = problem.x.new_full(problem.y.shape, -torch.inf)
        self.fooled = torch.zeros_like(problem.y, dtype=torch.bool)

    def project(self, point: Tensor) -> Tensor:
        return within(self.problem.x, point, self.norm, self.radius)

    def __call__(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and its gradient, at the image that ``point`` would be saved as."""
        problem = self.problem
        image = round_within(problem.x, point, self.norm, self.radius) if problem.discrete else point
        leaf = image.detach().requires_grad_()
        logits = problem.model(leaf)
        value = self._loss_of(logits)
        gradient = input_gradient(value, leaf)
        value = value.detach()

        fooled = problem.shortfall(logits.detach()) < -CLEARANCE
        better = torch.where(fooled == self.fooled, value > self.value, fooled)
        self.image = torch.where(per_row(better, image), image, self.image)
        self.value = torch.where(better, value, self.value)
        self.fooled = self.fooled | fooled
        return value, gradient

    def _loss_of(self, logits: Tensor) -> Tensor:
        if self.loss == "dlr":
            return dlr(logits, self.problem.y, self.aim)
        # The log-odds rise and fall with cross-entropy, so the iterates are the same.
        if self.aim is None:
            return log_odds_against(logits, self.problem.y)
        return -log_odds_against(logits, self.aim)


def _ascend(objective: _Objective, start: Tensor, steps: int) -> None:
    current = start
    previous = start
    best = start
    value, gradient = objective(start)
    best_value = value
    best_gradient = gradient

    step_size = 2 * objective.radius
    new_share = 1.0
    halved = torch.ones_like(value, dtype=torch.bool)

    for period in checkpoints(steps):
        best_before = best_value
        rises = torch.zeros_like(value)

        for _ in range(period):
            ahead = objective.project(current + step_size * direction(gradient, objective.norm))
            move = new_share * (ahead - current) + (1 - new_share) * (current - previous)
            previous = current
            current = objective.project(current + move)
            new_share = _NEW_SHARE

            last_value = value
            value, gradient = objective(current)
            rises += value > last_value

            improved = per_row(value > best_value, current)
            best = torch.where(improved, current, best)
            best_gradient = torch.where(improved, gradient, best_gradient)
            best_value = torch.fmax(value, best_value)

        halved = (rises <= _RISING_SHARE * period) | (~halved & (best_value <= best_before))
        stalled = per_row(halved, current)
        step_size = torch.where(stalled, step_size / 2, step_size)
        current = torch.where(stalled, best, current)
        gradient = torch.where(stalled, best_gradient, gradient)


def _random_start(problem: Problem, norm: float, radius: Tensor, run: int) -> Tensor:
    shape = problem.x.shape[1:]
    if norm == INF:
        offset = 2 * problem.noise.uniform(shape, "apgd", run) - 1
    else:
        offset = direction(problem.noise.normal(shape, "apgd", run), 2)
    return (problem.x + radius * offset).clamp(0, 1)


def _likeliest_rivals(problem: Problem, count: int) -> list[Tensor | None]:
    others = without(problem.model(problem.x), problem.y)
    return list(others.topk(min(count, others.shape[1] - 1)).indices.unbind(1))
