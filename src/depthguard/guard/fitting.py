"""Fitting a detector on one part of the user's images, and calibrating it on another."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from depthguard.attacks.direction import protecting
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import open_adversarial, open_images, predictions, with_ids, with_labels
from depthguard.data.splits import shuffled
from depthguard.detectors.base import Detector, Feedback, FitContext
from depthguard.detectors.registry import parse_detector
from depthguard.errors import DepthguardError, warn
from depthguard.guard import refit
from depthguard.guard.calibrating import calibrated
from depthguard.guard.coverage import warn_of_few_classes
from depthguard.guard.feedback import apart_from_calibration, open_feedback, without_marked_attacks
from depthguard.guard.file.stored import StoredGuard
from depthguard.guard.fitted import Disputes, FittedGuard, ModelFacts, Record
from depthguard.guard.scorer import fit_tails
from depthguard.guard.splitting import Split, distinct_images, split_holdout, usable_attacks
from depthguard.guard.witness import as_backbone, check_agreement, is_a_backbone, paired, sized_backbone
from depthguard.models.classifier import Classifier, for_shape
from depthguard.models.guarded import GuardedModel
from depthguard.models.stand_ins import SAMPLE_SIZE, check_gradient_source, stand_in_for, with_stand_in
from depthguard.numerics import conformal
from depthguard.numerics.likeness import grouping_levels
from depthguard.numerics.noise import derive_key
from depthguard.numerics.phases import signature_bits
from depthguard.progress import say

_LEAST_ACCURACY = 0.35  # of the way from chance to perfect

_IMAGES_FOR_LIKENESS = 2000
_SIGNATURE_KEY = 0  # similarities are spread alike under every key


@dataclass(frozen=True)
class FitSettings:
    spec: str
    fpr: float
    seed: int
    per_class: bool
    witness: Classifier | None
    protect: list[str]
    cutoff: float | None
    withheld: frozenset[str]
    cache: Path | None
    feedback: list[Path]
    like: StoredGuard | None


def fit_guard(
    classifier: Classifier, settings: FitSettings, holdout: Any, reference: Any, adversarial: Any
) -> FittedGuard:
    kind, options = parse_detector(settings.spec)
    if settings.feedback and not kind.uses_feedback:
        raise DepthguardError(
            f"{settings.spec} cannot learn from marks: use fusion, or leave the feedback out"
        )

    with classifier.in_use():
        images = with_ids(open_images(holdout, classifier))

    preprocessing = classifier.preprocessing.for_shape(images.shape)
    resize = preprocessing.resize and preprocessing.resize.remembering_pixels()
    classifier = classifier.replace(preprocessing=replace(preprocessing, resize=resize))

    model = protecting(classifier, settings.protect, settings.cutoff, images.shape)
    model = model.replace(witness=_witness_if_used(model, kind, settings))

    with model.in_use():
        feedback = open_feedback(settings.feedback, model) if settings.feedback else None
        images = without_marked_attacks(images, feedback) if feedback else images
        split = _split(images, reference, model, kind, settings)
        earlier = _earlier_guard(model, split, kind, settings)
        split = refit.apart_from(earlier.record, split) if earlier else split
        feedback = feedback and apart_from_calibration(feedback, split)

        # What may be wrong with the models shows before the long work.
        predicted = predictions(split.calibration, model)
        facts = _model_facts(model, split.calibration, predicted)
        _warn_of_low_accuracy(facts)
        warn_of_few_classes(split.calibration, predicted, model)
        check_gradient_source(model, split.fitting[:SAMPLE_SIZE].batches(model))
        model, witness_facts = _with_witness_settled(model, split, earlier)

        attacked = _users_attacks(adversarial, model, kind, split, settings)
        detector = kind.fit(_context(model, split, attacked, feedback, earlier, settings), **options)
        disputes = Disputes(fit_tails(detector, model, split.fitting), torch.empty(0), torch.empty(0))

    ids = {part: members.ids for part, members in vars(split).items()}
    if attacked is not None:
        ids["adversarial"] = attacked.ids.unique()
    if feedback is not None:
        ids["feedback"] = torch.cat([feedback.attacks.ids, feedback.honest.ids]).unique()
    if earlier is not None:
        known_before = refit.learnt_from(earlier.record)
        ids["earlier"] = known_before[~torch.isin(known_before, torch.cat(list(ids.values())))]

    record = Record(
        settings.spec,
        settings.fpr,
        settings.seed,
        facts,
        calibration=torch.empty(0),
        images=ids,
        witness=witness_facts,
        likeness=measure_likeness(images, settings.seed),
        protected=model.protected,
        cutoff=model.cutoff,
        disputes=disputes,
    )
    record, _ = calibrated(record, detector, model, split.calibration, per_class=settings.per_class)

    return FittedGuard(model, detector, record)


def recalibrate(guard: FittedGuard, data: Any, fpr: float, per_class: bool) -> tuple[FittedGuard, Tensor]:
    """The same detector, calibrated on those of the images that it has not learnt from.

    Also gives the predicted class of each of the new calibration scores.
    """
    record = guard.record
    given = with_ids(open_images(data, guard.classifier))
    images = distinct_images(given, fpr=fpr, seed=record.seed)

    used = torch.isin(images.ids, refit.learnt_from(record))
    if used.any():
        warn(f"{int(used.sum())} of these images fitted the detector, and were left out of the calibration")
    images = images[~used]

    fpr = conformal.check_rate(fpr, len(images))
    record = replace(record, fpr=fpr, likeness=measure_likeness(given, record.seed))
    record, labels = calibrated(record, guard.detector, guard.classifier, images, per_class=per_class)

    return replace(guard, record=record), labels


def _witness_if_used(model: Classifier, kind: type[Detector], settings: FitSettings) -> Classifier | None:
    if settings.witness is None:
        return None
    if not kind.uses_witness:
        warn(f"{settings.spec} asks for no second opinion, so the witness is not used")
        return None

    witness = paired(model, settings.witness)
    shape = model.preprocessing.shape

    if is_a_backbone(witness, shape, model.profile(shape).n_classes):
        return as_backbone(witness)

    return for_shape(witness, shape)


def _with_witness_settled(
    model: GuardedModel, split: Split, earlier: StoredGuard | None
) -> tuple[GuardedModel, ModelFacts | None]:
    """A backbone gets its size, and a witness with a head must have the model's classes."""
    witness = model.witness
    if witness is None:
        return model, None

    if not witness.outputs.features:
        check_agreement(model, witness, split.fitting)
        return model, _model_facts(witness, split.calibration, predictions(split.calibration, witness))

    if earlier is not None and earlier.record.witness is not None:
        backbone = for_shape(witness, earlier.record.witness.preprocessing.shape)
    else:
        backbone = sized_backbone(witness, model.preprocessing.shape)

    return model.replace(witness=backbone), ModelFacts.of(backbone, accuracy=None)


