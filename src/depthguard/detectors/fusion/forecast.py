"""How long a fit will take: a little of each kind of work is timed, and scaled up."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from depthguard.detectors.fusion import pixel_training, training_set, witness_training
from depthguard.detectors.fusion.examples import Batch
from depthguard.detectors.fusion.groups import backbone, depth
from depthguard.detectors.fusion.groups.base import SignalGroup
from depthguard.detectors.fusion.setup import Setup
from depthguard.detectors.fusion.signals import Signals, groups_for
from depthguard.models.backbones import as_input
from depthguard.progress import Plan, say, seconds, silently

_TRIAL_IMAGES = 16
_TRIAL_STEPS = 8
_TRIAL_EFFORT = 1e-3

# All of these are rough.
_OVERHEAD = 1.5  # of an attack, over its passes through the model
_TRAINING_PASSES = 7  # of the witness, for each image of a step
_ATTACK_PASSES = 3  # of the model, likewise
_CALIBRATION_IMAGES = 1.2  # for each fitting image


def announce(
    setup: Setup, groups: Collection[str], kept: Mapping[str, SignalGroup], batches: Sequence[Batch]
) -> Plan:
    """Tell the user, and give the seconds that each stage should take. ``kept`` groups need no fit."""
    with silently():
        plan = _plan(setup, groups, kept, batches)

    total = sum(map(sum, plan.values()))
    if total < 90:
        say("The fit will take a minute or so, or less.")
    else:
        hint = " --effort quick takes under half of that." if setup.effort >= 1 else ""
        say(f"The fit will take about {total / 60:.0f} minutes, less any work that it has kept.{hint}")

    return plan


def _plan(
    setup: Setup, groups: Collection[str], kept: Mapping[str, SignalGroup], batches: Sequence[Batch]
) -> Plan:
    context = setup.context
    trial = replace(setup.on_few_images(_TRIAL_IMAGES), effort=_TRIAL_EFFORT)
    sample = context.clean[: max(context.profile.batch_size, _TRIAL_IMAGES)]

    def per_image(work: Callable[[Tensor], object]) -> float:
        work(sample[:2].load(context.classifier.device))  # to warm up
        return seconds(lambda: [work(x) for x in sample.batches(context.classifier)]) / len(sample)

    one_pass = per_image(lambda x: setup.model(x).cpu())
    kinds = groups_for(context.classifier)
    to_fit = [name for name in groups if name not in kept]
    fitted = [*kept.values(), *(kinds[name].fit(trial) for name in to_fit if name != "depth")]

    plan: dict[str, Sequence[float]] = {}
    if "depth" in to_fit:
        plan[depth.STAGE] = [one_pass * len(context.reference[: depth.MOST_IMAGES])]
    if "pixels" in to_fit:
        one, more = (seconds(partial(pixel_training.train_network, trial, n)) for n in (1, 1 + _TRIAL_STEPS))
        plan[pixel_training.STAGE] = [
            max(more - one, 0) / _TRIAL_STEPS * pixel_training.training_steps(setup)
        ]
    if any(kinds[name] is backbone.Backbone for name in to_fit):
        witness = setup.model.witness
        assert witness is not None
        images = context.reference[: backbone.MOST_IMAGES]
        its_pass = per_image(lambda x: witness(as_input(x, witness.preprocessing.shape)).cpu())
        one_step = witness_training.BATCH * (_TRAINING_PASSES * its_pass + _ATTACK_PASSES * one_pass)

        plan[backbone.STAGE] = [its_pass * len(images)]
        plan[witness_training.STAGE] = [one_step * witness_training.training_steps(setup, images)]

    signals = Signals(setup.basis, fitted)
    one_example = per_image(lambda x: [part.cpu() for part in signals(setup.model, x).values()])
    one_check = per_image(lambda x: [part.cpu() for part in signals(context.classifier, x).values()])

    plan[training_set.STAGE] = [
        _OVERHEAD * one_pass * one.passes + one_example * one.images for one in batches
    ]
    plan["Calibrating"] = [one_check * _CALIBRATION_IMAGES * len(context.clean)]

    return plan
