"""Pairing a model with its witness, a second model that means the same by each class, or a backbone."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from depthguard.data.imageset import ImageSet
from depthguard.data.loading import predictions
from depthguard.errors import DepthguardError, warn
from depthguard.models.classifier import Classifier, for_shape
from depthguard.models.fingerprint import fingerprint
from depthguard.models.patterns import answers_alike, pattern_logits
from depthguard.models.preprocessing import Shape

_MOST_IMAGES = 500
_LEAST_AGREEMENT = 0.2  # of the way from chance to always; a robust witness is often much less accurate
_FEWEST_IN_CLASS = 5  # images, to tell that a class has another number
_MOSTLY = 2 / 3

_FEWEST_FEATURES = 32  # fewer are more likely the logits of other classes

# The side of a backbone's input. At 84 px, DINOv2 lost much of what it catches, and at 112 it gained nothing.
_SMALLEST_SIDE = 98
_SHARE_OF_THE_MODELS = 0.75
_PATCH = 14


def paired(classifier: Classifier, witness: Classifier) -> Classifier:
    """The witness as it serves that model: it sees the same pixels, and may take the same normalisation."""
    if witness.device != classifier.device:
        raise DepthguardError(
            f"the witness is on {witness.device} and the model on {classifier.device}: put both on one device"
        )

    preprocessing = witness.preprocessing.normalised_like(classifier.preprocessing)

    return witness.replace(preprocessing=replace(preprocessing, resize=None))


def as_backbone(witness: Classifier) -> Classifier:
    return witness.replace(outputs=replace(witness.outputs, features=True, classes=None))


def is_a_backbone(witness: Classifier, shape: Shape, n_classes: int) -> bool:
    """A hub says so. Another network is one if it gives many unnamed values, and not one for each class."""
    if witness.outputs.features or witness.classes:
        return witness.outputs.features

    own_shape = (witness.preprocessing.channels or shape[0], *(witness.preprocessing.size or shape[1:]))
    with suppress(DepthguardError):
        if witness.profile(own_shape).n_classes == n_classes:
            return False

    with suppress(DepthguardError):
        width = as_backbone(witness).profile(own_shape).n_classes
        return width != n_classes and width >= _FEWEST_FEATURES

    return False


def sized_backbone(backbone: Classifier, models_shape: Shape) -> Classifier:
    """At a small input size if it takes one, and else at its own."""
    own_size = backbone.preprocessing.size or models_shape[1:]
    channels = backbone.input_channels
    if not _takes(backbone, (channels, *own_size)):
        channels = models_shape[0]

    side = max(_PATCH * round(_SHARE_OF_THE_MODELS * max(models_shape[1:]) / _PATCH), _SMALLEST_SIDE)
    is_usable = _takes(backbone, (channels, side, side))

    return for_shape(backbone, (channels, side, side) if is_usable else (channels, *own_size))


def _takes(backbone: Classifier, shape: Shape) -> bool:
    try:
        backbone.profile(shape)
    except DepthguardError:
        return False

    return True


def check_agreement(classifier: Classifier, witness: Classifier, images: ImageSet) -> None:
    """Refuse a witness whose classes are not the model's, by their count, their names or its predictions."""
    n_classes = classifier.profile(images.shape).n_classes
    try:
        n_witnessed = witness.profile(images.shape).n_classes
    except DepthguardError as error:
        raise DepthguardError(f"the witness cannot take the model's images: {error}") from error

    if n_witnessed != n_classes:
        raise DepthguardError(
            f"the witness has {n_witnessed} classes and the model has {n_classes}: "
            "give a witness for the same classes"
        )

    sample = images[:_MOST_IMAGES]
    _check_predictions(predictions(sample, classifier), predictions(sample, witness), n_classes)

    if classifier.classes and witness.classes:
        _check_names(classifier.classes, witness.classes)
    if _is_a_copy(witness, classifier):
        warn("the witness has the model's own weights, so it gives no second opinion: name another model")


def _is_a_copy(witness: Classifier, classifier: Classifier) -> bool:
    if fingerprint(witness.model) != fingerprint(classifier.model):
        return False

    # Models that hide their weights, as frozen ones do, all have one fingerprint.
    shows_weights = any(True for _ in classifier.model.parameters())
    return shows_weights or answers_alike(witness, pattern_logits(classifier))


def _check_predictions(labels: Tensor, witnessed: Tensor, n_classes: int) -> None:
    agreement = float((labels == witnessed).float().mean())
    chance = 1 / n_classes
    if agreement < chance + _LEAST_AGREEMENT * (1 - chance):
        raise DepthguardError(
            f"the witness agrees with the model on {agreement:.0%} of the holdout, where chance is "
            f"{chance:.0%}: check its weights, its mean and std, and the order of its classes"
        )

    # A weak witness may merge one class into another. Only another order displaces that other class too.
    displaced = _displaced_classes(labels, witnessed)
    for label, answer in displaced.items():
        if answer in displaced:
            raise DepthguardError(
                f"where the model sees class {label}, the witness mostly sees class {answer}: "
                "give a witness with the same classes, in the same order"
            )


def _displaced_classes(labels: Tensor, witnessed: Tensor) -> dict[int, int]:
    """The classes of the model that the witness mostly takes for one other class, each with that class."""
    displaced = {}

    for label in labels.unique().tolist():
        answers = torch.bincount(witnessed[labels == label])
        answer = int(answers.argmax())
        if answer != label and int(answers[answer]) >= max(_MOSTLY * int(answers.sum()), _FEWEST_IN_CLASS):
            displaced[label] = answer

    return displaced


def _check_names(names: Sequence[str], witnessed: Sequence[str]) -> None:
    """Hubs spell one class in several ways, so only the same names in another order prove a mistake."""
    ours = [_first_synonym(name) for name in names]
    theirs = [_first_synonym(name) for name in witnessed]
    differing = [label for label in range(len(ours)) if ours[label] != theirs[label]]
    if not differing:
        return

    first = differing[0]
    example = f"class {first} is {names[first]!r} to the model and {witnessed[first]!r} to the witness"
    if sorted(ours) == sorted(theirs):
        raise DepthguardError(f"{example}: give a witness with the same classes, in the same order")

    warn(f"{len(differing)} class names differ ({example}): check that they mean the same")


def _first_synonym(name: str) -> str:
    return name.partition(",")[0].replace("_", " ").strip().casefold()
