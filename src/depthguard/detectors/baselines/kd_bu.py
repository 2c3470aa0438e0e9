"""Kernel density and Bayesian uncertainty (Feinman et al. 2017): a logistic regression on both."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from depthguard.detectors.base import FitContext
from depthguard.detectors.baselines.kd import KernelDensity
from depthguard.detectors.baselines.mc_dropout import McDropout, Passes, Rate
from depthguard.detectors.baselines.supervision import LabelledImages, Regressed
from depthguard.detectors.families import training_families
from depthguard.models.classifier import Classifier
from depthguard.specs import Names, Positive

_MOST_EXAMPLES = 500
_WIDENINGS = (1, 2, 4, 8, 16, 32)  # of the likeliest bandwidth


@dataclass
class KdBu(Regressed):
    density: KernelDensity
    dropout: McDropout

    @classmethod
    def fit(
        cls,
        context: FitContext,
        *,
        layer: str | None = None,
        bandwidth: Positive | None = None,
        passes: Passes = 50,
        layers: Names | None = None,
        rate: Rate | None = None,
    ) -> Self:
        density = KernelDensity.fit(context, layer=layer, bandwidth=bandwidth)
        dropout = McDropout.fit(context, passes=passes, layers=layers, rate=rate)
        bandwidths = [bandwidth] if bandwidth else widened(density)

        versions = partial(by_bandwidth, context.classifier, density, dropout, bandwidths)
        examples = LabelledImages.with_noise(context, _MOST_EXAMPLES)
        best, combination = examples.regress(versions, context)
        density.bandwidth = bandwidths[best]

        return cls(combination, training_families(context), density, dropout)

    @property
    def names(self) -> list[str]:
        return ["density", "uncertainty"]

    def features(self, classifier: Classifier, x: Tensor) -> tuple[Tensor, Tensor]:
        density = self.density.score(classifier, x)
        uncertainty = self.dropout.uncertainty(classifier, x)

        return density.logits, torch.stack([density.score, uncertainty], 1)

    def describe(self) -> dict[str, Any]:
        return self.density.describe() | self.dropout.describe() | super().describe()


def widened(density: KernelDensity) -> list[float]:
    """The bandwidths that a fit chooses among."""
    return [density.bandwidth * factor for factor in _WIDENINGS]


def by_bandwidth(
    classifier: Classifier, density: KernelDensity, dropout: McDropout, bandwidths: list[float], x: Tensor
) -> Tensor:
    """N × bandwidths × 2 features."""
    _, densities = density.scores_by_bandwidth(classifier, x, bandwidths)
    uncertainty = dropout.uncertainty(classifier, x)

    return torch.stack([densities, uncertainty[:, None].expand_as(densities)], 2)
