"""HAMPER (Picot et al. 2023), Algorithm 3: s(x) = Σ over layers j and classes c of α[j, c] × depth(zⱼ, c).

The weights α are a ridge regression of "is adversarial" on the depths. One draw of halfspaces serves
clean and attacked images alike: two draws would mark each row with its label.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from depthguard.data.imageset import ImageSet
from depthguard.detectors.base import Detector, FitContext, Scored
from depthguard.detectors.families import training_families
from depthguard.detectors.mix import training_attacks
from depthguard.errors import DepthguardError
from depthguard.models import layers as model_layers
from depthguard.models.classifier import Classifier
from depthguard.numerics.halfspaces import MAX_SUBSAMPLE, Halfspaces, Subsample
from depthguard.numerics.projections import Projection
from depthguard.numerics.regression import Linear, least_squares
from depthguard.progress import track
from depthguard.specs import Count, Names, NonNegative

_PAPER_HALFSPACES = 10_000
_MOST_CUTS = 1_000_000  # for each layer, by default; this lowers K beyond 100 classes
_MOST_PER_CLASS = 2_000


@dataclass
class LayerDepth:
    """Turns one layer's output into N × classes depths."""

    projection: Projection
    halfspaces: Halfspaces

    def __call__(self, output: Tensor) -> Tensor:
        return self.halfspaces.depth(self.projection(output))


@dataclass
class Hamper(Detector):
    layers: dict[str, LayerDepth]
    combination: Linear
    aware: bool
    families: list[str]  # of the training attacks; empty if they are not known

    uses_attacks = True

    @classmethod
    def fit(
        cls,
        context: FitContext,
        *,
        layers: Names | None = None,
        halfspaces: Count | None = None,
        subsample: Count = 32,
        reach: NonNegative = 0.5,
        directions: Literal["structured", "dense"] = "structured",
    ) -> Self:
        if subsample > MAX_SUBSAMPLE:
            raise DepthguardError(f"hamper: subsample={subsample} is too large; give {MAX_SUBSAMPLE} or less")

        rng = context.rng("halfspaces")
        projections = _draw_projections(context, layers, halfspaces, directions == "dense", rng)
        depths = fit_depths(context, projections, subsample, reach, rng)
        combination = _fit_weights(context, depths, training_attacks(context))

        aware = context.adversarial is not None
        return cls(depths, combination, aware, training_families(context))

    def score(self, classifier: Classifier, x: Tensor) -> Scored:
        logits, depths = all_depths(classifier, x, self.layers)
        return Scored(logits, self.combination(depths))

    def explain(self, classifier: Classifier, x: Tensor) -> Scored:
        logits, depths = all_depths(classifier, x, self.layers)

        terms = self.combination.terms(depths).view(len(x), len(self.layers), -1)
        signals = dict(zip(self.layers, terms.sum(2).T, strict=True))

        return Scored(logits, self.combination(depths), signals)

    def describe(self) -> dict[str, Any]:
        first = next(iter(self.layers.values()))
        weights = self.combination.weight.view(len(self.layers), -1).tolist()

        return {
            "training": "attack-aware" if self.aware else "blind to the attack",
            "halfspaces": first.projection.count,
            "layers": list(self.layers),
            "weights": dict(zip(self.layers, weights, strict=True)),  # for each layer, one for each class
        }

    def trained_families(self) -> frozenset[str]:
        return frozenset(self.families)


def default_halfspaces(n_classes: int) -> int:
    return min(_PAPER_HALFSPACES, _MOST_CUTS // n_classes)


def all_depths(classifier: Classifier, x: Tensor, layers: dict[str, LayerDepth]) -> tuple[Tensor, Tensor]:
    """The logits, and N × (layers × classes) depths."""
    logits, found = classifier.run(x, layers)
    return logits, torch.cat([found[name] for name in layers], 1)


def fit_depths(
    context: FitContext,
    projections: dict[str, Projection],
    subsample: int,
    reach: float,
    rng: torch.Generator,
) -> dict[str, LayerDepth]:
    """Algorithm 1 for each layer and class. Only the sub-samples are kept, so memory stays flat."""
    classifier = context.classifier
    n_classes = context.profile.n_classes
    by_class: dict[str, list[Halfspaces]] = {name: [] for name in projections}

    for label in track(range(n_classes), "Drawing halfspaces", n_classes):
        members = context.reference[context.reference.y == label][:_MOST_PER_CLASS]
        samples = {
            name: Subsample(len(members), projection.count, subsample, rng, classifier.device)
            for name, projection in projections.items()
        }

        for x in members.batches(classifier):
            _, projected = classifier.run(x, projections)
            for name, sample in samples.items():
                sample.add(projected[name])

        for name, sample in samples.items():
            by_class[name].append(Halfspaces.of(sample, reach))

    return {name: LayerDepth(projections[name], Halfspaces.join(by_class[name])) for name in projections}


def _draw_projections(
    context: FitContext, names: Sequence[str] | None, count: int | None, dense: bool, rng: torch.Generator
) -> dict[str, Projection]:
    """Random directions for the named layers, or else for the paper's choice."""
    known = context.profile.layers
    layers = model_layers.named(known, names) if names else model_layers.last_layers(known)
    count = count or default_halfspaces(context.profile.n_classes)
    device = context.classifier.device

    projections = {}
    for layer in layers:
        projections[layer.name] = Projection.draw(math.prod(layer.shape), count, rng, device, dense=dense)

    return projections


def _fit_weights(context: FitContext, layers: dict[str, LayerDepth], attacked: ImageSet) -> Linear:
    classifier = context.classifier
    clean = context.clean

    def depths_of(x: Tensor) -> Tensor:
        _, depths = all_depths(classifier, x, layers)
        return depths

    parts = [images.map(depths_of, classifier, "Measuring depths") for images in (clean, attacked)]
    features = torch.cat(parts)
    is_attack = torch.arange(len(features)) >= len(clean)
    sources = torch.cat([clean.ids, attacked.ids])

    return least_squares(features, is_attack, sources)
