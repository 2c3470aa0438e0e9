"""Joint statistical testing across layers (Raghuram et al. 2021), from clean images only.

Each layer counts the classes among an image's k cosine neighbours. The score is the log p-value of those
counts given the likeliest other true class, less their log p-value given the predicted class.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.attacks.problem import without
from depthguard.detectors.base import Detector, FitContext, Scored
from depthguard.detectors.baselines.activations import (
    MOST_REFERENCE,
    Pooling,
    blocks_and_logits,
    collect,
    poolings,
)
from depthguard.detectors.baselines.joint_tests import JointTests
from depthguard.errors import DepthguardError
from depthguard.models.classifier import Classifier
from depthguard.specs import Count, Names

_MOST_VALUES = 1_024  # for each layer, before the principal components
_MOST_FOR_AXES = 2_000
_MOST_CLEAN = 3_000
_MOST_FOR_WIDTH = 500
_ROWS_AT_ONCE = 1_024
_DIMENSIONS = (16, 32, 64)
_TEMPERATURE = 0.05  # of the surrogate's cosine similarities


@dataclass
class Embedding:
    """A layer's output as a unit vector of principal components."""

    pooling: Pooling
    centre: Tensor
    axes: Tensor

    @classmethod
    def fit(cls, pooling: Pooling, points: Tensor, dimensions: int) -> "Embedding":
        centre = points.mean(0)
        centred = points - centre

        scatter = (centred.T @ centred).cpu().double()
        axes = torch.linalg.eigh(scatter).eigenvectors.flip(1)

        return cls(pooling, centre, axes[:, :dimensions].contiguous().to(points))

    def __call__(self, output: Tensor) -> Tensor:
        return F.normalize((self.pooling(output) - self.centre) @ self.axes)


@dataclass
class Neighbourhoods:
    banks: dict[str, Tensor]  # for each layer, the embedded reference images
    labels: Tensor
    n_classes: int
    k: int

    def counts(self, found: dict[str, Tensor], *, own: bool = False) -> Tensor:
        """N × layers × classes. With ``own``, the rows are the bank's, and none is its own neighbour."""
        layers = []
        for name, points in found.items():
            labels = self._nearest_labels(points, self.banks[name], own)
            counts = labels.new_zeros(len(points), self.n_classes, dtype=torch.int16)
            counts.scatter_add_(1, labels, torch.ones_like(labels, dtype=torch.int16))
            layers.append(counts)

        return torch.stack(layers, 1)

    def soft_log_shares(self, found: dict[str, Tensor]) -> Tensor:
        """N × layers × classes: a smooth surrogate for log(counts / k)."""
        layers = []
        for name, points in found.items():
            weights = (points @ self.banks[name].T / _TEMPERATURE).softmax(1)
            shares = points.new_zeros(len(points), self.n_classes).index_add(1, self.labels, weights)
            layers.append(shares)

        return (torch.stack(layers, 1) + 1e-20).log()

    def _nearest_labels(self, points: Tensor, bank: Tensor, own: bool) -> Tensor:
        """N × k."""
        labels = []
        for start in range(0, len(points), _ROWS_AT_ONCE):
            similarities = points[start : start + _ROWS_AT_ONCE].detach() @ bank.T
            if own:
                similarities.diagonal(start).fill_(-torch.inf)

            nearest = similarities.topk(self.k, sorted=False).indices
            labels.append(self.labels[nearest])

        return torch.cat(labels)


@dataclass
class Jtla(Detector):
    layers: dict[str, Embedding]
    neighbourhoods: Neighbourhoods
    given_predicted: JointTests
    given_true: JointTests

    @classmethod
    def fit(
        cls,
        context: FitContext,
        *,
        layers: Names | None = None,
        k: Count | None = None,
        dimensions: Count | None = None,
    ) -> Self:
        classifier = context.classifier
        reference = context.reference[:MOST_REFERENCE]
        clean = context.clean[:_MOST_CLEAN]

        k = k or math.ceil(len(reference) ** 0.4)
        if k >= len(reference):
            raise DepthguardError(
                f"jtla: k={k} needs more than the {len(reference)} reference images: give more, or lower k"
            )

        taps = poolings(context.profile.layers, layers, blocks_and_logits, _MOST_VALUES)
        _, pooled = collect(reference[:_MOST_FOR_AXES], classifier, taps, "Finding principal components")
        widest = dimensions or _DIMENSIONS[-1]
        embeddings = {name: Embedding.fit(pooling, pooled[name], widest) for name, pooling in taps.items()}

        reference_predicted, banks = collect(reference, classifier, embeddings, "Reading the reference")
        clean_predicted, found = collect(clean, classifier, embeddings, "Reading the fitting images")
        reference_labels = reference.y.to(classifier.device)
        clean_labels = clean.y.to(classifier.device)

        for name, embedding in embeddings.items():
            width = dimensions or _best_width(banks[name], reference_labels, found[name], clean_labels, k)
            embedding.axes = embedding.axes[:, :width].contiguous()
            banks[name] = F.normalize(banks[name][:, :width])
            found[name] = F.normalize(found[name][:, :width])

        neighbourhoods = Neighbourhoods(banks, reference_labels, context.profile.n_classes, k)
        counts = torch.cat([neighbourhoods.counts(found), neighbourhoods.counts(banks, own=True)])
        given_predicted = JointTests.fit(counts, torch.cat([clean_predicted, reference_predicted]))
        given_true = JointTests.fit(counts, torch.cat([clean_labels, reference_labels]))

        return cls(embeddings, neighbourhoods, given_predicted, given_true)

    def score(self, classifier: Classifier, x: Tensor) -> Scored:
        logits, found = classifier.run(x, self.layers)
        found = {name: found[name] for name in self.layers}  # in the order of the fit
        label = logits.argmax(1)

        counts = self.neighbourhoods.counts(found).float()
        for_rival, rival = without(self.given_true(counts), label).max(1)
        for_label = self.given_predicted(counts).gather(1, label[:, None])[:, 0]
        score = for_rival - for_label

        if x.requires_grad:
            surrogate = self._surrogate(found, label, rival)
            score = score + (surrogate - surrogate.detach())

        return Scored(logits, score)

    def describe(self) -> dict[str, Any]:
        return {
            "neighbours": self.neighbourhoods.k,
            "reference images": len(self.neighbourhoods.labels),
            "dimensions": {name: embedding.axes.shape[1] for name, embedding in self.layers.items()},
        }

    def _surrogate(self, found: dict[str, Tensor], label: Tensor, rival: Tensor) -> Tensor:
        """Rises as the neighbours move from the predicted class's usual mixture to the rival's.

        Counts and p-values themselves are flat almost everywhere.
        """
        rival_shares = self.given_true.log_shares[:, rival].exp()
        usual_shares = self.given_predicted.log_shares[:, label].exp()
        change = (rival_shares - usual_shares).transpose(0, 1)

        return (change * self.neighbourhoods.soft_log_shares(found)).sum((1, 2))


def _best_width(bank: Tensor, bank_labels: Tensor, held_out: Tensor, held_out_labels: Tensor, k: int) -> int:
    """The number of components that gives held-out images the most neighbours of their own class."""
    held_out = held_out[:_MOST_FOR_WIDTH]
    held_out_labels = held_out_labels[:_MOST_FOR_WIDTH]

    def agreement(width: int) -> int:
        similarities = held_out[:, :width] @ F.normalize(bank[:, :width]).T
        neighbour_labels = bank_labels[similarities.topk(k).indices]
        return int((neighbour_labels == held_out_labels[:, None]).sum())

    return max(_DIMENSIONS, key=agreement)
