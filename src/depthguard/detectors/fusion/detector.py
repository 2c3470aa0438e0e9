"""``fusion-clean`` and ``fusion``.

Both standardise the signals. ``fusion-clean`` scores their novelty among clean and benignly changed images.
``fusion`` also trains a committee of networks on attacks of its own making, and takes a smooth maximum of
the two, so an attack unlike any that it saw can still be caught for being strange.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from depthguard.data.imageset import ImageSet
from depthguard.detectors.base import Detector, Scored, Task
from depthguard.detectors.fusion import depth, examples
from depthguard.detectors.fusion.counter import curvature_along, slope_at
from depthguard.detectors.fusion.signals import GROUPS, Signals
from depthguard.detectors.mix import generate, require_some
from depthguard.errors import DepthguardError
from depthguard.models.classifier import Classifier, input_gradient
from depthguard.numerics.network import Committee, train_committee
from depthguard.numerics.novelty import Novelty
from depthguard.numerics.shapley import shapley_values
from depthguard.specs import Count, Index, Names

_MOST_IMAGES = 5000
_GROUP_WIDTH = 8  # to the novelty score, a wider group counts as this many signals
_OWN_ATTACKS = 0.25  # the least share of the training draws that the user's attacks get
# Novelty as log odds: this many for each of its units, and even odds at this value.
_NOVELTY_SLOPE, _NOVELTY_EVEN = 5.0, 2.0


@dataclass
class FusionClean(Detector):
    signals: Signals
    centre: Tensor
    scale: Tensor
    novelty: Novelty
    committee: Committee | None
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
        groups = measure(task.classifier, task.clean[:1].load(task.classifier.device)).groups.values()
        importance = torch.cat(
            [torch.full_like(g[0], min(_GROUP_WIDTH / len(g[0]), 1) ** 0.5) for g in groups]
        )
        novelty = Novelty.fit(negatives, ordinary.ids, importance, task.rng("novelty"))
        detector = cls(measure, centre, scale, novelty, None, {}, left_out)
        if cls.uses_attacks:
            if no_gradients:
                left_out.append(f"gradient attacks in training, as {no_gradients}; add --adversarial files")
            detector._learn_attacks(task, negatives, gradients=not no_gradients)
        return detector

    def _learn_attacks(self, task: Task, negatives: Tensor, *, gradients: bool) -> None:
        recipe = examples.QUERIES + (examples.GRADIENTS if gradients else ())
        made = [(attack.method.family, images) for attack, images in generate(task, recipe)]
        given = 0 if task.adversarial is None else len(task.adversarial)
        if task.adversarial is not None:
            made.append(("given", task.adversarial))
        for family, images in made:
            self.trained_on[family] = self.trained_on.get(family, 0) + len(images)
        rows = _measured(
            self.signals, task, require_some([images for _, images in made]), "Measuring attacks"
        )
        positives = _standardised(rows, self.centre, self.scale).nan_to_num(0, 0, 0)
        emphasis = torch.ones(len(positives))
        if given:
            emphasis[-given:] = max(_OWN_ATTACKS * (len(positives) - given) / given / (1 - _OWN_ATTACKS), 1)
        self.committee = train_committee(
            torch.cat([negatives, positives]),
            torch.arange(len(negatives) + len(positives)) >= len(negatives),
            torch.cat([torch.full((len(negatives),), 1 / len(negatives)), emphasis / emphasis.sum()]),
            task.rng("committee"),
        )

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
        values = shapley_values(self._judge, rows, [group.shape[1] for group in measured.groups.values()])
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
        if self.committee is None:
            return novelty
        return torch.logaddexp(self.committee(rows), _NOVELTY_SLOPE * (novelty - _NOVELTY_EVEN))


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
