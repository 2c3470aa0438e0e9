"""Pairing a model with its witness, a second model that means the same by each class, or a backbone."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from depthguard.data.imageset import ImageSet
from depthguard.data.loading import predictions, with_labels
from depthguard.errors import DepthguardError, warn
from depthguard.models.backbones import as_input
from depthguard.models.classifier import Classifier, for_shape
from depthguard.models.fingerprint import fingerprint
from depthguard.models.patterns import answers_alike, pattern_logits
from depthguard.models.precision import for_training
from depthguard.models.preprocessing import Shape
from depthguard.numerics.linear_head import cross_validated_accuracy

_MOST_IMAGES = 500
_LEAST_AGREEMENT = 0.2  # of the way from chance to always; a robust witness is often much less accurate
_FEWEST_IN_CLASS = 5  # images, to tell that a class has another number
_MOSTLY = 2 / 3

_FEWEST_FEATURES = 32  # fewer are more likely the logits of other classes
_SIDES = (56, 84, 112, 168, 224)  # of a backbone's input. Each costs about twice the one before
_LARGEST_USUAL_SIDE = 112  # unless the model's own is larger
_IMAGES_FOR_SIZE = 600
_ACCURACY_TO_SPARE = 0.015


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


def sized_backbone(classifier: Classifier, backbone: Classifier, reference: ImageSet) -> Classifier:
    """At the smallest input size whose linear head is about as accurate as that of any larger one."""
    own_size = backbone.preprocessing.size or reference.shape[1:]
    channels = backbone.input_channels
    if not _takes(backbone, (channels, *own_size)):
        channels = reference.shape[0]

    sides = [side for side in _SIDES if side <= max(_LARGEST_USUAL_SIDE, *reference.shape[1:])]
    shapes = [(channels, side, side) for side in sides if _takes(backbone, (channels, side, side))]
    if len(shapes) < 2 or not len(reference):
        return for_shape(backbone, shapes[-1] if shapes else (channels, *own_size))

    images = with_labels(reference[:_IMAGES_FOR_SIZE], classifier)
    labels = images.y.to(classifier.device)
    n_classes = classifier.profile(images.shape).n_classes

    def accuracy(shape: Shape) -> float:
        description = f"Trying the witness at {shape[1]} px"
        quick = for_training(for_shape(backbone, shape))
        features = images.map(lambda x: quick(as_input(x, shape)), classifier, description)
        return cross_validated_accuracy(features, labels, n_classes)

    accuracies = {shape: accuracy(shape) for shape in shapes}
    enough = max(accuracies.values()) - _ACCURACY_TO_SPARE

    return for_shape(backbone, next(shape for shape in shapes if accuracies[shape] >= enough))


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
