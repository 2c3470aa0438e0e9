"""Pairing a model with its witness, a second model that must mean the same by each class."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from depthguard.data.imageset import ImageSet
from depthguard.data.loading import predictions
from depthguard.errors import DepthguardError, warn
from depthguard.models.classifier import Classifier
from depthguard.models.fingerprint import fingerprint
from depthguard.models.patterns import answers_alike, pattern_logits

_MOST_IMAGES = 500
_LEAST_AGREEMENT = 0.2  # of the way from chance to always; a robust witness is often much less accurate
_FEWEST_IN_CLASS = 5  # images, to tell that a class has another number
_MOSTLY = 2 / 3


def paired(classifier: Classifier, witness: Classifier) -> Classifier:
    """The classifier, carrying the witness. A witness with no normalisation of its own takes the model's."""
    if witness.device != classifier.device:
        raise DepthguardError(
            f"the witness is on {witness.device} and the model on {classifier.device}: put both on one device"
        )

    second = witness.with_witness(None).normalised_like(classifier)
    second.preprocessing = replace(second.preprocessing, resize=None)  # it sees the model's pixels

    return classifier.with_witness(second)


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
