"""Bayesian uncertainty (Feinman et al. 2017): the variance of the softmax over dropout passes, averaged
over the classes.

A model with no dropout of its own gets it on its main parts, at the highest rate that it can bear.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Self

import torch
from torch import Tensor

from depthguard.detectors.base import Detector, FitContext, Scored
from depthguard.detectors.baselines.dropout import DROPOUTS, Thinning
from depthguard.models import layers as model_layers
from depthguard.models.classifier import Classifier
from depthguard.models.gradients import input_gradient
from depthguard.specs import Names, Reader, number

Passes = Annotated[int, Reader("a whole number from 2 to 10000", int, lambda value: 2 <= value <= 10_000)]
Rate = Annotated[float, Reader("a number above 0 and below 1", number, lambda value: 0 < value < 1)]

_RATES = (0.5, 0.3, 0.2, 0.1, 0.05, 0.02, 0.01)
_AGREEMENT = 0.9  # a bearable rate leaves this share of the labels as they were
_PASSES_FOR_RATE = 4
_IMAGES_FOR_RATE = 128


@dataclass
class McDropout(Detector):
    thinning: Thinning
    passes: int
    added: bool  # whether the dropout is ours, not the model's

    uses_reference = False

    @classmethod
    def fit(
        cls,
        context: FitContext,
        *,
        passes: Passes = 50,
        layers: Names | None = None,
        rate: Rate | None = None,
    ) -> Self:
        own_rates = _own_rates(context)
        if own_rates and not layers:
            rates = {name: rate or own for name, own in own_rates.items()}
            return cls(Thinning(rates, context.key), passes, added=False)

        known = context.profile.layers
        chosen = model_layers.named(known, layers) if layers else model_layers.blocks(known)
        names = [layer.name for layer in chosen]
        rates = dict.fromkeys(names, rate or cls._highest_bearable_rate(context, names))

        return cls(Thinning(rates, context.key), passes, added=True)

    def uncertainty(self, classifier: Classifier, x: Tensor) -> Tensor:
        probabilities = self._probabilities(classifier, x.detach())
        deviations = probabilities - probabilities.mean(0)
        variance = deviations.square().mean((0, 2))
        if not x.requires_grad:
            return variance

        # The exact gradient, a group at a time: the graphs of all passes would not fit in memory at once.
        leaf = x.detach().requires_grad_()
        gradient = torch.zeros_like(x)
        weights = 2 * deviations / deviations[:, 0].numel()
        for group in self._groups(classifier, x):
            thinned = self.thinning(classifier, leaf, group).softmax(2)
            gradient += input_gradient(thinned * weights[group.start : group.stop], leaf)

        # The added term is zero, and carries that gradient.
        return variance + ((x - x.detach()) * gradient).sum((1, 2, 3))

    def score(self, classifier: Classifier, x: Tensor) -> Scored:
        return Scored(classifier(x), self.uncertainty(classifier, x))

    def describe(self) -> dict[str, Any]:
        return {
            "dropout": "added to these layers by the detector" if self.added else "the model's own",
            "rates": self.thinning.rates,
            "passes": self.passes,
        }

    def _groups(self, classifier: Classifier, x: Tensor) -> list[range]:
        """The passes, in runs that fill one batch."""
        at_once = max(classifier.profile(x.shape[1:]).batch_size // len(x), 1)
        passes = range(self.passes)

        return [passes[start : start + at_once] for start in passes[::at_once]]

    def _probabilities(self, classifier: Classifier, x: Tensor) -> Tensor:
        """passes × N × classes."""
        groups = self._groups(classifier, x)
        return torch.cat([self.thinning(classifier, x, group).softmax(2) for group in groups])

    @classmethod
    def _highest_bearable_rate(cls, context: FitContext, names: list[str]) -> float:
        for rate in _RATES[:-1]:
            thinning = Thinning(dict.fromkeys(names, rate), context.key)
            candidate = cls(thinning, _PASSES_FOR_RATE, added=True)
            if candidate._agreement(context) >= _AGREEMENT:
                return rate

        return _RATES[-1]

    def _agreement(self, context: FitContext) -> float:
        """The share of the fitting images' labels that a pass keeps."""
        classifier = context.classifier

        def keeps_label(x: Tensor) -> Tensor:
            thinned_labels = self._probabilities(classifier, x).argmax(2)
            return (thinned_labels == classifier(x).argmax(1)).flatten()

        kept = context.clean[:_IMAGES_FOR_RATE].map(keeps_label, classifier)
        return float(kept.float().mean())


def _own_rates(context: FitContext) -> dict[str, float]:
    """The rate of each dropout module that the model runs."""
    rates = {}
    for layer in context.profile.layers:
        module = context.classifier.model.get_submodule(layer.name)
        if isinstance(module, DROPOUTS) and 0 < module.p < 1:
            rates[layer.name] = module.p

    return rates
