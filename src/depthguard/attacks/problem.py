"""What every attack is given, and the objectives that they share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor

from depthguard.models.classifier import Classifier
from depthguard.models.gradients import input_gradient
from depthguard.numerics.noise import Noise
from depthguard.numerics.norms import to_8_bit
from depthguard.specs import POSITIVE

# A radius in pixel units of [0, 1]. A search for the smallest one passes a value for each row.
Budget = Annotated[float | Tensor, POSITIVE]

# An attack must pass the boundary by this many logits, so that float rounding cannot undo it.
CLEARANCE = 1e-4


@dataclass(frozen=True)
class Problem:
    """What an attack is given: make ``model`` give each row of ``x`` a label other than ``y``.

    depthguard builds it. An attack that is added with `register_attack` reads it, and must not change its
    tensors. ``problem[rows]`` is the same problem for some of the images.

    Attributes:
        model: Maps N×C×H×W images in [0, 1] to logits, with a gradient if the images require one.
        x: The clean images, which the model has right: float N×C×H×W in [0, 1], on the model's device.
        y: Their labels.
        noise: Random numbers that depend only on the seed and the image. ``noise.uniform(shape, *tag)``,
            ``noise.normal(shape, *tag)`` and ``noise.integers(high, shape, *tag)`` give N×``shape`` of them,
            and the same ones for the same tag.
        discrete: Whether the result will be rounded to 8 bits.
        target: The class that each row must get, or None if any wrong one will do.
        confidence: The margin, in logits, by which the wrong class must win.

    Example:
        >>> def one_step(problem: dg.Problem, *, norm: float = math.inf, eps: float | None = None):
        ...     gradient, _ = problem.ascent(problem.x)
        ...     return problem.x + eps * gradient.sign()
    """

    model: Callable[[Tensor], Tensor]
    x: Tensor
    y: Tensor
    noise: Noise
    discrete: bool
    target: Tensor | None = None
    confidence: float = 0.0

    def __getitem__(self, rows: Tensor | slice) -> "Problem":
        target = None if self.target is None else self.target[rows]
        return replace(self, x=self.x[rows], y=self.y[rows], noise=self.noise[rows], target=target)

    @property
    def batch_size(self) -> int:
        """How many images the model should be shown at once."""
        if isinstance(self.model, Classifier):
            return self.model.profile(self.x.shape[1:]).batch_size
        return len(self.x)

    def shortfall(self, logits: Tensor) -> Tensor:
        """How far each row of ``logits`` is from the goal; negative once it is met.

        Example:
            >>> loss = problem.shortfall(problem.model(candidate))
        """
        if self.target is None:
            return margin(logits, self.y) + self.confidence
        return -margin(logits, self.target) + self.confidence

    def fools(self, candidate: Tensor) -> Tensor:
        """Which of the ``candidate`` images, one for each row, meet the goal.

        Example:
            >>> remaining = problem[~problem.fools(candidate)]
        """
        return self.shortfall(self.model(candidate)) < -CLEARANCE

    def ascent(self, candidate: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of the untargeted loss at the ``candidate`` images, and which already fool the model.

        Example:
            >>> gradient, fooled = problem.ascent(problem.x)
        """
        candidate = candidate.detach().requires_grad_()
        logits = self.model(candidate)

        gradient = input_gradient(log_odds_against(logits, self.y), candidate)
        fooled = margin(logits.detach(), self.y) < -CLEARANCE
        return gradient, fooled

    def as_saved(self, candidate: Tensor) -> Tensor:
        """``candidate`` within [0, 1], and in 8 bits if the problem is discrete. Gradients pass through.

        Example:
            >>> fooled = problem.fools(problem.as_saved(problem.x + delta))
        """
        images = candidate.detach()
        saved = to_8_bit(images) if self.discrete else images.clamp(0, 1)
        return saved + (candidate - images) if candidate.requires_grad else saved


def margin(logits: Tensor, y: Tensor) -> Tensor:
    """The logit of class ``y``, less that of the best other class."""
    return logits.gather(1, y[:, None])[:, 0] - without(logits, y).amax(1)


def log_odds_against(logits: Tensor, y: Tensor) -> Tensor:
    """log((1 − p) / p). Its gradient points where cross-entropy's does, but never underflows to zero."""
    return without(logits, y).logsumexp(1) - logits.gather(1, y[:, None])[:, 0]


def without(logits: Tensor, y: Tensor) -> Tensor:
    """The logits, with that of class ``y`` at −∞."""
    return logits.scatter(1, y[:, None], -torch.inf)
