"""Testing guards that are already fitted."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from depthguard.errors import DepthguardError
from depthguard.evaluation.attack_runs import AttackRun
from depthguard.evaluation.evaluation_set import prepare
from depthguard.evaluation.gate import Gate
from depthguard.evaluation.guard_scores import measure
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
from depthguard.guard.fitted import FittedGuard, ModelFacts
from depthguard.guard.guard import Guard, fitted
from depthguard.models.classifier import Classifier
from depthguard.models.patterns import answers_alike
from depthguard.progress import track


def evaluate(
    guards: Guard | Iterable[Guard] | Mapping[str, Guard],
    data: Any,
    *,
    suite: str | None = None,
    attacks: str | Iterable[str] = (),
    adversarial: Any = (),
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
    report: bool = True,
    command: str | None = None,
) -> dict[str, Any]:
    """Attack the test images, and measure what each guard catches at each false-alarm rate.

    Args:
        guards: One fitted guard, several, or a mapping that names them. They must share a model.
        data: Clean test images that no guard has seen, with labels if you have them.
        suite: A named list of attacks, such as "broad" or "none". By default it is "uploads" for files that
            are larger than the model's input, and else "quick".
        attacks: Attack specs to add to the suite.
        adversarial: Your own attacked images: an attack's output, a path to one, or a list of these.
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
        adaptive: False skips the attacker who knows the guard, and the one who sends queries.
        report: False skips report.html.
        command: What the results name as their command. By default, this call's options.

    Returns:
        What results.json holds, as a plain dict. docs/formats.md lists its keys.

    Example:
        >>> results = dg.evaluate({"mine": guard}, (x_test, y_test), suite="broad", out="report")
        >>> headline = results["guards"]["mine"]["headline"]
        >>> print(headline["fpr"], headline["mean_caught"], headline["worst_family"])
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
    }
    limits = {"min_caught": min_caught, "max_false_alarms": max_false_alarms}
    settings = RunSettings(
        **options,
        rates=rates or USUAL_RATES,
        report=report,
        out=output_folder(out),
        cache=cache_folder(out, cache),
        command=command or call_text("evaluate", {**options, "fpr": rates, **limits}),
        gate=Gate.of(**limits),
    )

    named = _named(guards)
    classifier = _shared_classifier(named)

    with classifier.in_use():
        test_set = prepare(classifier, data, _known_images(named.values()), settings)

        # First, so that a bad file stops the run before the long work.
        supplied = [test_set.supplied(part, number) for number, part in enumerate(several(adversarial), 1)]

        all_scores = []
        for name, guard in track(named.items(), "Guards", len(named)):
            all_scores.append(measure(name, guard, test_set))

        def score(run: AttackRun) -> None:
            for scores in all_scores:
                scores.add(run, named[scores.name])

        for planned in track(test_set.planned, "Attacks", len(test_set.planned)):
            score(test_set.generate(planned))
        for run in supplied:
            score(run)

        return finish(test_set, all_scores)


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


def _shared_classifier(guards: Mapping[str, Guard]) -> Classifier:
    """The guards' model, reading images as they do. Their witnesses may differ, and are not attacked."""
    first_name = next(iter(guards))
    first = fitted(guards[first_name])
    for name, other in guards.items():
        if name != first_name and not _same_model(first, fitted(other)):
            raise DepthguardError(
                f"{first_name} and {name} guard different models, or differ in preprocessing: run them apart"
            )
        if fitted(other).record.protected != first.record.protected:
            raise DepthguardError(f"{first_name} and {name} protect different classes: run them apart")

    classifier = guards[first_name].classifier.with_witness(None).with_outputs(first.classifier.outputs)
    classifier.preprocessing = first.classifier.preprocessing

    return classifier.with_protected(first.record.protected)


def _same_model(first: FittedGuard, other: FittedGuard) -> bool:
    def identity(model: ModelFacts) -> tuple[Any, ...]:
        given = model.preprocessing
        return model.fingerprint, given.mean, given.std, given.shape, given.bgr, model.outputs.probabilities

    ours = first.record.model
    theirs = other.record.model
    named_outputs = {ours.outputs.name, theirs.outputs.name} - {None}
    if identity(ours) != identity(theirs) or len(named_outputs) > 1:
        return False

    resizes = [guard.classifier.preprocessing.resize for guard in (first, other)]
    if resizes[0] and resizes[1] and not resizes[0].agrees_with(resizes[1]):
        return False

    # A guard of format version 1 has no probes.
    if ours.patterns is not None:
        return answers_alike(other.classifier, ours.patterns)

    return theirs.patterns is None or answers_alike(first.classifier, theirs.patterns)