def _split(
    holdout: ImageSet, reference: Any, classifier: Classifier, kind: type[Detector], settings: FitSettings
) -> Split:
    return split_holdout(
        holdout,
        None if reference is None else open_images(reference, classifier),
        needs_reference=kind.uses_reference,
        smallest_reference=kind.fewest_per_class * classifier.profile(holdout.shape).n_classes,
        fpr=settings.fpr,
        seed=settings.seed,
    )


def _earlier_guard(
    classifier: GuardedModel, split: Split, kind: type[Detector], settings: FitSettings
) -> StoredGuard | None:
    if settings.like is None or not kind.uses_earlier or settings.withheld:
        return None

    obstacle = refit.obstacle(settings.like.record, classifier, split, settings.spec, settings.seed)
    if obstacle:
        say(f"Nothing is taken over from {settings.like.path}, as {obstacle}.")

    return None if obstacle else settings.like


def _users_attacks(
    adversarial: Any, classifier: Classifier, kind: type[Detector], split: Split, settings: FitSettings
) -> ImageSet | None:
    if adversarial is None:
        return None

    if not kind.uses_attacks:
        warn(f"{settings.spec} learns from clean images only, so the adversarial data is not used")
        return None

    parts = adversarial if isinstance(adversarial, list) else [adversarial]
    opened = [open_adversarial(part, classifier) for part in parts]
    return usable_attacks(opened, split) if opened else None


def _context(
    classifier: GuardedModel,
    split: Split,
    attacked: ImageSet | None,
    feedback: Feedback | None,
    earlier: StoredGuard | None,
    settings: FitSettings,
) -> FitContext:
    if settings.cache is not None:
        _make_cache(settings.cache)

    return FitContext(
        with_stand_in(classifier, None),
        clean=with_labels(split.fitting, classifier),
        reference=with_labels(split.reference, classifier) if len(split.reference) else split.reference,
        adversarial=attacked,
        # The key depends on the images too, so the default seed does not give a guard's secrets away.
        key=derive_key(settings.seed, int(split.fitting.ids.sum())),
        fpr=settings.fpr,
        feedback=feedback,
        earlier=earlier.detector(classifier.device) if earlier else None,
        withheld=settings.withheld,
        cache=settings.cache,
        stand_in=stand_in_for(classifier, split.fitting[:1].load(classifier.device)),
    )


def _make_cache(folder: Path) -> None:
    """Private, since it may come to hold the user's images and the guard's secrets."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise DepthguardError(
            f"cannot use {folder} as the cache ({error.strerror}): give a folder"
        ) from error


def _model_facts(classifier: Classifier, images: ImageSet, predicted: Tensor) -> ModelFacts:
    accuracy = None if images.labels is None else float((predicted == images.labels).float().mean())

    return ModelFacts.of(classifier, accuracy)


def _warn_of_low_accuracy(model: ModelFacts) -> None:
    chance = 1 / model.n_classes

    if model.accuracy is not None and model.accuracy < chance + _LEAST_ACCURACY * (1 - chance):
        warn(
            f"the model's accuracy on the holdout is {model.accuracy:.1%}, where chance is {chance:.1%}: "
            "check the weights, the labels, and that mean and std are applied exactly once"
        )


def measure_likeness(images: ImageSet, seed: int) -> Tensor:
    """What a monitor needs to know of clean images. These still hold any near-duplicates, as traffic will."""
    sample = shuffled(images, seed)[:_IMAGES_FOR_LIKENESS]
    signatures = [signature_bits(chunk.load(), _SIGNATURE_KEY) for chunk in sample.chunks(64)]

    return torch.from_numpy(grouping_levels(np.concatenate(signatures)))
