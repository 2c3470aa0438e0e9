"""From a reviewer's marks to the images that a detector may learn from."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch

from depthguard.data.batch import Batch
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import stream_batches
from depthguard.data.marks_file import Mark, read_marks
from depthguard.data.splits import with_sources
from depthguard.detectors.base import Feedback
from depthguard.errors import DepthguardError, warn
from depthguard.guard.splitting import Split
from depthguard.models.classifier import Classifier
from depthguard.numerics.noise import image_ids


def open_feedback(tables: Sequence[Path], classifier: Classifier) -> Feedback:
    """In an order that depends only on the images. A file has a row for each reading, all with one id."""
    marks: dict[int, Mark] = {}
    readings: dict[int, ImageSet] = {}

    for mark in chain.from_iterable(map(read_marks, tables)):
        x = _readings(mark, classifier)
        identity = int(image_ids(x[:1]))

        first = marks.setdefault(identity, mark)
        if first.is_attack != mark.is_attack:
            raise DepthguardError(f"{first.place} and {mark.place} give one image two verdicts: keep one")
        readings[identity] = ImageSet.of(x, sources=torch.full((len(x),), identity))

    images = ImageSet.join([readings[identity] for identity in sorted(readings)])
    is_attack = torch.tensor([marks[identity].is_attack for identity in images.ids.tolist()])

    return Feedback(attacks=images[is_attack], honest=images[~is_attack])


def without_marked_attacks(holdout: ImageSet, feedback: Feedback) -> ImageSet:
    is_attack = torch.isin(holdout.ids, feedback.attacks.ids)
    if is_attack.any():
        warn(f"{int(is_attack.sum())} holdout images are marked as attacks, and were left out of it")

    return holdout[~is_attack]


def apart_from_calibration(feedback: Feedback, split: Split) -> Feedback:
    """The mark gives way: a calibration without its false alarms would set the threshold too low."""
    known = ImageSet.join([split.calibration, split.fitting, split.reference])
    marked = ImageSet.join([feedback.attacks, feedback.honest])

    sources = with_sources(replace(marked, sources=None), known).ids
    lost = marked.ids[torch.isin(sources, split.calibration.ids)].unique()
    if len(lost):
        warn(f"{len(lost)} marked images are calibration images, or made from them, and are not learnt from")

    return Feedback(
        *(images[~torch.isin(images.ids, lost)] for images in (feedback.attacks, feedback.honest))
    )


def _readings(mark: Mark, classifier: Classifier) -> torch.Tensor:
    try:
        batch = Batch.join(stream_batches(mark.path, classifier))
    except DepthguardError as error:
        raise DepthguardError(f"{mark.place}: {error}") from error

    if len(batch.inputs) > 1:
        raise DepthguardError(f"{mark.place}: {mark.path} holds several images; mark one file each")

    return batch.pixels.cpu()
