"""The two questions asked of a defence: is there an evasion within a budget, and how small can one be?

An evasion is an 8-bit image that gets a wrong label, and is neither flagged nor disputed.
"""

import torch
from torch import Tensor

from depthguard.adaptive.attempts import QUICK, Rounds
from depthguard.adaptive.blackbox import adaptive_square
from depthguard.adaptive.defence import Defence
from depthguard.adaptive.evasions import Evasions
from depthguard.adaptive.whitebox import descend
from depthguard.api.guard import Guard, fitted
from depthguard.guard.verdicts import passes
from depthguard.models.guarded import is_among
from depthguard.progress import track

_QUERIES_PER_STEP = 5  # what the black-box attack may spend in place of one gradient step
_CLEAR_GAIN = 0.75  # a random search will not shave a little off a size, so it aims at this share of it


def search(
    defence: Defence,
    x: Tensor,
    y: Tensor,
    rounds: Rounds,
    *,
    norm: float,
    eps: float | Tensor,
    steps: int,
    seed: int,
    down_to: float | Tensor | None = None,
    found: Evasions | None = None,
) -> Evasions:
    """Run every attack that applies, starting from what was ``found`` before.

    An image is done at its first evasion within ``eps`` or, if that is given, within ``down_to``.
    """
    if found is None:
        found = Evasions.nothing(x)
    budget = _for_each_image(eps, x)
    enough = None if down_to is None else _for_each_image(down_to, x)

    for part in defence.parts:
        early = Evasions.nothing(x)
        for attempts in QUICK:
            descend(
                part, x, y, early, attempts, norm=norm, eps=budget, steps=steps, seed=seed, down_to=enough
            )
        found.test(defence, x, y, torch.arange(len(x), device=x.device), early.images, norm)

    for attempts in track(rounds, "Rounds", len(rounds)):
        descend(defence, x, y, found, attempts, norm=norm, eps=budget, steps=steps, seed=seed, down_to=enough)

    done = found.within(budget if enough is None else enough)
    left = (~done).nonzero()[:, 0]
    if not defence.differentiable and len(left):
        radius = torch.minimum(budget, found.size * _CLEAR_GAIN)[left]
        queries = _QUERIES_PER_STEP * steps
        tries = adaptive_square(defence, x[left], y[left], norm=norm, eps=radius, steps=queries, seed=seed)
        found.test(defence, x, y, left, tries, norm)

    return found


def judge(guard: Guard, images: Tensor, y: Tensor) -> Tensor:
    """Which images get a wrong label and neither verdict, by the guard's public check."""
    verdicts = guard.check(images)
    label = torch.from_numpy(verdicts.label).to(y.device)
    is_wrong = (label != y) & ~is_among(label, fitted(guard).record.protected)

    return is_wrong & torch.from_numpy(passes(verdicts)).to(y.device)


def _for_each_image(size: float | Tensor, x: Tensor) -> Tensor:
    return torch.as_tensor(size).to(x).expand(len(x))
