"""Testing guards that are already fitted."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from depthguard.api.guard import Guard, fitted
from depthguard.data.loading import predictions
from depthguard.errors import DepthguardError
from depthguard.evaluation.attack_runs import AttackRun
from depthguard.evaluation.edits import BENIGN
from depthguard.evaluation.evaluation_set import EvaluationSet, prepare
from depthguard.evaluation.guard_scores import GuardScores, measure
from depthguard.evaluation.limits import Limits
from depthguard.evaluation.output import finish
from depthguard.evaluation.settings import (
    USUAL_RATES,
    Folder,
    RunSettings,
    cache_folder,
    call_text,
    distinct_name,
    given_rates,
    output_folder,
    several,
)
from depthguard.evaluation.suites import Planned
from depthguard.guard.fitted import FittedGuard, ModelFacts
from depthguard.models.guarded import GuardedModel
from depthguard.models.stand_ins import with_stand_in
from depthguard.progress import Step, in_steps, seconds, silently

# For the time left
_TIMED_IMAGES = 16
_MOST_PASSES = 150  # longer attacks mostly stop early
_ADAPTIVE_CHECKS = 1500
_QUERY_CHECKS = 12_000


def evaluate(
    guards: Guard | Iterable[Guard] | Mapping[str, Guard],
    data: Any,
    *,
    suite: str | None = None,
    attacks: str | Iterable[str] = (),
    adversarial: Any = (),
    honest: Mapping[str, Any] | None = None,
    out: Folder = None,
    fpr: float | Iterable[float] | None = None,
    min_caught: float | None = None,
    max_false_alarms: float | None = None,
    max_attacked: int | None = None,
    max_clean: int | None = None,
    rounded: bool = True,
    seed: int = 0,
    cache: Folder = None,
    adaptive: bool = True,
    queries: bool = False,
    report: bool = True,
    command: str | None = None,
) -> dict[str, Any]:
    """Attack the test images, measure what each guard catches, and decide whether to rely on it.

    Args:
        guards: One fitted guard, several, or a mapping that names them. They must share a model.
        data: Clean test images that no guard has seen, with labels if you have them.
        suite: A named list of attacks, such as "broad" or "none". By default it is "uploads" for files that
            are larger than the model's input, and else "quick".
        attacks: Attack specs to add to the suite.
        adversarial: Your own attacked images: an attack's output, a path to one, or a list of these.
            Each gets a row of its own.
        honest: Your own kinds of honest traffic, each under its name, to count false alarms on.
        out: A folder for results.json, scores.npz, report.html and the cache.
        fpr: The false-alarm rates to report at, in place of 5%, 1%, 0.5% and 0.1%. The headline's 1% and
            each guard's own rate are always among them.
        min_caught: Fail ``results["gate"]`` if any attack is caught less often, at the guard's own rate.
        max_false_alarms: Fail it if a larger share of the clean images is flagged. With either limit, a
            failed self-check fails it too.
        max_attacked: How many test images are attacked. Each suite has a default.
        max_clean: How many test images are used at all.
        rounded: False judges float pixels, as the papers do, in place of 8-bit images.
        seed: Draws the images, the attacks and the bootstrap.
        cache: A folder for the generated attacks, in place of ``out``/cache.
        adaptive: False skips the attacker who knows the guard, as the suite "none" does.
        queries: Also try an attacker who only sends queries, with and without the monitor. It is slow.
        report: False skips report.html.
        command: What the results name as their command. By default, this call's options.

    Returns:
        What results.json holds, as a plain dict. docs/formats.md lists its keys.

    Example:
        >>> results = dg.evaluate({"mine": guard}, (x_test, y_test), suite="broad", out="report")
        >>> headline = results["guards"]["mine"]["headline"]
        >>> print(headline["mean_caught"], results["guards"]["mine"]["advice"]["decision"])
    """
    rates = given_rates(fpr)
    options: dict[str, Any] = {
        "suite": suite,
        "attacks": several(attacks),
        "max_attacked": max_attacked,
        "max_clean": max_clean,
        "rounded": rounded,
        "seed": seed,
        "adaptive": adaptive,
        "queries": queries,
    }
    limits = {"min_caught": min_caught, "max_false_alarms": max_false_alarms}
    settings = RunSettings(
        **options,
        rates=rates or USUAL_RATES,
        honest=honest or {},
        report=report,
        out=output_folder(out),
        cache=cache_folder(out, cache),
        command=command or call_text("evaluate", {**options, "fpr": rates, **limits}),
        limits=Limits.of(**limits),
    )

    named = _named(guards)
    classifier = _shared_classifier(named)

    with classifier.in_use():
        with silently():
            test_set = prepare(classifier, data, _known_images(named.values()), settings)

            # First, so that a bad file stops the run before the long work.
            supplied = [
                test_set.supplied(part, number) for number, part in enumerate(several(adversarial), 1)
            ]

        all_scores: list[GuardScores] = []
        in_steps("Evaluating", _steps(named, test_set, supplied, all_scores))

        return finish(test_set, all_scores)


def _steps(
    guards: Mapping[str, Guard], test_set: EvaluationSet, supplied: list[AttackRun], found: list[GuardScores]
) -> list[Step]:
    """Each with a rough guess of its seconds. They fill ``found``."""
    sample = test_set.clean[:_TIMED_IMAGES]
    one_pass = seconds(lambda: predictions(sample, test_set.classifier)) / len(sample)
    checks = {name: seconds(partial(guard.check, sample)) / len(sample) for name, guard in guards.items()}
    n_attacked = len(test_set.attacked)

    def start(name: str) -> None:
        found.append(measure(name, guards[name], test_set))

    def score(run: AttackRun | Planned) -> None:
        run = test_set.generate(run) if isinstance(run, Planned) else run
        for scores in found:
            scores.add(run, guards[scores.name])

    def attack_the_guards() -> None:
        for scores in found:
            scores.attack_the_guard()

    n_checked = len(test_set.clean) + (len(BENIGN) + 4) * n_attacked
    steps: list[Step] = [(partial(start, name), cost * n_checked) for name, cost in checks.items()]

    one_check = sum(checks.values())
    for planned in test_set.planned:
        passes = planned.attack.options.get("steps", 1) * (3 if planned.attack.needs_gradients else 0.5)
        steps.append(
            (partial(score, planned), n_attacked * (one_pass * min(passes, _MOST_PASSES) + one_check))
        )
    steps += [(partial(score, run), one_check * len(run.positives)) for run in supplied]

    settings = test_set.settings
    n_checked = _ADAPTIVE_CHECKS * settings.adaptive + _QUERY_CHECKS * settings.queries

    return [*steps, (attack_the_guards, one_check * n_checked * (100 if settings.suite == "adaptive" else 1))]


def _named(guards: Any) -> dict[str, Guard]:
    given = list(guards.values()) if isinstance(guards, Mapping) else several(guards)
    if not given or not all(isinstance(guard, Guard) for guard in given):
        raise DepthguardError("give one or more fitted guards: Guard(...).fit(...) or Guard.load(path)")

    names = guards if isinstance(guards, Mapping) else [guard.detector for guard in given]
    named: dict[str, Guard] = {}
    for name, guard in zip(names, given, strict=True):
        named[distinct_name(str(name), list(named))] = guard

    return named


def _known_images(guards: Iterable[Guard]) -> Tensor:
    """The identities of all the images that fitted or calibrated these guards."""
    parts: list[Tensor] = []
    for guard in guards:
        parts += fitted(guard).record.images.values()

    return torch.cat(parts)


def _shared_classifier(guards: Mapping[str, Guard]) -> GuardedModel:
    """The guards' model, reading images as they do. Their witnesses may differ, and are not attacked."""
    first_name = next(iter(guards))
    first = fitted(guards[first_name])
    for name, other in guards.items():
        if name != first_name and not _same_model(first, fitted(other)):
            raise DepthguardError(
                f"{first_name} and {name} guard different models, or differ in preprocessing: run them apart"
            )
        if (fitted(other).record.protected, other.cutoff) != (first.record.protected, first.record.cutoff):
            raise DepthguardError(f"{first_name} and {name} protect different classes: run them apart")

    return with_stand_in(first.classifier, guards[first_name].classifier.backend.stand_in).replace(
        witness=None
    )


def _same_model(first: FittedGuard, other: FittedGuard) -> bool:
    def identity(model: ModelFacts) -> tuple[Any, ...]:
        given = model.preprocessing
        return given.mean, given.std, given.shape, given.bgr, model.outputs.probabilities

    ours = first.record.model
    theirs = other.record.model
    named_outputs = {ours.outputs.name, theirs.outputs.name} - {None}
    if identity(ours) != identity(theirs) or len(named_outputs) > 1:
        return False

    resizes = [guard.classifier.preprocessing.resize for guard in (first, other)]
    if resizes[0] and resizes[1] and not resizes[0].agrees_with(resizes[1]):
        return False

    return ours.describes(other.classifier) and theirs.describes(first.classifier)
