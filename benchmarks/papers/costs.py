"""HAMPER's Tables 3 and 4: what evading a detector costs an attacker, and what running it costs its owner."""

import time
from collections.abc import Callable
from typing import Any

import depthguard as dg
from benchmarks import common
from benchmarks.papers.study import open_study
from depthguard.data.loading import open_adversarial, predictions
from depthguard.detectors.registry import parse_detector

BUDGET = "eps=0.125,steps=200"
ALPHAS = (0, 0.1, 1, 10)

_TIMED_ATTACK = "fgsm:eps=0.0315"
_TIMED_IMAGES = 256


def adaptive_square(setup: common.Setup, detector: str) -> list[dict[str, Any]]:
    """Square with the paper's budget, for each weight α on the guard's score. At 0 it ignores the guard."""
    study = open_study(setup)
    guard = study.guard(detector)
    targets = study.test_set.attacked[study.test_set.right]
    clean = guard.check(study.negatives).score

    results = []
    for alpha in ALPHAS:
        spec = f"adaptive:method=square,alpha={alpha},{BUDGET}" if alpha else f"square:{BUDGET}"
        made = dg.attack_guard(guard, targets, spec)

        # Its `success` leaves out the images that were caught, and the AUROC needs those too.
        fools = guard.check(made.x).label != made.y
        metrics = None
        if fools.any():
            positives = open_adversarial(made.x[fools], study.classifier)
            metrics = study.metrics(clean, guard.check(positives).score, positives)

        results.append({"fools": fools.mean(), "passes": made.success.mean(), "metrics": metrics})

    return results


def times(setup: common.Setup, detector: str) -> dict[str, float]:
    """In forward passes. A detector that does not make attacks of its own is given some, as in the paper."""
    study = open_study(setup)
    classifier = study.classifier
    holdout, reference = study.bench.holdout, study.bench.reference
    images = study.negatives[:_TIMED_IMAGES]

    kind, _ = parse_detector(detector)
    needs_attacks = kind.uses_attacks and not kind.makes_attacks
    given = study.lessons(_TIMED_ATTACK, len(study.context.clean)) if needs_attacks else None

    guard = dg.Guard(classifier, detector)
    fit = _seconds(lambda: guard.fit(holdout, reference, adversarial=given))
    check = min(_seconds(lambda: guard.check(images)) for _ in range(2))

    with classifier.in_use():
        forward = min(_seconds(lambda: predictions(images, classifier)) for _ in range(3))

    return {"fit": fit / (forward / len(images) * len(holdout[0])), "check": check / forward}


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()

    return time.perf_counter() - start
