"""What the supervised baselines share: their examples, and a logistic regression over their features."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from depthguard.data.imageset import ImageSet
from depthguard.detectors.base import Detector, FitContext, Scored
from depthguard.detectors.baselines.separators import logistic
from depthguard.detectors.mix import training_attacks
from depthguard.models.classifier import Classifier
from depthguard.numerics.noise import Noise
from depthguard.numerics.norms import per_row, to_8_bit
from depthguard.numerics.regression import Linear

_USUAL_NOISE = 4 / 255  # for attacks whose clean images are not at hand
_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class LabelledImages:
    """What a baseline learns to tell apart."""

    negatives: Sequence[ImageSet]
    attacked: ImageSet

    @classmethod
    def with_noise(cls, context: FitContext, most: int) -> "LabelledImages":
        """Up to ``most`` each of clean, noisy and attacked images."""
        clean = context.clean[:most]
        attacked = sample(context, training_attacks(context), most)

        return cls([clean, noisy(context, clean, attacked)], attacked)

    def rows(
        self, function: Callable[[Tensor], Tensor], context: FitContext
    ) -> tuple[Tensor, Tensor, Tensor]:
        """``function`` of each image, whether the image is an attack, and its source."""
        parts = [*self.negatives, self.attacked]
        rows = torch.cat([part.map(function, context.classifier, "Measuring features") for part in parts])
        is_attack = torch.arange(len(rows)) >= len(rows) - len(self.attacked)
        sources = torch.cat([part.ids for part in parts])

        return rows, is_attack, sources

    def regress(self, versions: Callable[[Tensor], Tensor], context: FitContext) -> tuple[int, Linear]:
        """The best of N × versions × features, and the regression on it."""
        rows, is_attack, sources = self.rows(versions, context)
        return logistic(rows.unbind(1), is_attack, sources)


def sample(context: FitContext, attacked: ImageSet, most: int) -> ImageSet:
    """A random part, since attacks arrive one kind after another."""
    chosen = torch.randperm(len(attacked), generator=context.rng("attacks"))[:most]
    return attacked[chosen.sort().values]


def noisy(context: FitContext, clean: ImageSet, attacked: ImageSet) -> ImageSet:
    """``clean`` with Gaussian noise as large, in L2, as the attacks' perturbations, which take turns."""
    deviations = _perturbation_sizes(context, attacked)

    def read(rows: Tensor) -> Tensor:
        x = clean[rows].load(context.classifier.device)
        deviation = per_row(deviations[rows % len(deviations)], x)
        noise = Noise.of(x, context.key).normal(clean.shape, "negatives")

        return to_8_bit(x + deviation * noise)

    return ImageSet(read, torch.arange(len(clean)), clean.shape, clean.labels, clean.sources)


def _perturbation_sizes(context: FitContext, attacked: ImageSet) -> Tensor:
    """The root mean square change of each attack whose clean image is at hand."""
    known = ImageSet.join([context.clean, context.reference]) if len(context.reference) else context.clean
    row_of_source = {source: row for row, source in enumerate(known.ids.tolist())}
    origins = torch.tensor([row_of_source.get(source, -1) for source in attacked.ids.tolist()])

    has_origin = origins >= 0
    if not has_origin.any():
        return torch.tensor([_USUAL_NOISE])

    attacks = attacked[has_origin].chunks(_ROWS_AT_ONCE)
    originals = known[origins[has_origin]].chunks(_ROWS_AT_ONCE)

    sizes = []
    for after, before in zip(attacks, originals, strict=True):
        change = after.load() - before.load()
        sizes.append(change.square().mean((1, 2, 3)).sqrt())

    return torch.cat(sizes)


@dataclass
class Regressed(Detector):
    """A detector whose score is linear in a few named features."""

    combination: Linear
    families: list[str]  # of the training attacks; empty if they are not known

    uses_attacks = True

    @property
    @abstractmethod
    def names(self) -> Sequence[str]: ...

    @abstractmethod
    def features(self, classifier: Classifier, x: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and N × names features."""

    def score(self, classifier: Classifier, x: Tensor) -> Scored:
        logits, features = self.features(classifier, x)
        return Scored(logits, self.combination(features))

    def explain(self, classifier: Classifier, x: Tensor) -> Scored:
        logits, features = self.features(classifier, x)
        signals = dict(zip(self.names, self.combination.terms(features).T, strict=True))

        return Scored(logits, self.combination(features), signals)

    def describe(self) -> dict[str, Any]:
        return {"coefficients": dict(zip(self.names, self.combination.weight.tolist(), strict=True))}

    def trained_families(self) -> frozenset[str]:
        return frozenset(self.families)

    def trained_edits(self) -> frozenset[str]:
        return frozenset({"noise"})
