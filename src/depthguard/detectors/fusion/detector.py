"""``fusion-clean`` and ``fusion``.

Both standardise the signals. ``fusion-clean`` scores their novelty among clean and benignly changed images.
``fusion`` also trains a committee of networks on attacks of its own making, and judges by a panel of tests.
"""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor

from depthguard.data.imageset import ImageSet
from depthguard.detectors.base import Detector, Scored, Task
from depthguard.detectors.fusion import depth, examples
from depthguard.detectors.fusion.counter import curvature_along, slope_at
from depthguard.detectors.fusion.panel import Panel
from depthguard.detectors.fusion.signals import GROUPS, Signals
from depthguard.errors import DepthguardError
from depthguard.models.classifier import Classifier, input_gradient
from depthguard.numerics.network import train_committee
from depthguard.numerics.novelty import Novelty
from depthguard.numerics.shapley import shapley_values
from depthguard.specs import Count, Index, Names

_MOST_IMAGES = 5000
_GROUP_WIDTH = 8  # to the novelty score, a wider group counts as this many signals


@dataclass
class FusionClean(Detector):
    signals: Signals
    centre: Tensor
    scale: Tensor
    novelty: Novelty
    panel: Panel | None
    trained_on: dict[str, int]  # the number of attacked images of each family
    left_out: list[str]

    fewest_per_class = depth.FEWEST_PER_CLASS

    @classmethod
    def fit(
        cls,
        task: Task,
        *,
        gradients: bool = True,
        signals: Names = GROUPS,
        views: Count = 2,
        steps: Index = 0,
    ) -> Self:
        task = replace(task, clean=task.clean[:_MOST_IMAGES])
        no_gradients = _gradient_obstacle(task)
        obstacles = {"depth": depth.obstacle(task), "counter": no_gradients}
        asked = [name for name in signals if gradients or name != "counter"]
        left_out = [f"the {name} signals, as {obstacles[name]}" for name in asked if obstacles.get(name)]
        if not (wanted := [name for name in asked if not obstacles.get(name)]):
            raise DepthguardError(f"none of the signals {'+'.join(signals)} can be used here: choose others")
        measure = Signals.fit(task, wanted, views, steps)

        ordinary = ImageSet.join([task.clean, examples.benign_changes(task)])
        rows = _measured(measure, task, ordinary, "Measuring clean images")
        if not rows.isfinite().all():
            raise DepthguardError("some clean images score NaN: check that the model's outputs are finite")
        clean = rows[: len(task.clean)]
        # A signal that hardly varies on clean images must not be magnified without bound.
        centre, scale = clean.mean(0), clean.std(0) + 0.05 * rows.std(0) + 1e-3
        negatives = _standardised(rows, centre, scale)
        widths = measure(task.classifier, task.clean[:1].load(task.classifier.device)).widths
        importance = torch.cat(
            [rows.new_full((n,), min(_GROUP_WIDTH / n, 1) ** 0.5) for n in widths.values()]
        )
        novelty, strangeness = Novelty.fit(negatives, ordinary.ids, importance, task.rng("novelty"))
        if not cls.uses_attacks:
            return cls(measure, centre, scale, novelty, None, {}, left_out)

        if no_gradients:
            left_out.append(f"gradient attacks in training, as {no_gradients}; add --adversarial files")
        attacks = examples.attacks(task, gradients=not no_gradients)
        positives = _standardised(
            _measured(measure, task, attacks.images, "Measuring attacks"), centre, scale
        )
        committee, votes = train_committee(
            torch.cat([negatives, positives.nan_to_num(0, 0, 0)]),
            torch.arange(len(negatives) + len(positives)) >= len(negatives),
            torch.cat([torch.full((len(negatives),), 1 / len(negatives)), attacks.emphasis]),
            torch.cat([ordinary.ids, attacks.images.ids]),
            task.rng("committee"),
        )
        starts = dict(zip(widths, accumulate(widths.values(), initial=0), strict=False))
        panel = Panel.fit(
            committee, starts.get("views"), *(v[: len(clean)] for v in (negatives, votes, strangeness))
        )
        return cls(measure, centre, scale, novelty, panel, attacks.counts, left_out)

    def score(self, classifier: Classifier, x: Tensor) -> Scored:
        measured = self.signals(classifier, x)
        score = self._judge(_standardised(measured.joined, self.centre, self.scale))
        if x.requires_grad and measured.slope is not None:
            # The chain rule through the gradient itself, as a term whose value is zero.
            pull = input_gradient(score, measured.slope, keep=True)
            bend = curvature_along(classifier, x, measured.logits.argmax(1), pull)
            score = score + (bend * (x - x.detach())).sum((1, 2, 3))
        return Scored(measured.logits, score)

    def explain(self, classifier: Classifier, x: Tensor) -> Scored:
        """Each group's Shapley value, against the mean clean image's signals."""
        measured = self.signals(classifier, x)
        rows = _standardised(measured.joined, self.centre, self.scale)
        values = shapley_values(self._judge, rows, list(measured.widths.values()))
        return Scored(measured.logits, self._judge(rows), dict(zip(measured.groups, values, strict=True)))

    def describe(self) -> dict[str, Any]:
        return {
            "signals": list(self.signals.groups),
            "layers": list(self.signals.depths),
            "views": [view.describe() for view in self.signals.views],
            "training attacks": self.trained_on or None,
            "left out": self.left_out,
        }

    def _judge(self, rows: Tensor) -> Tensor:
        novelty = self.novelty(rows)
        return novelty if self.panel is None else self.panel(rows, novelty)


@dataclass
class Fusion(FusionClean):
    uses_attacks = True


def _standardised(rows: Tensor, centre: Tensor, scale: Tensor) -> Tensor:
    """Linear for a few deviations and logarithmic beyond, so that no one signal drowns the rest."""
    return 2 * torch.asinh((rows - centre) / (2 * scale))


def _measured(signals: Signals, task: Task, images: ImageSet, description: str) -> Tensor:
    return images.map(lambda x: signals(task.classifier, x).joined, task.classifier, description)


def _gradient_obstacle(task: Task) -> str | None:
    sample = task.clean[:2]
    try:
        slope = slope_at(
            task.classifier, sample.load(task.classifier.device), sample.y.to(task.classifier.device)
        )
    except DepthguardError:
        return "the model gives no gradients"
    return None if slope.any() else "the model's gradients are zero"
