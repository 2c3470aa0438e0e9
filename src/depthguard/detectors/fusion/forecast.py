"""How long a fit will take: a little of each kind of work is timed, and scaled up."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from depthguard.cache import Cache
from depthguard.detectors.fusion import evidence, examples, pixel_training
from depthguard.detectors.fusion.examples import Batch
from depthguard.detectors.fusion.groups import backbone, depth, views
from depthguard.detectors.fusion.groups.base import GroupSetup, SignalGroup
from depthguard.detectors.fusion.groups.pixels import Pixels
from depthguard.detectors.fusion.pixel_training import Course, train_network
from depthguard.detectors.fusion.signals import Signals, groups_for
from depthguard.progress import Plan, say, silently

_TRIAL_IMAGES = 16
_TRIAL_STEPS = 8
_TRIAL_RENDERS = 4  # batches of each kind
_VIEWS_TRIED = 7  # about, to choose among them
_CALIBRATION_IMAGES = 0.7  # about, for each fitting image


def announce(
    setup: GroupSetup, groups: Collection[str], kept: Mapping[str, SignalGroup], batches: Sequence[Batch]
) -> Plan:
    """Tell the user, and give the seconds that each stage should take. ``kept`` groups need no fit."""
    with silently():
        plan = _plan(setup, groups, kept, batches)

    total = sum(map(sum, plan.values()))
    if total < 90:
        say("The fit will take a minute or so, or less.")
    else:
        hint = " --effort quick takes about a third of that." if setup.effort >= 1 else ""
        say(f"The fit will take about {total / 60:.0f} minutes, less any work that it has kept.{hint}")

    return plan


def _plan(
    setup: GroupSetup, groups: Collection[str], kept: Mapping[str, SignalGroup], batches: Sequence[Batch]
) -> Plan:
    context = setup.context
    classifier = context.classifier
    sample = context.clean[: max(context.profile.batch_size, _TRIAL_IMAGES)]
    few = replace(context, clean=sample[:_TRIAL_IMAGES], reference=context.reference[:_TRIAL_IMAGES])
    trial = replace(setup, context=few, cache=Cache(None))

    def per_image(work: Callable[..., object]) -> float:
        work(sample[:2].load(classifier.device))  # to warm up
        return _seconds(lambda: [work(x) for x in sample.batches(classifier)]) / len(sample)

    one_pass = per_image(lambda x: classifier(x).cpu())
    kinds = groups_for(classifier)
    groups = [name for name in groups if name not in kept]
    fitted = [*kept.values(), *(kinds[name].fit(trial) for name in groups if name not in ("depth", "pixels"))]

    plan: dict[str, Sequence[float]] = {}
    if "depth" in groups:
        plan[depth.STAGE] = [one_pass * len(context.reference[: depth.MOST_IMAGES])]
    if "views" in groups:
        plan["Choosing views"] = [one_pass * _VIEWS_TRIED * len(context.clean[: views.TRIAL_IMAGES])]
    if "pixels" in groups:
        course = Course.plan(context, setup.effort)
        short = replace(course, images=course.images[:_TRIAL_IMAGES], steps=1)
        fitted.append(Pixels(train_network(context, setup.basis, short)))

        one = _seconds(lambda: train_network(context, setup.basis, short))
        more = _seconds(lambda: train_network(context, setup.basis, replace(short, steps=1 + _TRIAL_STEPS)))
        plan[pixel_training.STAGE] = [max(more - one, 0) / _TRIAL_STEPS * course.steps]

    signals = Signals(setup.basis, fitted)
    one_check = per_image(lambda x: [part.cpu() for part in signals(classifier, x).values()])
    if any(kinds[name] is backbone.Backbone for name in groups):
        plan[backbone.STAGE] = [one_check * len(context.reference[: backbone.MOST_IMAGES])]

    making = _making(trial, batches, one_pass)
    plan[evidence.STAGE] = [
        seconds + one_check * batch.images for seconds, batch in zip(making, batches, strict=True)
    ]
    plan["Calibrating"] = [one_check * _CALIBRATION_IMAGES * len(context.clean)]

    return plan


def _making(trial: GroupSetup, batches: Sequence[Batch], one_pass: float) -> list[float]:
    """The seconds to make each batch. Edits cost by the image, and attacks by the pass."""
    small = examples.clean_batches(trial.context, trial.effort)
    per_image = {}
    per_pass = {}

    for on_files in (False, True):
        edits = [batch for batch in small if batch.kind == "honest" and batch.on_files == on_files]
        per_image[on_files] = _seconds_to_make(edits[:1]) / _TRIAL_IMAGES

        renders = [batch for batch in batches if batch.kind == "render" and batch.on_files == on_files]
        renders = renders[:_TRIAL_RENDERS]
        passes = sum(batch.passes for batch in renders)
        per_pass[on_files] = _seconds_to_make(renders) / passes if renders else one_pass

    return [
        batch.images * per_image[batch.on_files]
        if batch.kind == "honest"
        else batch.passes * per_pass[batch.on_files]
        for batch in batches
    ]


def _seconds_to_make(batches: Sequence[Batch]) -> float:
    return _seconds(lambda: [batch.make() for batch in batches])


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()

    return time.perf_counter() - start
