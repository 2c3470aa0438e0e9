"""Edits by hand. The attacker knows nothing of the model, and keeps the first edit that fools it."""

import torch
from torch import Tensor

from depthguard.attacks.problem import Problem
from depthguard.data.hand_edits import EDITS, Kind, edit_by_hand
from depthguard.numerics.rng import Rng
from depthguard.specs import Count


def edits(problem: Problem, *, kind: Kind | None = None, steps: Count = 10) -> Tensor:
    """The first of ``steps`` random edits that fools the model, or else the last.

    Each is of this ``kind``, or without one, of any.
    """
    kinds = [kind] if kind else list(EDITS)
    result = problem.x.clone()
    rows = torch.arange(len(result), device=result.device)

    for step in range(steps):
        part = problem[rows]

        for row, image, seed in zip(rows, part.x, part.noise.seeds.tolist(), strict=True):
            rng = Rng((seed, "edit", kind, step))
            result[row] = edit_by_hand(image, rng.choice(kinds), rng)

        rows = rows[~part.fools(result[rows])]
        if not len(rows):
            break

    return result
