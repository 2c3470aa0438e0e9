"""Running a detector so that an image which breaks it is never a pass."""

import torch
from torch import Tensor

from depthguard.data.imageset import ImageSet
from depthguard.data.reading import as_checked
from depthguard.detectors.base import Detector, Scored
from depthguard.errors import DepthguardError
from depthguard.guard.protection import Sparing
from depthguard.models.classifier import Classifier

_WORST_SCORE = torch.finfo(torch.float32).max
_SPARED = torch.finfo(torch.float32).min  # until the lowest clean score is known


def finite_scores(scored: Scored) -> Tensor:
    """An image that breaks the model or the detector gets the highest score."""
    usable = scored.score.isfinite() & scored.logits.isfinite().all(1)
    return torch.where(usable, scored.score.detach().float(), _WORST_SCORE)


def calibration_scores(detector: Detector, classifier: Classifier, images: ImageSet) -> tuple[Tensor, Tensor]:
    """The scores of clean images, sorted, and the predicted class of each.

    As in a check, a file counts by its most suspicious reading.
    """
    if classifier.protected:
        detector = Sparing(detector, classifier.protected, _SPARED)

    worst: list[tuple[float, int]] = []
    with classifier.in_use():
        for readings in as_checked(images, classifier, "Calibrating"):
            scored = detector.score(classifier, readings.x)
            rows = zip(finite_scores(scored).tolist(), scored.logits.argmax(1).tolist(), strict=True)

            for row, is_first in zip(rows, readings.is_first, strict=True):
                worst.append(row if is_first else max(worst.pop(), row))

    scores = torch.tensor([score for score, _ in worst], dtype=torch.float32)
    labels = torch.tensor([label for _, label in worst])

    broken = int((scores == _WORST_SCORE).sum())
    if broken:
        raise DepthguardError(
            f"{broken} clean images score NaN or infinity: check that the model's outputs are finite"
        )

    if (scores == _SPARED).all():
        raise DepthguardError("every calibration image is predicted as a protected class: give others too")
    scores = scores.clamp_min(scores[scores != _SPARED].min())

    order = scores.argsort(stable=True)
    return scores[order], labels[order]
