"""The gradient attack on a model and its detector together, in L∞ and L2.

The perturbation is kept in floats, but the defence only ever sees its 8-bit rounding, and the gradient
there is applied straight through. So every step is also an exact test, and nothing is lost when the
result is saved. Each image has its own budget, and leaves the batch when its work is done.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from depthguard.attacks.budgets import round_within, within
from depthguard.attacks.problem import CLEARANCE, without
from depthguard.evaluation.adaptive import rules
from depthguard.evaluation.adaptive.defence import Defence
from depthguard.evaluation.adaptive.found import Found
from depthguard.numerics.noise import Noise
from depthguard.numerics.norms import INF, TINY, direction, dual, per_row, size

LEVEL = 1 / 255

FIRST_STEP, LAST_STEP = {INF: 1.0, 2: 0.35}, 0.03  # as shares of the radius
MOMENTUM, SQUARES = 0.6, 0.95
FIRST_CHANGE, LAST_CHANGE = 0.2, 0.02  # of the radius, in a search for the smallest


@dataclass(frozen=True)
class Attempt:
    rule: rules.Rule = "penalty"
    rival: int = 0  # aim at the wrong class of this rank; 0 takes whichever leads at each step
    resume: bool = False  # start from the best so far, with shorter steps, not from the clean image


def descend(
    defence: Defence,
    x: Tensor,
    y: Tensor,
    found: Found,
    attempts: Sequence[Attempt],
    *,
    norm: float,
    eps: Tensor,
    steps: int,
    seed: int = 0,
    down_to: Tensor | None = None,
) -> None:
    """Run the attempts side by side on the 8-bit images ``x``, and improve ``found``.

    An image is done at its first evasion within ``eps``. With ``down_to``, it is done only once its evasion
    is that small: until then the radius shrinks after a success and grows after a failure, as in DDN (Rony
    et al. 2019), but always stays under the best size so far.
    """
    enough = eps if down_to is None else down_to
    waiting = (~found.within(enough)).nonzero()[:, 0]
    if not len(waiting):
        return
    rows = _Rows.start(defence, x, y, found, waiting, attempts, norm, seed)
    rows.radius = eps[rows.owner]
    if down_to is not None:
        rows.radius = torch.where(rows.pace < 1, rows.radius, torch.minimum(rows.radius, rows.scale / 2))
    for step in range(steps):
        remaining = (1 + math.cos(math.pi * step / steps)) / 2
        clean = x[rows.owner]
        rows.radius = torch.minimum(rows.radius, torch.minimum(eps, _under(found.size, norm))[rows.owner])
        radius = _usable(rows.radius, norm)
        # In L∞, the floats may go as far as still rounds into the budget.
        rows.point = within(clean, rows.point, norm, radius + (0.49 * LEVEL if norm == INF else 0))
        image = round_within(clean, rows.point, norm, radius)
        lead, model_slope = defence.model_slope(image, y[rows.owner], rows.rival)
        fooled = lead < -CLEARANCE
        excess, score_slope = torch.full_like(lead, INF), torch.zeros_like(image)
        if len(needed := (fooled | (rows.rule == rules.ORTHOGONAL)).nonzero()[:, 0]):
            excess[needed], score_slope[needed] = defence.score_slope(image[needed])
        excess = torch.where(fooled, excess, INF)
        found.offer(rows.owner, image, size(image - clean, norm), excess)

        slope = rules.uphill(rows.rule, fooled, rows.weight, model_slope, score_slope)
        rows.weight = rules.next_weight(rows.weight, fooled)
        length = torch.minimum(radius, rows.scale) * (LAST_STEP + (FIRST_STEP[norm] - LAST_STEP) * remaining)
        rows.point = rows.point - per_row(length * rows.pace, slope) * rows.smooth(slope, norm, step)
        if down_to is not None:
            change = LAST_CHANGE + (FIRST_CHANGE - LAST_CHANGE) * remaining
            shrunk = size(image - clean, norm) * (1 - 2 * change)
            rows.radius = torch.where(excess < 0, shrunk, rows.radius * (1 + change / 2))
        rows = rows[((~found.within(enough))[rows.owner]).nonzero()[:, 0]]
        if not len(rows.owner):
            break


@dataclass
class _Rows:
    """The state of each attempt on each image that is still being attacked."""

    owner: Tensor
    rule: Tensor
    rival: Tensor
    scale: Tensor  # a radius that is ample for this image; steps stop growing with the budget beyond it
    radius: Tensor
    pace: Tensor
    weight: Tensor
    point: Tensor
    mean: Tensor
    square: Tensor

    @classmethod
    def start(
        cls,
        defence: Defence,
        x: Tensor,
        y: Tensor,
        found: Found,
        waiting: Tensor,
        attempts: Sequence[Attempt],
        norm: float,
        seed: int,
    ) -> "_Rows":
        x, y, none = x[waiting], y[waiting], torch.full_like(waiting, -1)
        lead, slope = defence.model_slope(x, y, none)
        distance = lead.clamp_min(0) / size(slope, dual(norm)).clamp_min(TINY)
        pixel = x[0].numel() ** (1 / norm)  # the size of a change of 1 in every pixel
        scale = (4 * distance).clamp(pixel * LEVEL * (8 if norm == INF else 4), pixel / 2)
        ranking = without(defence.bare.look(x)[0], y).argsort(1, descending=True)[:, :-1]
        rival = torch.cat([ranking[:, a.rival % ranking.shape[1]] if a.rival else none for a in attempts])
        rule = torch.cat([torch.full_like(none, rules.RULES.index(a.rule)) for a in attempts])
        # Under half a level, so the first image tried is the start itself, but pixels then round in turn.
        noise = Noise.of(x, seed)
        point = torch.cat([found.images[waiting] if a.resume else x for a in attempts])
        point = point + (torch.cat([noise.uniform(x.shape[1:], a) for a in attempts]) - 0.5) * LEVEL / 4
        pace = torch.cat([torch.full_like(scale, 0.4 if a.resume else 1) for a in attempts])
        owner, scale = waiting.repeat(len(attempts)), scale.repeat(len(attempts))
        weight, zeros = torch.full_like(scale, rules.FIRST_WEIGHT), torch.zeros_like(point)
        return cls(owner, rule, rival, scale, scale, pace, weight, point, zeros, zeros)

    def __getitem__(self, which: Tensor) -> "_Rows":
        return _Rows(*(value[which] for value in vars(self).values()))

    def smooth(self, slope: Tensor, norm: float, step: int) -> Tensor:
        """A step of size about 1: Adam's in L∞, where each pixel has its own budget, and momentum's in L2."""
        self.mean = self.mean.lerp(slope, 1 - MOMENTUM)
        if norm != INF:
            return direction(self.mean, norm)
        self.square = self.square.lerp(slope.square(), 1 - SQUARES)
        deviation = (self.square / (1 - SQUARES ** (step + 1))).sqrt()
        return self.mean / (1 - MOMENTUM ** (step + 1)) / deviation.clamp_min(TINY)


def _under(best: Tensor, norm: float) -> Tensor:
    """The largest radius at which an evasion would be an improvement."""
    return best - LEVEL if norm == INF else best * 0.99


def _usable(radius: Tensor, norm: float) -> Tensor:
    return ((radius * 255 + 1e-3).floor() / 255 if norm == INF else radius).clamp_min(LEVEL)
