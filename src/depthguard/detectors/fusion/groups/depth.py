"""Depth signals: how central an image is in its predicted class, at each block of the model.

A block's output is summed up by its channel means and deviations, and whitened within classes. Both
halfspace-mass depth and Mahalanobis distance give the predicted class's value and its lead over the next.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.attacks.problem import margin
from depthguard.detectors.base import FitContext
from depthguard.detectors.fusion.groups.base import Observation, SignalGroup
from depthguard.detectors.fusion.setup import Setup
from depthguard.models.layers import Tap, blocks, channels_first
from depthguard.numerics.halfspaces import Halfspaces, Subsample
from depthguard.numerics.neighbours import squared_distances
from depthguard.numerics.projections import Projection

FEWEST_PER_CLASS = 8
BLOCKS = 4
STAGE = "Describing the classes"
_MOST_DIMENSIONS = 128
MOST_IMAGES = 20_000
_HALFSPACES = 256
_SUBSAMPLE = 32
_REACH = 0.5
_RIDGE = 0.01


@dataclass
class BlockDepth:
    centre: Tensor
    whitening: Tensor
    means: Tensor  # of each class, whitened
    projection: Projection
    halfspaces: Halfspaces

    @classmethod
    def fit(cls, points: Tensor, labels: Tensor, n_classes: int, rng: torch.Generator) -> "BlockDepth":
        centre = points.mean(0)
        reduction = _reduction(points, rng)
        z = (points - centre) @ reduction

        members = [labels == label for label in range(n_classes)]
        means = torch.stack([z[rows].sum(0) / rows.sum().clamp_min(1) for rows in members])
        residuals = (z - means[labels]).cpu().double()
        variances, axes = torch.linalg.eigh(residuals.T @ residuals / len(z))
        whitening = (axes / (variances.clamp_min(0) + _RIDGE).sqrt()).to(z)

        projection = Projection.draw(len(whitening), _HALFSPACES, rng, points.device)
        projected = projection(z @ whitening)

        classes = []
        for rows in members:
            sample = Subsample(int(rows.sum()), _HALFSPACES, _SUBSAMPLE, rng, points.device)
            if rows.any():
                sample.add(projected[rows])
            classes.append(Halfspaces.of(sample, _REACH))

        return cls(centre, reduction @ whitening, means @ whitening, projection, Halfspaces.join(classes))

    def __call__(self, summary: Tensor, label: Tensor) -> list[Tensor]:
        z = (summary - self.centre) @ self.whitening
        nearness = -(squared_distances(z, self.means).clamp_min(0) + 1).log()
        depth = self.halfspaces.depth(self.projection(z))

        signals = []
        for by_class in (nearness, depth):
            signals.append(by_class.gather(1, label[:, None])[:, 0])
            signals.append(margin(by_class, label))

        return signals


@dataclass
class Depth(SignalGroup):
    blocks: dict[str, BlockDepth]

    name = "depth"

    @classmethod
    def obstacle(cls, context: FitContext) -> str | None:
        if not context.profile.layers:
            return "the model's layers cannot be read"

        if len(context.reference):
            counts = context.reference.y.bincount(minlength=context.profile.n_classes)
            if counts.float().quantile(0.75) >= FEWEST_PER_CLASS:
                return None

        return f"it needs about {FEWEST_PER_CLASS} reference images for each class"

    @classmethod
    def fit(cls, setup: Setup) -> Self:
        context = setup.context
        classifier = setup.model
        reference = context.reference[:MOST_IMAGES]

        taps = {layer.name: summarise for layer in blocks(context.profile.layers, BLOCKS)}
        found = [classifier.run(x, taps)[1] for x in reference.batches(classifier, STAGE)]

        labels = reference.y.to(classifier.device)
        rng = context.rng("depth")
        fitted = {}
        for name in taps:
            points = torch.cat([batch[name] for batch in found])
            fitted[name] = BlockDepth.fit(points, labels, context.profile.n_classes, rng)

        return cls(fitted)

    def taps(self) -> dict[str, Tap]:
        return dict.fromkeys(self.blocks, summarise)

    def __call__(self, seen: Observation) -> list[Tensor]:
        signals = []
        for name, block in self.blocks.items():
            signals += block(seen.layers[name], seen.label)

        return signals

    def describe(self) -> dict[str, Any]:
        return {"layers": list(self.blocks)}


def summarise(output: Tensor) -> Tensor:
    values = channels_first(output)
    mean = values.mean(2)
    if values.shape[2] == 1:
        return mean

    deviation = ((values - mean[..., None]).square_().mean(2) + 1e-8).sqrt()
    return torch.cat([mean, deviation], 1)


def _reduction(points: Tensor, rng: torch.Generator) -> Tensor:
    """Standardises each dimension, and projects at random if there are too many for these points."""
    deviation = points.std(0)
    reduction = torch.diag(1 / (deviation + 0.01 * deviation.mean() + 1e-12))

    most = min(_MOST_DIMENSIONS, len(points) // 4)
    if len(reduction) <= most:
        return reduction

    directions = F.normalize(torch.randn(len(reduction), most, generator=rng), dim=0)
    return reduction @ directions.to(points.device)
