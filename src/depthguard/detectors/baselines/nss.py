"""Natural scene statistics (Kherchouche et al. 2020): an SVM on 18 features of the pixels alone."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from depthguard.attacks.registry import ATTACKS
from depthguard.detectors.base import Detector, Scored, Task
from depthguard.detectors.baselines.supervision import Examples, sample
from depthguard.detectors.mix import BLIND, Ingredient, training_attacks
from depthguard.models.classifier import Classifier
from depthguard.numerics.scenes import scene_statistics
from depthguard.numerics.separators import SupportVectors

_MOST_EXAMPLES = 1_500
_PGD = (Ingredient("pgd:steps=10", (2, 8, 32, 128), share=0.25),)


@dataclass
class Nss(Detector):
    machine: SupportVectors

    uses_reference = False
    uses_attacks = True

    @classmethod
    def fit(cls, task: Task) -> Self:
        attacked = training_attacks(task, BLIND if ATTACKS["pgd"].family in task.withheld else _PGD)
        examples = Examples([task.clean[:_MOST_EXAMPLES]], sample(task, attacked, _MOST_EXAMPLES))
        return cls(SupportVectors.fit(*examples.rows(scene_statistics, task)))

    def score(self, classifier: Classifier, x: Tensor) -> Scored:
        return Scored(classifier(x), self.machine(scene_statistics(x)))

    def describe(self) -> dict[str, Any]:
        machine = self.machine
        return {"support vectors": len(machine.vectors), "C": machine.cost, "gamma": machine.gamma}
