"""A guard's verdict as logits, shaped for attacks that know only how to fool a classifier.

Each function gives the values, whose argmax is exact, and a surrogate, whose gradient an attack follows.

The lead is asinh of the score's excess over its threshold, so it is on the scale of logits for every
detector, and never flat. A wrong label is always progress, though scores are high at the boundary.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from depthguard.attacks.problem import without

_SLOPE = 1.0  # logits for each spread of the clean scores, near the threshold
_HANDICAP = 4.0  # logits by which a right label is worse for the attacker than any flag


class Logits(NamedTuple):
    values: Tensor
    surrogate: Tensor


def with_rejected_class(logits: Tensor, excess: Tensor, flagged: Tensor) -> Logits:
    """The model's logits and one more, which leads them by the score's excess (Carlini and Wagner 2017)."""
    best = logits.amax(1)
    rejected = best + _lead(excess)

    values = torch.column_stack([logits, _on_side(rejected, best, above=flagged)])
    return Logits(values.detach(), torch.column_stack([logits, rejected]))


def with_rejection_as_right(logits: Tensor, excess: Tensor, flagged: Tensor, y: Tensor) -> Logits:
    """The model's logits, but ``y`` also wins on a flagged image. So an error is an evasion (Tramèr 2022).

    While the label is right, only its margin counts: the score would lead back to the clean image. Once it
    is wrong, the gradient is that of a smooth maximum of the margin and the excess.
    """
    rival = without(logits, y).amax(1)
    margin = logits.gather(1, y[:, None])[:, 0] - rival
    right = logits.argmax(1) == y
    lead = _lead(excess)

    # A score is high at the boundary. Without the handicap, crossing it would look like a step back.
    once_wrong = torch.maximum(margin, _HANDICAP * torch.tanh(lead / _HANDICAP))
    value = rival + torch.where(right, margin + _HANDICAP, once_wrong)
    value = _on_side(value, rival, above=right | flagged)

    surrogate = rival + torch.where(right, margin, torch.logaddexp(margin, lead))

    return Logits(_replaced(logits, y, value).detach(), _replaced(logits, y, surrogate))


def _lead(excess: Tensor) -> Tensor:
    """Logarithmic far from the threshold, so that a huge score neither drowns the logits nor goes flat."""
    return _SLOPE * excess.asinh()


def _on_side(value: Tensor, level: Tensor, *, above: Tensor) -> Tensor:
    """``value``, kept strictly above or under ``level``, so that neither rounding nor a tie decides."""
    value = value.detach()
    level = level.detach()

    just_above = level.nextafter(level.new_tensor(torch.inf))
    just_under = level.nextafter(level.new_tensor(-torch.inf))

    return torch.where(above, torch.maximum(value, just_above), torch.minimum(value, just_under))


def _replaced(logits: Tensor, y: Tensor, column: Tensor) -> Tensor:
    return logits.scatter(1, y[:, None], column[:, None])
