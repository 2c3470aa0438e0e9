"""Folding, as of a batch norm into a convolution: a witness's changes into it, and hamper's weights.

hamper's score needs only a weighted sum of the depths. Along one direction that sum is a step function, so a
binary search among the classes' cuts can replace a comparison with each, which ONNX Runtime is slow at.
"""

from dataclasses import dataclass, replace
from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.detectors.base import Detector
from depthguard.detectors.fusion.detector import FusionClean
from depthguard.detectors.fusion.groups.backbone import Backbone
from depthguard.detectors.hamper import Hamper
from depthguard.guard.fitted import FittedGuard
from depthguard.models.classifier import Classifier
from depthguard.numerics.halfspaces import Halfspaces
from depthguard.numerics.regression import Linear

_FEWEST_CLASSES = 20  # with fewer, comparing is quicker than searching


@dataclass(frozen=True)
class WeightedDepth:
    """Stands for ``Halfspaces``. Its one column is the depths' weighted sum, less that left of every cut."""

    tree: list[Tensor]  # for each level of the search, nodes × K cuts
    heights: Tensor  # (classes + 1) × K: what a direction adds, by the number of its cuts that are crossed

    @classmethod
    def of(cls, halfspaces: Halfspaces, weights: Tensor) -> Self:
        cuts, order = halfspaces.cuts.sort(0)
        gains = (weights.double() / halfspaces.total)[:, None] * halfspaces.steps
        heights = F.pad(gains.gather(0, order).cumsum(0), (0, 0, 1, 0))

        # Nothing lies right of NaN, so the search never passes the last cut.
        levels = len(cuts).bit_length()
        padded = F.pad(cuts, (0, 0, 0, 2**levels - len(cuts)), value=torch.nan)

        tree = []
        for span in (2**level for level in range(levels, 0, -1)):
            middles = padded[span // 2 - 1 :: span]
            tree.append(middles[: len(cuts) // span + 1].clone())

        return cls(tree, heights.float())

    def depth(self, projected: Tensor) -> Tensor:
        crossed = (projected >= self.tree[0]).long()
        for cuts in self.tree[1:]:
            crossed = crossed + crossed + (projected >= cuts.gather(0, crossed)).long()

        return self.heights.gather(0, crossed).sum(1, keepdim=True)


def tuned_witness(guard: FittedGuard) -> Classifier | None:
    witness = guard.classifier.witness
    groups = guard.detector.signals.groups if isinstance(guard.detector, FusionClean) else []

    return next((one.tuned(witness) for one in groups if witness and isinstance(one, Backbone)), witness)


def folded(detector: Detector) -> Detector:
    """A detector with the same scores, if it is given the ``tuned_witness``."""
    if isinstance(detector, FusionClean):
        groups = [
            replace(one, changes={}) if isinstance(one, Backbone) else one for one in detector.signals.groups
        ]
        return replace(detector, signals=replace(detector.signals, groups=groups))
    if not isinstance(detector, Hamper):
        return detector

    weights = detector.combination.weight.view(len(detector.layers), -1)
    if weights.shape[1] < _FEWEST_CLASSES:
        return detector

    layers = {}
    leftmost = []
    for (name, layer), of_layer in zip(detector.layers.items(), weights, strict=True):
        layers[name] = replace(
            layer, halfspaces=cast(Halfspaces, WeightedDepth.of(layer.halfspaces, of_layer))
        )
        leftmost.append(layer.halfspaces.depth(torch.full((1, layer.projection.count), -torch.inf)))

    bias = float(detector.combination(torch.cat(leftmost, 1).double()))
    combination = Linear(torch.ones(len(layers)), torch.zeros(len(layers)), bias)

    return replace(detector, layers=layers, combination=combination)
