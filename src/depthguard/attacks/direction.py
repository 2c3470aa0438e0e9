"""Attacks that must lead out of the protected classes.

To such an attacker the protected classes are one class, and the first of them stands for all. So any attack
that leaves that label serves.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from torch import Tensor

from depthguard.data.imageset import ImageSet
from depthguard.data.labels import match_labels
from depthguard.errors import DepthguardError
from depthguard.models.classifier import Classifier
from depthguard.models.guarded import GuardedModel, guarded, is_among


@dataclass(frozen=True)
class MergedModel:
    """A model whose protected classes are one."""

    model: Callable[[Tensor], Tensor]
    classifier: GuardedModel  # the victim

    def __call__(self, x: Tensor) -> Tensor:
        return merged_logits(self.model(x), self.classifier.protected)


def merged_logits(logits: Tensor, protected: Sequence[int]) -> Tensor:
    """The first protected class has the highest logit among them, and the others cannot win."""
    if len(protected) < 2:
        return logits

    merged = logits.clone()
    merged[:, list(protected)] = logits.detach().amin(1, keepdim=True) - 1
    merged[:, protected[0]] = logits[:, list(protected)].amax(1)

    return merged


def merged_labels(y: Tensor, protected: Sequence[int]) -> Tensor:
    return y.masked_fill(is_among(y, protected), protected[0]) if protected else y


def worth_attacking(images: ImageSet, classifier: Classifier) -> ImageSet:
    """Of labelled images, those of the protected classes, or all if there are no such classes."""
    protected = guarded(classifier).protected
    if not protected:
        return images

    chosen = images[is_among(images.y, protected)]
    if not len(chosen):
        raise DepthguardError("none of the images is of a protected class, so none can be attacked: add some")

    return chosen


def class_names(protect: Any) -> list[str]:
    """A user's argument: a class's name or index, or several."""
    if protect is None:
        return []

    is_one = isinstance(protect, str) or not isinstance(protect, Iterable)
    return [str(name) for name in ([protect] if is_one else protect)]


def checked_cutoff(cutoff: Any, protected: Sequence[str]) -> float | None:
    if cutoff is None:
        return None
    if not isinstance(cutoff, Real) or not 0 < float(cutoff) < 1:
        raise DepthguardError(f"cutoff={cutoff!r} is not a probability: give a number between 0 and 1")
    if not protected:
        raise DepthguardError("a cutoff is for the protected classes: name them with --protect (protect=)")

    return float(cutoff)


def protecting(
    classifier: Classifier, names: Sequence[str], cutoff: Any, shape: Sequence[int]
) -> GuardedModel:
    """The classifier, with these classes protected and no others."""
    n_classes = classifier.profile(shape).n_classes
    places = {name: f"the protected class {name!r}" for name in names}
    protected = set(match_labels(places, classifier.classes, n_classes).values()) if names else set()

    if len(protected) == n_classes:
        raise DepthguardError("every class is protected, so no attack is left: name only the forbidden ones")

    return GuardedModel(classifier, None, tuple(sorted(protected)), checked_cutoff(cutoff, names))
