"""The ways in which the gradient attack tries an image. No single one is best on every detector."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.adaptive.defence import Defence
from depthguard.adaptive.evasions import Evasions
from depthguard.adaptive.rules import Rule
from depthguard.attacks.problem import without
from depthguard.numerics.norms import INF, TINY, dual, size

_FLAT_ENOUGH = 0.1  # of an image, for a careful attempt to be worth making
_CANDIDATES = 5  # classes, after the likeliest wrong one, whose boundaries are looked at


@dataclass(frozen=True)
class Attempt:
    rule: Rule = "penalty"
    rival: int = 0  # aim at this one of `nearest_rivals`, from 1; 0 takes whichever class leads at each step
    # best: the best try so far. guide: the nearest image of the batch that has another label and no flag.
    start: Literal["clean", "best", "guide"] = "clean"
    # Leave flat areas, such as a digit's background, as they are: the faintest grain there is plain to see,
    # and no gradient leads back to none at all.
    careful: bool = False


# The attempts of a round run side by side, on the images that earlier rounds left.
Rounds = Sequence[Sequence[Attempt]]
_FIRST = (Attempt(), Attempt(careful=True), Attempt(start="guide", careful=True))
_OTHER_CLASSES = (Attempt(rival=1), Attempt(rival=2))

QUICK: Rounds = (_FIRST, (*_OTHER_CLASSES, Attempt(start="best")))
THOROUGH: Rounds = (
    _FIRST,
    (
        Attempt("selective"),
        Attempt("orthogonal"),
        *_OTHER_CLASSES,
        Attempt(rival=3),
        Attempt(start="best"),
        Attempt(start="guide"),
        Attempt(rival=1, careful=True),
        Attempt(start="best", careful=True),
    ),
)


class Start(NamedTuple):
    rows: Tensor  # the images that the attempt suits
    images: Tensor  # where each starts
    free: Tensor  # the pixels that may change


def start_of(
    attempt: Attempt, defence: Defence, x: Tensor, y: Tensor, found: Evasions, waiting: Tensor
) -> Start:
    """How the attempt begins on the rows ``waiting`` of ``x``."""
    rows = waiting
    if attempt.rival > defence.n_classes - 2:
        rows = rows[:0]
    if attempt.careful:
        flat_share = _flat(x[rows]).flatten(1).float().mean(1)
        rows = rows[flat_share >= _FLAT_ENOUGH]

    images = found.images[rows] if attempt.start == "best" else x[rows]
    if attempt.start == "guide" and len(rows):
        rows, images = _guides(defence, x, y, rows)

    frozen = _flat(x[rows]) & _flat(images) & (x[rows] == images) & attempt.careful
    return Start(rows, images, ~frozen)


def nearest_rivals(defence: Defence, x: Tensor, y: Tensor, norm: float) -> Tensor:
    """For each image, some wrong classes other than the likeliest, by the distance to their boundaries.

    An attack that follows the leading class often misses a nearer one, whose logit is lower but steeper.
    """
    logits, _ = defence.bare.look(x)
    candidates = without(logits, y).argsort(1, descending=True)[:, 1:-1][:, :_CANDIDATES]

    distances = []
    for rival in candidates.unbind(1):
        _, gradient = defence.margin_gradient(x, y, rival)
        gap = logits.gather(1, y[:, None]) - logits.gather(1, rival[:, None])
        distances.append(gap[:, 0] / size(gradient, dual(norm)).clamp_min(TINY))

    return candidates.gather(1, torch.stack(distances, 1).argsort(dim=1, stable=True))


def _guides(defence: Defence, x: Tensor, y: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Those of the rows that have a guide in the batch, and the nearest guide of each."""
    logits, excess = defence.look(x)
    usable = (logits.argmax(1) != y[rows, None]) & (excess < 0)

    distances = torch.cdist(x[rows].flatten(1), x.flatten(1)).masked_fill(~usable, INF)
    distance, nearest = distances.min(1)
    has_guide = distance < INF

    return rows[has_guide], x[nearest[has_guide]]


def _flat(x: Tensor) -> Tensor:
    """Where a pixel equals all its neighbours."""
    return F.max_pool2d(x, 3, 1, 1) == -F.max_pool2d(-x, 3, 1, 1)
