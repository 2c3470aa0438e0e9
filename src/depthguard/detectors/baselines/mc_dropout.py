"""Bayesian uncertainty (Feinman et al. 2017): the variance of the softmax over dropout passes, averaged
over the classes.

A model with no dropout of its own gets it on its main parts, at the highest rate that it can bear.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Self

import torch
from torch import Tensor

from depthguard.detectors.base import Detector, Scored, Task
from depthguard.detectors.baselines.thinning import DROPOUTS, Thinning
from depthguard.models import layers as model_layers
from depthguard.models.classifier import Classifier, input_gradient
from depthguard.specs import Names, Reader, number

Passes = Annotated[int, Reader("a whole number from 2 to 10000", int, lambda value: 2 <= value <= 10_000)]
Rate = Annotated[float, Reader("a number above 0 and below 1", number, lambda value: 0 < value < 1)]

_RATES = (0.5, 0.3, 0.2, 0.1, 0.05, 0.02, 0.01)
_AGREEMENT = 0.9  # a bearable rate leaves this share of the labels as they were


@dataclass
class McDropout(Detector):
    thinning: Thinning
    passes: int
    added: bool  # whether the dropout is ours, not the model's

    uses_reference = False

    @classmethod
    def fit(
        cls, task: Task, *, passes: Passes = 50, layers: Names | None = None, rate: Rate | None = None
    ) -> Self:
        known = task.profile.layers
        modules = {layer.name: task.classifier.model.get_submodule(layer.name) for layer in known}
        own = {name: m.p for name, m in modules.items() if isinstance(m, DROPOUTS) and 0 < m.p < 1}
        if own and not layers:
            return cls(Thinning({name: rate or p for name, p in own.items()}, task.key), passes, False)
        names = [
            x.name for x in (model_layers.named(known, layers) if layers else model_layers.blocks(known))
        ]
        choices = [Thinning(dict.fromkeys(names, p), task.key) for p in ([rate] if rate else _RATES)]
        bearable = (thinning for thinning in choices[:-1] if _agreement(task, thinning) >= _AGREEMENT)
        return cls(next(bearable, choices[-1]), passes, True)

    def uncertainty(self, classifier: Classifier, x: Tensor) -> Tensor:
        at_once = max(classifier.profile(x.shape[1:]).batch_size // len(x), 1)
        groups = [range(self.passes)[start : start + at_once] for start in range(0, self.passes, at_once)]
        probabilities = torch.cat([self.thinning(classifier, x.detach(), g).softmax(2) for g in groups])
        deviations = probabilities - probabilities.mean(0)
        variance = deviations.square().mean((0, 2))
        if not x.requires_grad:
            return variance
        # The exact gradient, a group at a time: the graphs of all passes would not fit in memory at once.
        probe, slope = x.detach().requires_grad_(), torch.zeros_like(x)
        weights = 2 * deviations / deviations[:, 0].numel()
        for group, weight in zip(groups, weights.split(at_once), strict=True):
            slope += input_gradient(self.thinning(classifier, probe, group).softmax(2) * weight, probe)
        return variance + ((x - x.detach()) * slope).sum((1, 2, 3))

    def score(self, classifier: Classifier, x: Tensor) -> Scored:
        return Scored(classifier(x), self.uncertainty(classifier, x))

    def describe(self) -> dict[str, Any]:
        return {
            "dropout": "added to these layers by the detector" if self.added else "the model's own",
            "rates": self.thinning.rates,
            "passes": self.passes,
        }


def _agreement(task: Task, thinning: Thinning) -> float:
    """The share of labels that a pass keeps, over 8 passes with 32 fitting images each."""
    classifier, kept = task.classifier, []
    for index, images in enumerate(task.clean[:256].chunks(32)):
        for x in images.batches(classifier):
            thinned = thinning(classifier, x, range(index, index + 1))[0]
            kept.append(thinned.argmax(1) == classifier(x).argmax(1))
    return float(torch.cat(kept).float().mean())
