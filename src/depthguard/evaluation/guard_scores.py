"""One detector's verdicts in a run. In `compare`, several guards may take turns under one name."""

import time
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from depthguard.data.imageset import ImageSet
from depthguard.data.loading import predictions
from depthguard.data.reading import as_checked
from depthguard.data.uploads import file_preprocessing
from depthguard.errors import DepthguardError
from depthguard.evaluation import attack_runs, checks, metrics
from depthguard.evaluation.attack_runs import AttackRun
from depthguard.evaluation.edits import BENIGN, Edit
from depthguard.evaluation.evaluation_set import EvaluationSet
from depthguard.evaluation.evasion.probing import probing_study
from depthguard.evaluation.evasion.study import study
from depthguard.evaluation.findings import Finding
from depthguard.evaluation.schema import AdaptiveStudy, ProbingStudy, Time
from depthguard.guard.guard import Guard, Verdicts, check_readings, fitted
from depthguard.progress import track

T = TypeVar("T")

_MOST_EDITED = 500  # images for each honest edit
_FALSE_ALARMS_KEPT = 6


@dataclass(frozen=True)
class Example:
    """An image that is kept for the report."""

    row: int  # among its verdicts
    truth: int | None
    image: Tensor
    original: Tensor | None = None  # of an attack, if it is among the test images


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """One attack, as one guard saw it."""

    clean: Verdicts
    positives: Verdicts | None  # None if the attack never succeeded
    sources: np.ndarray  # of the positives
    tried: np.ndarray
    trained_on: bool | None
    examples: list[Example]


@dataclass(kw_only=True)
class GuardScores:
    """Made by ``measure``, from the first guard. ``add`` then scores each attack."""

    name: str
    test_set: EvaluationSet
    guard: Guard  # the latest
    described: dict[str, Any]
    cleans: list[Verdicts]  # one for each guard
    flagged_clean: list[Example]
    usual_signals: dict[str, float]  # their means on clean images
    null_auroc: float
    edited: dict[str, Verdicts]
    trained_edits: frozenset[str]
    time: Time
    adaptive: AdaptiveStudy | None
    probing: ProbingStudy | None
    findings: list[Finding]
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    def add(self, run: AttackRun, guard: Guard, given: Set[str] | None = None) -> None:
        """``given`` names the families of the attacks that the fit was given, if they are known."""
        if guard is not self.guard:
            self.guard = guard
            self.cleans.append(_check_clean(guard, self.test_set))

        verdicts = None
        examples = []
        if len(run.positives):
            verdicts = guard.check(run.positives, explain=True)
            examples = self._examples(run.positives, verdicts)

        self.outcomes[run.name] = Outcome(
            clean=self.cleans[-1],
            positives=verdicts,
            sources=run.positives.ids.numpy(),
            tried=run.tried.numpy(),
            trained_on=_trained_on(guard, run, given),
            examples=examples,
        )

    def _examples(self, positives: ImageSet, verdicts: Verdicts) -> list[Example]:
        """A caught image and a missed one, drawn by chance: neither the best nor the worst."""
        rng = np.random.default_rng(len(self.outcomes))

        examples = []
        for rows in (np.flatnonzero(verdicts.flagged), np.flatnonzero(~verdicts.flagged)):
            if not len(rows):
                continue

            row = int(rng.choice(rows))
            attacked = positives[torch.tensor([row])]
            found, original = self.test_set.originals(attacked)
            truth = None if attacked.labels is None else int(attacked.y)
            examples.append(Example(row, truth, attacked.load(), original.load() if found.any() else None))

        return examples


