"""Mahalanobis distance to the nearest class (Lee et al. 2018), on the channel means of several layers.

For each layer the image first takes one sign-gradient step towards that class. A logistic regression
combines the layers. Unsupervised, as in AttackDist, the score is the sum of the distances.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from depthguard.detectors.base import FitContext
from depthguard.detectors.baselines.activations import (
    MOST_REFERENCE,
    Pooling,
    collect,
    last_hidden,
    poolings,
    stem_and_stages,
)
from depthguard.detectors.baselines.supervision import LabelledImages, Regressed
from depthguard.detectors.baselines.tied_gaussians import TiedGaussians
from depthguard.detectors.families import training_families
from depthguard.errors import warn
from depthguard.models.classifier import Classifier
from depthguard.models.gradients import input_gradient
from depthguard.numerics.regression import Linear
from depthguard.specs import Names, Share

_MOST_EXAMPLES = 500
_STEPS = (0.0, 0.0005, 0.001, 0.002, 0.005, 0.01)


@dataclass
class LayerDistance:
    pooling: Pooling
    gaussians: TiedGaussians

    def __call__(self, output: Tensor) -> Tensor:
        return self.gaussians(self.pooling(output))


@dataclass
class Mahalanobis(Regressed):
    layers: dict[str, LayerDistance]
    step: float

    @classmethod
    def fit(
        cls,
        context: FitContext,
        *,
        layers: Names | None = None,
        step: Share | None = None,
        supervised: bool = True,
    ) -> Self:
        classifier = context.classifier
        taps = poolings(context.profile.layers, layers, stem_and_stages if supervised else last_hidden)
        chosen = _fit_layers(context, taps)

        if not supervised:
            if context.adversarial is not None:
                warn("mahalanobis:supervised=false learns from clean images only: the attacks are not used")

            ones = torch.ones(len(chosen), device=classifier.device)
            plain_sum = Linear(weight=ones, centre=torch.zeros_like(ones), bias=0.0)
            return cls(plain_sum, families=[], layers=chosen, step=step or 0.0)

        steps = _STEPS if step is None else (step,)

        def versions(x: Tensor) -> Tensor:
            _, distances = _distances(classifier, x, chosen, steps)
            return distances

        examples = LabelledImages.with_noise(context, _MOST_EXAMPLES)
        best, combination = examples.regress(versions, context)

        return cls(combination, training_families(context), chosen, steps[best])

    @property
    def names(self) -> list[str]:
        return list(self.layers)

    def features(self, classifier: Classifier, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, distances = _distances(classifier, x, self.layers, [self.step])
        return logits, distances[:, 0]

    def describe(self) -> dict[str, Any]:
        return {"input step": self.step} | super().describe()

    def trained_edits(self) -> frozenset[str]:
        # With supervised=false, the combination is a plain sum that learnt from nothing.
        is_plain_sum = bool((self.combination.weight == 1).all())
        return frozenset() if is_plain_sum else super().trained_edits()


def _fit_layers(context: FitContext, taps: dict[str, Pooling]) -> dict[str, LayerDistance]:
    reference = context.reference[:MOST_REFERENCE]
    _, points = collect(reference, context.classifier, taps, "Reading the reference")
    _, held_out = collect(context.clean[:_MOST_EXAMPLES], context.classifier, taps, "Choosing ridges")

    layers = {}
    for name, pooling in taps.items():
        gaussians = TiedGaussians.fit(points[name], reference.y, held_out[name])
        layers[name] = LayerDistance(pooling, gaussians)

    return layers


def _distances(
    classifier: Classifier, x: Tensor, layers: dict[str, LayerDistance], steps: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """The logits, and N × steps × layers distances. To a gradient, each step is a constant."""
    logits, unmoved = classifier.run(x, layers)
    signs = _gradient_signs(classifier, x, layers) if any(steps) else {}

    def after(step: float, name: str) -> Tensor:
        if not step:
            return unmoved[name]

        _, moved = classifier.run(x - step * signs[name], {name: layers[name]})
        return moved[name]

    by_step = []
    for step in steps:
        by_layer = [after(step, name) for name in layers]
        by_step.append(torch.stack(by_layer, 1))

    return logits, torch.stack(by_step, 1)


def _gradient_signs(classifier: Classifier, x: Tensor, layers: dict[str, LayerDistance]) -> dict[str, Tensor]:
    """For each layer, the step in pixels that raises its distance most."""
    leaf = x.detach().requires_grad_()
    _, found = classifier.run(leaf, layers)

    return {name: input_gradient(distance, leaf, keep=True).sign() for name, distance in found.items()}
