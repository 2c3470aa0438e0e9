"""Counter-attack signals: how near the boundary is, and whether the image's grain points away from it.

Margin over gradient norm is AttackDist's distance after one step. A perturbation is built from gradients, so
it also lines up with the gradient at the attacked image, which natural grain has no reason to do.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.attacks.problem import margin
from depthguard.detectors.base import FitContext
from depthguard.detectors.fusion.groups.base import Observation, SignalGroup
from depthguard.detectors.fusion.patches import FLOOR
from depthguard.detectors.fusion.setup import Setup
from depthguard.errors import DepthguardError
from depthguard.models.classifier import Classifier
from depthguard.models.gradients import input_gradient
from depthguard.numerics.norms import TINY, direction, per_row, size

_BANDS = 8
_COARSEST = 4  # pixels on the shorter side, at the last scale
_STEP = 0.5 / 255  # the root mean square of a step back, and of the offsets that measure curvature


@dataclass
class Counter(SignalGroup):
    steps: int  # of the counter-attack, beyond its first gradient
    scales: int  # octaves at which the image is set against the gradient

    name = "counter"
    needs_gradient = True

    @classmethod
    def obstacle(cls, context: FitContext) -> str | None:
        sample = context.clean[:8]
        device = context.classifier.device

        try:
            gradient = margin_gradient(context.classifier, sample.load(device), sample.y.to(device))
        except DepthguardError:
            return "the model gives no gradients"

        return None if gradient.any() else "the model's gradients are zero"

    @classmethod
    def fit(cls, setup: Setup) -> Self:
        side = min(setup.context.clean.shape[1:])

        return cls(setup.steps, max(math.floor(math.log2(side / _COARSEST)), 0))

    def __call__(self, seen: Observation) -> list[Tensor]:
        assert seen.gradient is not None
        steepness = _norm(seen.gradient)
        unit = seen.gradient / per_row(steepness, seen.gradient)

        return [
            steepness.log(),
            (seen.margin + 0.02).log() - steepness.log(),
            (size(unit, 1) + 1).log(),
            *_fine_alignment(seen, unit),
            *_margins_after_steps(seen, seen.gradient, self.steps),
            *_alignment_by_scale(seen.x, unit, self.scales),
        ]


def margin_gradient(classifier: Classifier, x: Tensor, label: Tensor) -> Tensor:
    leaf = x.detach().requires_grad_()

    return input_gradient(margin(classifier(leaf), label), leaf)


def curvature_along(classifier: Classifier, x: Tensor, label: Tensor, vector: Tensor) -> Tensor:
    """The margin's Hessian times ``vector``, by a central difference wide enough to span many ReLU kinks.

    Autograd gives zero for a piecewise-linear model, which would hide these signals from an adaptive attack.
    """
    offset = _step_length(x) * direction(vector, 2)
    change = margin_gradient(classifier, x + offset, label) - margin_gradient(classifier, x - offset, label)

    return change * per_row(size(vector, 2), x) / (2 * _step_length(x))


def _fine_alignment(seen: Observation, unit: Tensor) -> list[Tensor]:
    """The correlation of the image and the gradient, in each band of patch components."""
    along = seen.basis.analyse(unit)
    energy = seen.coefficients.square() + FLOOR

    # Flat places show a perturbation best, so each place counts in inverse proportion to its own grain.
    grain = (energy / (seen.basis.variances[:, None, None] + FLOOR)).mean(1, keepdim=True)
    weight = (grain + 0.02).reciprocal()

    shared = (seen.coefficients * along * weight).mean((2, 3))
    of_image = (energy * weight).mean((2, 3))
    of_gradient = (along.square() * weight).mean((2, 3))
    alignment = shared / (of_image * of_gradient + 1e-20).sqrt()

    return [band.mean(1) for band in alignment.tensor_split(_BANDS, 1)]


def _alignment_by_scale(x: Tensor, unit: Tensor, scales: int) -> list[Tensor]:
    """For each octave, in grey and in colour: their correlation, and the gradient's share of that octave."""
    channels = x.shape[1]
    both = torch.cat([x, unit], 1).contiguous()

    signals = []
    for _ in range(scales):
        coarser = F.avg_pool2d(both, 2)
        detail = both - F.interpolate(coarser, both.shape[2:], mode="bilinear")
        detail = detail.unflatten(1, (2, channels))
        both = coarser

        grey = detail.mean(2, keepdim=True)
        for part in [grey, detail - grey] if channels > 1 else [grey]:
            image, gradient = part.unbind(1)
            share = _norm(gradient)
            signals.append((image * gradient).sum((1, 2, 3)) / (_norm(image) * share + 1e-6))
            signals.append(share.log())

    return signals


def _margins_after_steps(seen: Observation, gradient: Tensor, steps: int) -> list[Tensor]:
    """The margin after each step down its gradient. The steps are constants to the surrogate."""
    offset = torch.zeros_like(seen.x)

    margins = []
    for step in range(steps):
        if step:
            gradient = margin_gradient(seen.classifier, (seen.x + offset).clamp(0, 1), seen.label)
        offset = offset - _step_length(seen.x) * direction(gradient.detach(), 2)
        margins.append(margin(seen.classifier((seen.x + offset).clamp(0, 1)), seen.label))

    return margins


def _norm(images: Tensor) -> Tensor:
    return (images.square().sum((1, 2, 3)) + TINY).sqrt()


def _step_length(x: Tensor) -> float:
    return _STEP * math.sqrt(x[0].numel())