def measure(name: str, guard: Guard, test_set: EvaluationSet) -> GuardScores:
    """All that does not depend on the suite's attacks."""
    sample = test_set.sample
    classifier = test_set.classifier

    # This call comes first, so that it also warms up what is timed next.
    passed_off = attack_runs.unchanged(sample, classifier, test_set.settings.rounded)
    again = guard.check(passed_off, explain=True)

    clean, guard_seconds = _timed(lambda: _check_clean(guard, test_set))
    _, model_seconds = _timed(lambda: predictions(test_set.clean, classifier))

    first_scores = guard.check(sample).score  # of one reading each, as attacks have
    findings = [checks.clean_against_clean(first_scores, again.score[::-1], name)]

    edited = {}
    for edit_name, edit in track(BENIGN.items(), "Honest edits", len(BENIGN)):
        edited[edit_name] = guard.check(_edited(test_set, edit))

    adaptive = None
    probing = None
    if test_set.settings.adaptive:
        adaptive, adaptive_findings = _adaptive_study(name, guard, test_set)
        probing, probing_findings = _probing_study(name, guard, test_set)
        findings += adaptive_findings + probing_findings

    return GuardScores(
        name=name,
        test_set=test_set,
        guard=guard,
        described=guard.describe(),
        cleans=[clean],
        flagged_clean=_flagged_clean(test_set, clean),
        usual_signals={signal: float(np.nanmean(values)) for signal, values in again.signals.items()},
        null_auroc=metrics.auroc(first_scores, again.score),
        edited=edited,
        trained_edits=fitted(guard).detector.trained_edits(),
        time=Time(guard_ms=1e3 * guard_seconds / len(clean), model_ms=1e3 * model_seconds / len(clean)),
        adaptive=adaptive,
        probing=probing,
        findings=findings,
    )


def _check_clean(guard: Guard, test_set: EvaluationSet) -> Verdicts:
    return check_readings(guard, as_checked(test_set.clean, fitted(guard).classifier), None, explain=False)


def _edited(test_set: EvaluationSet, edit: Edit) -> ImageSet:
    images = test_set.sample[:_MOST_EDITED]
    if not test_set.has_photographs:
        return edit.applied_to(images)

    return edit.applied_to_files(images, file_preprocessing(test_set.classifier, images))


def _trained_on(guard: Guard, run: AttackRun, given: Set[str] | None) -> bool | None:
    """Whether the guard learnt from attacks of this family. None where nobody can tell."""
    detector = fitted(guard).detector
    families = set(detector.trained_families())
    if given:
        families = (families - {"given"}) | set(given)

    if not families:
        return None if detector.uses_attacks else False
    if run.family in families:
        return True

    # Files do not say which attack made them.
    return None if "given" in families or run.planned is None else False


def _flagged_clean(test_set: EvaluationSet, verdicts: Verdicts) -> list[Example]:
    """The test images are shuffled, so the first few are a fair sample."""
    examples = []
    for row in np.flatnonzero(verdicts.flagged)[:_FALSE_ALARMS_KEPT].tolist():
        image = test_set.clean[row : row + 1]
        truth = None if test_set.accuracy is None else int(image.y)
        examples.append(Example(row, truth, image.load()))

    return examples


def _adaptive_study(
    name: str, guard: Guard, test_set: EvaluationSet
) -> tuple[AdaptiveStudy | None, list[Finding]]:
    settings = test_set.settings
    full = settings.suite == "adaptive"
    count = settings.max_attacked if full else None

    try:
        result = study(
            guard, test_set.clean, full=full, seed=settings.seed, cache=settings.cache, count=count
        )
    except DepthguardError as error:
        if full:
            raise
        return None, [Finding("warning", "The adaptive attack could not run", f"Cause: {error}.", name)]

    findings = [Finding(**{**noted, "guard": name}) for noted in result["findings"]]
    figures = cast(AdaptiveStudy, {key: value for key, value in result.items() if key != "findings"})

    return figures, findings + checks.adaptive_reach(figures, name)


def _probing_study(
    name: str, guard: Guard, test_set: EvaluationSet
) -> tuple[ProbingStudy | None, list[Finding]]:
    settings = test_set.settings
    full = settings.suite == "adaptive"
    count = settings.max_attacked

    try:
        result = probing_study(
            guard, test_set.clean, full=full, seed=settings.seed, cache=settings.cache, count=count
        )
    except DepthguardError as error:
        return None, [Finding("warning", "The query attack could not run", f"Cause: {error}.", name)]

    findings = [Finding(**{**noted, "guard": name}) for noted in result["findings"]]
    figures = cast(ProbingStudy, {key: value for key, value in result.items() if key != "findings"})

    return figures, findings


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    result = work()

    return result, time.perf_counter() - start
