"""One detector's verdicts in a run. In `compare`, several guards may take turns under one name."""

import copy
import time
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from depthguard.api.guard import Guard, check_batches, fitted
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import predictions
from depthguard.data.reading import as_checked
from depthguard.data.uploads import file_preprocessing
from depthguard.errors import DepthguardError
from depthguard.evaluation import attack_runs, checks, metrics
from depthguard.evaluation.attack_runs import AttackRun
from depthguard.evaluation.edits import BENIGN, PHONE, Edit, as_a_phone_stores_them
from depthguard.evaluation.evaluation_set import EvaluationSet
from depthguard.evaluation.evasion.probing import probing_study
from depthguard.evaluation.evasion.study import study
from depthguard.evaluation.findings import Finding
from depthguard.evaluation.rates import headline_rate, p_values, rates_of
from depthguard.evaluation.schema import AdaptiveStudy, ProbingStudy, Time
from depthguard.guard.verdicts import Verdicts
from depthguard.progress import track

T = TypeVar("T")

_MOST_EDITED = 500  # images for each honest edit
_TIMED_IMAGES = 128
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
    truths: np.ndarray | None  # their true labels, if those are known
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
    edited: dict[str, Verdicts]  # of the first clean images
    honest: dict[str, Verdicts]  # of the user's own sets
    trained_edits: frozenset[str]
    time: Time
    findings: list[Finding]
    adaptive: AdaptiveStudy | None = None
    probing: ProbingStudy | None = None
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    @property
    def rates(self) -> tuple[list[float], dict[str, int]]:
        return rates_of(self.guard, self.test_set.settings.rates)

    @property
    def advised_rate(self) -> float:
        return headline_rate(self.rates[0])

    def attack_the_guard(self) -> None:
        """By the attackers who know it or query it, if they were asked for, at the advised rate."""
        settings = self.test_set.settings
        guard = copy.copy(self.guard)
        guard.fpr = self.advised_rate

        if settings.adaptive and settings.suite != "none":
            self.adaptive, findings = _adaptive_study(self.name, guard, self.test_set)
            self.findings += findings
        if settings.queries or settings.suite == "adaptive":
            self.probing, findings = _probing_study(self.name, guard, self.test_set)
            self.findings += findings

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
            truths=None if run.positives.labels is None else run.positives.y.numpy(),
            tried=run.tried.numpy(),
            trained_on=_trained_on(guard, run, given),
            examples=examples,
        )

    def _examples(self, positives: ImageSet, verdicts: Verdicts) -> list[Example]:
        """A caught image and a missed one, drawn by chance: neither the best nor the worst."""
        rng = np.random.default_rng(len(self.outcomes))

        examples = []
        is_stopped = p_values(verdicts, "either") <= self.advised_rate
        for rows in (np.flatnonzero(is_stopped), np.flatnonzero(~is_stopped)):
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
    timed = test_set.clean[:_TIMED_IMAGES]
    _, model_seconds = _timed(lambda: predictions(timed, classifier))

    first_scores = guard.check(sample).score  # of one reading each, as attacks have
    findings = [checks.clean_against_clean(first_scores, again.score[::-1], name)]

    edited = {}
    if test_set.settings.suite != "none":
        for edit_name, edit in track(BENIGN.items(), "Honest edits", len(BENIGN)):
            edited[edit_name] = guard.check(_edited(test_set, edit))

        preprocessing = fitted(guard).classifier.preprocessing
        edited[PHONE] = check_batches(guard, as_a_phone_stores_them(sample[:_MOST_EDITED], preprocessing))

    return GuardScores(
        name=name,
        test_set=test_set,
        guard=guard,
        described=guard.describe(),
        cleans=[clean],
        flagged_clean=_flagged_clean(
            test_set, clean, headline_rate(rates_of(guard, test_set.settings.rates)[0])
        ),
        usual_signals={signal: float(np.nanmean(values)) for signal, values in again.signals.items()},
        null_auroc=metrics.auroc(first_scores, again.score),
        edited=edited,
        honest={name: guard.check(images) for name, images in test_set.settings.honest.items()},
        trained_edits=fitted(guard).detector.trained_edits(),
        time=Time(guard_ms=1e3 * guard_seconds / len(clean), model_ms=1e3 * model_seconds / len(timed)),
        findings=findings,
    )


def _check_clean(guard: Guard, test_set: EvaluationSet) -> Verdicts:
    return check_batches(guard, as_checked(test_set.clean, fitted(guard).classifier))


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


def _flagged_clean(test_set: EvaluationSet, verdicts: Verdicts, fpr: float) -> list[Example]:
    """The test images are shuffled, so the first few are a fair sample."""
    examples = []
    for row in np.flatnonzero(verdicts.p_value <= fpr)[:_FALSE_ALARMS_KEPT].tolist():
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
