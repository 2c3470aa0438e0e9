"""Local intrinsic dimensionality (Ma et al. 2018): a logistic regression on −k / Σ log(rᵢ / rₖ) by layer.

The rᵢ are the distances to the nearest of a fixed bank of reference images. The authors use the batch
instead, which holds each query's clean twin.

Their k = 20 of 100 images makes the score depend on which 100 are drawn. The default keeps that share, a
fifth, of a much larger bank, whose images are pooled further so that it takes little more room.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Self

import torch
from torch import Tensor

from depthguard.detectors.base import FitContext
from depthguard.detectors.baselines.activations import Pooling, blocks_and_logits, collect, poolings
from depthguard.detectors.baselines.supervision import LabelledImages, Regressed
from depthguard.detectors.families import training_families
from depthguard.errors import DepthguardError
from depthguard.models.classifier import Classifier
from depthguard.numerics.neighbours import Bank, intrinsic_dimensionality
from depthguard.specs import Count, Names, Reader

Several = Annotated[int, Reader("a whole number from 2 up", int, lambda value: value >= 2)]

_MOST_EXAMPLES = 2_000
_NEIGHBOURS_SHARE = 0.2
_FEWEST_NEIGHBOURS = 20


@dataclass
class LayerDimension:
    pooling: Pooling
    bank: Bank
    k: int

    def __call__(self, output: Tensor) -> Tensor:
        squared = self.bank.squared_distances(self.pooling(output))
        return intrinsic_dimensionality(squared, self.k)


@dataclass
class Lid(Regressed):
    layers: dict[str, LayerDimension]

    @classmethod
    def fit(
        cls,
        context: FitContext,
        *,
        layers: Names | None = None,
        k: Several | None = None,
        bank: Several = 2000,
        values: Count = 1024,
    ) -> Self:
        if k is not None and k > bank:
            raise DepthguardError(f"lid: k={k} neighbours cannot come from bank={bank} images: lower k")

        images = context.reference[:bank]
        if k is None:
            k = max(round(_NEIGHBOURS_SHARE * len(images)), _FEWEST_NEIGHBOURS)
        k = min(k, len(images))

        taps = poolings(context.profile.layers, layers, blocks_and_logits, values)
        _, points = collect(images, context.classifier, taps, "Reading the reference")
        chosen = {name: LayerDimension(pooling, Bank.of(points[name]), k) for name, pooling in taps.items()}

        def only_version(x: Tensor) -> Tensor:
            _, dimensions = _dimensions(context.classifier, x, chosen)
            return dimensions[:, None]

        examples = LabelledImages.with_noise(context, _MOST_EXAMPLES)
        _, combination = examples.regress(only_version, context)

        return cls(combination, training_families(context), chosen)

    @property
    def names(self) -> list[str]:
        return list(self.layers)

    def features(self, classifier: Classifier, x: Tensor) -> tuple[Tensor, Tensor]:
        return _dimensions(classifier, x, self.layers)

    def describe(self) -> dict[str, Any]:
        first = next(iter(self.layers.values()))
        return {"neighbours": first.k, "reference images": len(first.bank.points)} | super().describe()


def _dimensions(
    classifier: Classifier, x: Tensor, layers: dict[str, LayerDimension]
) -> tuple[Tensor, Tensor]:
    """The logits, and N × layers dimensionalities."""
    logits, found = classifier.run(x, layers)
    return logits, torch.stack([found[name] for name in layers], 1)
