"""What every attack is given, and the objectives that they share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor

from depthguard.models.classifier import Classifier, input_gradient
from depthguard.numerics.noise import Noise
from depthguard.specs import POSITIVE

# A radius in pixel units of [0, 1]. A search for the smallest one passes a value for each row.
Budget = Annotated[float | Tensor, POSITIVE]

# An attack must pass the boundary by this many logits, so that float rounding cannot undo it.
CLEARANCE = 1e-4


@dataclass(frozen=True)
class Problem:
    """Make ``model`` give each row of ``x`` a label other than ``y``."""

    model: Callable[[Tensor], Tensor]
    x: Tensor
    y: Tensor
    noise: Noise
    discrete: bool  # whether the result will be rounded to 8 bits
    target: Tensor | None = None  # the class that each row must get, if not just any other
    confidence: float = 0.0  # the lead, in logits, that the wrong class must have

    def __getitem__(self, rows: Tensor | slice) -> "Problem":
        target = None if self.target is None else self.target[rows]
        return replace(self, x=self.x[rows], y=self.y[rows], noise=self.noise[rows], target=target)

    @property
    def batch_size(self) -> int:
        """How many images the model should be shown at once."""
        known = isinstance(self.model, Classifier) and self.model.profile(self.x.shape[1:])
        return known.batch_size if known else len(self.x)

    def shortfall(self, logits: Tensor) -> Tensor:
        """How far the logits are from the goal; negative once it is met."""
        lead = margin(logits, self.y) if self.target is None else -margin(logits, self.target)
        return lead + self.confidence

    def fools(self, candidate: Tensor) -> Tensor:
        return self.shortfall(self.model(candidate)) < -CLEARANCE

    def ascent(self, candidate: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of the loss at ``candidate``, and which rows already fool the model."""
        candidate = candidate.detach().requires_grad_()
        logits = self.model(candidate)
        gradient = input_gradient(log_odds_against(logits, self.y), candidate)
        return gradient, margin(logits.detach(), self.y) < -CLEARANCE


def margin(logits: Tensor, y: Tensor) -> Tensor:
    """The lead of class ``y`` over the best other class."""
    return logits.gather(1, y[:, None])[:, 0] - without(logits, y).amax(1)


def log_odds_against(logits: Tensor, y: Tensor) -> Tensor:
    """log((1 − p) / p). Its gradient points where cross-entropy's does, but never underflows to zero."""
    return without(logits, y).logsumexp(1) - logits.gather(1, y[:, None])[:, 0]


def without(logits: Tensor, y: Tensor) -> Tensor:
    return logits.scatter(1, y[:, None], -torch.inf)
