"""One data set's model, images and attacks, which every detector of a table shares."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

import depthguard as dg
from benchmarks import common
from benchmarks.papers import authors_attacks
from depthguard.attacks.attacked import Attacked
from depthguard.attacks.registry import Attack
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import open_adversarial, open_images, predictions, with_ids
from depthguard.detectors.base import FitContext
from depthguard.evaluation.evaluation_set import EvaluationSet, prepare
from depthguard.evaluation.metrics import separation
from depthguard.evaluation.settings import USUAL_RATES, RunSettings
from depthguard.guard.splitting import split_holdout
from depthguard.models.classifier import for_shape
from depthguard.numerics.noise import derive_key

Metrics = dict[str, Any]  # of one detector on one attack
Row = dict[str, Metrics | None]  # for each attack; None if it never fooled the model

FPR = 0.05
_CAUGHT_FOR_ACCURACY = 0.95  # HAMPER's §5.4.1


@dataclass
class Study:
    setup: common.Setup
    bench: common.Bench
    test_set: EvaluationSet
    context: FitContext  # what a guard's fit would be given
    _guards: dict[str, dg.Guard] = field(default_factory=dict)

    @property
    def classifier(self) -> dg.Classifier:
        return self.context.classifier

    @property
    def negatives(self) -> ImageSet:
        return self.test_set.clean

    @cached_property
    def _negative_classes(self) -> np.ndarray:
        return predictions(self.negatives, self.classifier).numpy()

    def positives(self, spec: str) -> ImageSet:
        """The attacks on test images that fool the model. They are those that `evaluate` makes."""
        with self.classifier.in_use():
            return self.successes(self.test_set.cache.attack(self.test_set.attacked, Attack.parse(spec)))

    def lessons(self, spec: str, count: int) -> Attacked:
        """On ``count`` fitting images. HopSkipJump costs as much as all other attacks, and gets a third."""
        attack = Attack.parse(spec)
        if attack.name == "hopskipjump":
            count = max(count // 3, 1)

        with self.classifier.in_use():
            return self.test_set.cache.attack(self.context.clean[:count], attack)

    def successes(self, attacked: Attacked) -> ImageSet:
        return open_adversarial(attacked, self.classifier)

    def guard(self, detector: str) -> dg.Guard:
        """As `depthguard fit` makes it, when it is given no attacks."""
        if detector not in self._guards:
            data = (self.bench.holdout, self.bench.reference)
            self._guards[detector] = common.guard(self.classifier, detector, *data, cache=self.setup.cache)

        return self._guards[detector]

    def test(self, guard: dg.Guard, specs: list[str]) -> Row:
        clean = guard.check(self.negatives).score

        row: Row = {}
        for spec in specs:
            positives = self.positives(spec)
            row[spec] = self.metrics(clean, guard.check(positives).score, positives) if positives else None

        return row

    def metrics(self, clean: np.ndarray, attacked: np.ndarray, positives: ImageSet) -> Metrics:
        """Those of `evaluate`, and for each predicted class, the images and the right verdicts on them."""
        threshold = np.quantile(attacked, 1 - _CAUGHT_FOR_ACCURACY, method="lower")
        is_right = np.concatenate([clean < threshold, attacked >= threshold])

        attacked_classes = predictions(positives, self.classifier).numpy()
        classes = np.concatenate([self._negative_classes, attacked_classes])

        def by_class(labels: np.ndarray) -> list[int]:
            return np.bincount(labels, minlength=self.test_set.n_classes).tolist()

        return dict(separation(clean, attacked)) | {
            "successes": len(attacked),
            "attacks_by_class": by_class(attacked_classes),
            "images_by_class": by_class(classes),
            "right_by_class": by_class(classes[is_right]),
        }


@lru_cache(1)
def open_study(setup: common.Setup, rounded: bool = True) -> Study:
    """With ``rounded``, attacks are judged as 8-bit images."""
    authors_attacks.register()

    bench = setup.load()
    settings = RunSettings(
        **setup.evaluation_options(),
        suite="none",
        attacks=(),
        rates=USUAL_RATES,
        rounded=rounded,
        seed=0,
        out=None,
        command="",
    )

    with bench.classifier.in_use():
        holdout = with_ids(open_images(bench.holdout, bench.classifier))
        classifier = for_shape(bench.classifier, holdout.shape)
        reference = open_images(bench.reference, classifier)

        split = split_holdout(holdout, reference, needs_reference=True, fpr=FPR, seed=0)
        key = derive_key(0, int(split.fitting.ids.sum()))
        context = FitContext(classifier, split.fitting, split.reference, None, key)

        return Study(setup, bench, prepare(classifier, bench.test, holdout.ids, settings), context)


def facts(setup: common.Setup) -> dict[str, Any]:
    study = open_study(setup)
    test = open_images(common.load(setup.data, setup.device).test, study.classifier)

    with study.classifier.in_use():
        accuracy = float((predictions(test, study.classifier) == test.y).float().mean())

    return {"accuracy": accuracy, "attacked": int(study.test_set.right.sum()), "clean": len(study.negatives)}


def blind(setup: common.Setup, detector: str, specs: list[str]) -> Row:
    study = open_study(setup)

    return study.test(study.guard(detector), specs)
