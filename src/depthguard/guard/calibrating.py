"""Scoring the calibration images, for a fit or for a renewal."""

from dataclasses import replace

import torch
from torch import Tensor

from depthguard.data import corruptions
from depthguard.data.imageset import ImageSet
from depthguard.data.reading import as_checked
from depthguard.detectors.base import Detector
from depthguard.errors import DepthguardError, warn
from depthguard.guard.calibration import uneven_classes
from depthguard.guard.fitted import PerClass, Record
from depthguard.guard.scorer import SPARED, WORST_SCORE, Scorer, finite
from depthguard.models.guarded import GuardedModel
from depthguard.numerics import conformal
from depthguard.progress import track

# Enough images are read in several ways to resolve this share of the rate. The threshold is then the
# fifth highest of their scores. Were it the highest, one odd image could let many tagged attacks pass.
_FINER = 1 / 5
_FEWEST_READ_AGAIN = 100


def calibrated(
    record: Record, detector: Detector, classifier: GuardedModel, images: ImageSet, *, per_class: bool
) -> tuple[Record, Tensor]:
    """The record with the scores of these shuffled clean images, and the predicted class of each score."""
    scorer = Scorer(detector, record.disputes.tails if record.disputes else {}, SPARED)
    with classifier.in_use():
        scores, labels, answers, disputes = _scores(scorer, classifier, images)
        several = _read_in_several_ways(scorer, classifier, images, scores, record.fpr)

    broken = int((scores == WORST_SCORE).sum())
    if broken:
        raise DepthguardError(
            f"{broken} clean images score NaN or infinity: check that the model's outputs are finite"
        )
    if (scores == SPARED).all():
        raise DepthguardError("every calibration image is predicted as a protected class: give others too")

    lowest = scores[scores != SPARED].min()
    scores, order = scores.clamp_min(lowest).sort(stable=True)
    labels = labels[order]

    # With protected classes, the false alarms are meant to fall on the classes that attacks lead into.
    uneven = (
        [] if per_class or record.protected else uneven_classes(scores.numpy(), labels.numpy(), record.fpr)
    )
    record = replace(
        record,
        calibration=scores,
        images=record.images | {"calibration": images.ids},
        per_class=PerClass(labels, conformal.images_needed(record.fpr)) if per_class else None,
        uneven={str(label): scores[labels == label] for label in uneven},
        several_readings=several.clamp_min(lowest).sort().values,
    )

    if record.disputes is not None and images.labels is not None:
        is_right = answers == images.labels
        right, wrong = (disputes[rows].sort().values for rows in (is_right, ~is_right))
        record.disputes = replace(record.disputes, right=right, wrong=wrong)
    elif record.disputes is not None and len(record.disputes.right):
        warn("these images have no labels, so `disputed` keeps its old threshold: label them to renew it too")

    return record, labels


def _scores(scorer: Scorer, classifier: GuardedModel, images: ImageSet) -> list[Tensor]:
    """As in a check: the score and class of each file's most suspicious reading, and its first one's answer.

    The last column is that answer's dispute score.
    """
    rows = []
    for batch in as_checked(images, classifier, "Calibrating"):
        scored = scorer.score(classifier, batch.pixels.to(classifier.device))
        scores = finite(scored.score, scored.logits).cpu()
        labels = scored.logits.argmax(1).cpu()
        disputes = scores if scored.dispute is None else finite(scored.dispute, scored.logits).cpu()

        for first, count in zip(batch.firsts.tolist(), batch.counts.tolist(), strict=True):
            worst = first + int(scores[first : first + count].argmax())
            rows.append((scores[worst], labels[worst], labels[first], disputes[first]))

    return [torch.stack(column) for column in zip(*rows, strict=True)]


def _read_in_several_ways(
    scorer: Scorer, classifier: GuardedModel, images: ImageSet, scores: Tensor, fpr: float
) -> Tensor:
    """The highest score of some images: as they are, on their side, and cut out on white and on black.

    Traffic has tagged and transparent files even if the holdout has none, and any reading may be flagged.
    """
    sample = images[: max(conformal.images_needed(_FINER * fpr), _FEWEST_READ_AGAIN)]
    quarters = 1 if images.shape[1] == images.shape[2] else 2

    highest = []
    batches = list(sample.chunks(classifier.profile(images.shape).batch_size))
    for chunk in track(batches, "Calibrating other readings", len(batches)):
        x = chunk.load(classifier.device)
        readings = [x.rot90(quarters, (2, 3)), *(corruptions.cut_out(x, 1.1, ground) for ground in (0, 1))]

        found = [
            scorer.score(classifier, reading.contiguous()).score.detach().float() for reading in readings
        ]
        highest.append(torch.stack(found).nan_to_num(SPARED, SPARED, SPARED).amax(0).cpu())

    return torch.maximum(torch.cat(highest), scores[: len(sample)])
