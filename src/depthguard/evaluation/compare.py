"""Fitting several detectors on the same data, and testing them on the same attacks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from depthguard import specs
from depthguard.api.guard import Guard
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import open_images, with_ids, with_labels
from depthguard.detectors.registry import parse_detector
from depthguard.errors import DepthguardError
from depthguard.evaluation.evaluation_set import EvaluationSet, prepare
from depthguard.evaluation.guard_scores import GuardScores, measure
from depthguard.evaluation.output import finish
from depthguard.evaluation.settings import (
    USUAL_RATES,
    Folder,
    RunSettings,
    cache_folder,
    call_text,
    check_limit,
    given_rates,
    output_folder,
    several,
)
from depthguard.evaluation.suites import SETTINGS
from depthguard.evaluation.training import TrainingAttacks, takes_attacks, training_mixes
from depthguard.guard.splitting import split_holdout
from depthguard.models.classifier import Classifier, for_shape
from depthguard.progress import track


def compare(
    classifier: Classifier,
    holdout: Any,
    test: Any,
    detectors: str | Iterable[str],
    *,
    reference: Any = None,
    witness: Classifier | str | None = None,
    suite: str = "quick",
    setting: str = "blind",
    attacks: str | Iterable[str] = (),
    out: Folder = None,
    fpr: float | Iterable[float] = 0.05,
    max_attacked: int | None = None,
    max_clean: int | None = None,
    max_fitting: int | None = 1000,
    rounded: bool = True,
    seed: int = 0,
    cache: Folder = None,
    adaptive: bool = True,
    report: bool = True,
    command: str | None = None,
) -> dict[str, Any]:
    """Fit each detector on the same images, and test them all on the same attacks.

    Args:
        classifier: The model to guard.
        holdout: Clean images that the model was not trained on, to fit and calibrate on.
        test: Other clean images, to test on.
        detectors: Detector specs, such as "fusion" or "hamper:halfspaces=1000".
        reference: Images that describe each class. They may be training data.
        witness: As for ``Guard``, for the detectors that can use one.
        setting: Which attacks a detector learns from: "aware", the one it is tested on; "blind", a mix;
            "unseen", a mix without the family it is tested on.
        fpr: The guards' own false-alarm rate. If there are several, the first is that, and the results
            are given at these in place of 5%, 1%, 0.5% and 0.1%.
        max_fitting: How many holdout images are attacked, to learn from.
        seed: Draws the fits, as well as the images, the attacks and the bootstrap.
        suite, attacks, out, max_attacked, max_clean, rounded, cache, adaptive, report, command:
            As in ``evaluate``.

    Returns:
        What results.json holds, as a plain dict, with each detector under its spec.

    Example:
        >>> results = dg.compare(classifier, holdout, test, ["fusion", "hamper"], setting="unseen")
        >>> for spec, guard in results["guards"].items():
        ...     print(spec, guard["headline"]["mean_caught"], guard["groups"]["all"]["mean"]["auroc"])
    """
    rates = given_rates(fpr)
    if not rates:
        raise DepthguardError("no rate was given: give fpr, such as 0.05 for 5%")

    names = list(dict.fromkeys(several(detectors)))
    if not names:
        raise DepthguardError("no detector was named: give at least one, such as fusion")

    options: dict[str, Any] = {
        "suite": suite,
        "setting": setting,
        "attacks": several(attacks),
        "max_attacked": max_attacked,
        "max_clean": max_clean,
        "rounded": rounded,
        "seed": seed,
        "adaptive": adaptive,
    }
    call = {"detectors": names, **options, "fpr": rates, "max_fitting": max_fitting}
    settings = RunSettings(
        **options,
        rates=rates if len(rates) > 1 else USUAL_RATES,
        report=report,
        out=output_folder(out),
        cache=cache_folder(out, cache),
        command=command or call_text("compare", call),
    )

    specs.lookup(setting, SETTINGS, "setting")
    check_limit("max_fitting", max_fitting)
    for name in names:
        Guard(classifier, name, rates[0], seed)  # refuses a bad spec before any long work

    with classifier.in_use():
        holdout = with_ids(open_images(holdout, classifier))
        classifier = for_shape(classifier, holdout.shape)
        known = holdout.ids
        if reference is not None:
            reference = with_ids(open_images(reference, classifier))
            known = torch.cat([known, reference.ids])

        # Every detector fits on these, whether or not it takes its reference from the holdout.
        split = split_holdout(holdout, reference, needs_reference=True, fpr=rates[0], seed=seed)
        fitting = with_labels(split.fitting[:max_fitting], classifier)

        test_set = prepare(classifier, test, known, settings)
        data = _FitData(holdout, reference, TrainingAttacks(test_set, fitting), rates[0], witness)

        return finish(test_set, _fit_and_test(names, data, test_set, setting))


@dataclass(frozen=True)
class _FitData:
    holdout: ImageSet
    reference: ImageSet | None
    attacks: TrainingAttacks
    fpr: float
    witness: Classifier | str | None


def _fit_and_test(
    names: Sequence[str], data: _FitData, test_set: EvaluationSet, setting: str
) -> list[GuardScores]:
    guards: dict[str, Guard] = {}
    all_scores: dict[str, GuardScores] = {}
    learners = [name for name in names if takes_attacks(name, setting)]
    mixes = training_mixes(test_set.planned, setting)

    for mix in track(mixes, "Rounds", len(mixes)):
        made = data.attacks.successful(mix, learners)
        training_images = [attacked for _, attacked in made]
        families = {item.attack.method.family for item, _ in made}

        # A detector that learns from clean images alone is the same in every round.
        to_fit = [name for name in names if name not in guards or parse_detector(name)[0].uses_attacks]
        for name in track(to_fit, "Fitting", len(to_fit)):
            adversarial = training_images if made and name in learners else None
            witness = data.witness if parse_detector(name)[0].uses_witness else None
            guard = Guard(test_set.classifier, name, data.fpr, test_set.settings.seed, witness=witness)
            guard.fit(data.holdout, data.reference, adversarial=adversarial, without=mix.without)

            guards[name] = guard
            if name not in all_scores:
                all_scores[name] = measure(name, guard, test_set)
                all_scores[name].attack_the_guard()

        for planned in track(mix.tested, "Attacks", len(mix.tested)):
            run = test_set.generate(planned)
            for name in names:
                all_scores[name].add(run, guards[name], families if name in learners else None)

    return list(all_scores.values())
