"""Natural scene statistics (Kherchouche et al. 2020): an SVM on 18 features of the pixels alone."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from depthguard.attacks.registry import ATTACKS
from depthguard.detectors.base import Detector, FitContext, Scored
from depthguard.detectors.baselines.brisque import scene_statistics
from depthguard.detectors.baselines.separators import SupportVectors
from depthguard.detectors.baselines.supervision import LabelledImages, sample
from depthguard.detectors.families import training_families
from depthguard.detectors.mix import BLIND, MixEntry, training_attacks
from depthguard.models.classifier import Classifier

_MOST_EXAMPLES = 1_500
_PGD = (MixEntry("pgd:steps=10", (2, 8, 32, 128), share=0.25),)


@dataclass
class Nss(Detector):
    machine: SupportVectors
    families: list[str]  # of the training attacks; empty if they are not known

    uses_reference = False
    uses_attacks = True

    @classmethod
    def fit(cls, context: FitContext) -> Self:
        recipe = BLIND if ATTACKS["pgd"].family in context.withheld else _PGD
        attacked = sample(context, training_attacks(context, recipe), _MOST_EXAMPLES)
        examples = LabelledImages([context.clean[:_MOST_EXAMPLES]], attacked)

        features, is_attack, sources = examples.rows(scene_statistics, context)
        machine = SupportVectors.fit(features, is_attack, sources)

        return cls(machine, training_families(context, recipe))

    def score(self, classifier: Classifier, x: Tensor) -> Scored:
        return Scored(classifier(x), self.machine(scene_statistics(x)))

    def describe(self) -> dict[str, Any]:
        machine = self.machine
        return {"support vectors": len(machine.vectors), "C": machine.cost, "gamma": machine.gamma}

    def trained_families(self) -> frozenset[str]:
        return frozenset(self.families)
