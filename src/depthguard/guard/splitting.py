"""Dividing the user's data between the detector and the calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from depthguard.data.duplicates import find_twins, first_of_each_group, sketch
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import with_ids
from depthguard.data.splits import shuffled, with_sources
from depthguard.errors import DepthguardError, warn
from depthguard.numerics.conformal import check_rate, images_needed

_CALIBRATION_SHARE = 0.375
_REFERENCE_SHARE = 0.4  # of the rest, when no reference is given
_FEWEST_TO_FIT = 20
_TOLERATED_OVERLAP = 0.01  # of the holdout: public data sets have a few duplicates
# Some unrelated images pass for near-duplicates. Up to this share, or this number, nothing is done.
_TOLERATED_SHARE = 0.02
_TOLERATED_NUMBER = 3


@dataclass(frozen=True)
class Split:
    reference: ImageSet
    fitting: ImageSet
    calibration: ImageSet


def split_holdout(
    holdout: ImageSet,
    reference: ImageSet | None,
    *,
    needs_reference: bool,
    smallest_reference: int = 0,
    fpr: float,
    seed: int,
) -> Split:
    """The calibration part depends only on the images, the rate and the seed, not on the detector."""
    holdout = shuffled(with_ids(holdout), seed)
    _calibration_size(len(holdout), fpr)  # too few images are refused before any warning about them

    sketches = sketch(holdout)
    distinct = _one_of_each_group(holdout, sketches, images_needed(fpr) + _FEWEST_TO_FIT)

    n_calibration = _calibration_size(len(distinct), fpr)
    calibration = distinct[:n_calibration]
    rest = distinct[n_calibration:]

    if not needs_reference:
        return Split(rest[:0], rest, calibration)

    if reference is not None:
        reference = _apart_from(holdout, shuffled(with_ids(reference), seed))
        reference = _without_twins(sketches, reference)
        if len(reference):
            return Split(reference, rest, calibration)

    n_reference = reference_from_holdout(len(rest))
    if n_reference < smallest_reference:
        n_reference = 0

    return Split(rest[:n_reference], rest[n_reference:], calibration)


def reference_from_holdout(n_images: int) -> int:
    """How many of the images that do not calibrate serve as the reference, when none is given."""
    return round(_REFERENCE_SHARE * n_images)


def distinct_images(images: ImageSet, *, fpr: float, seed: int) -> ImageSet:
    """For a new calibration: shuffled, and with the image of each group that a fit would keep."""
    images = shuffled(with_ids(images), seed)
    return _one_of_each_group(images, sketch(images), images_needed(check_rate(fpr)))


def usable_attacks(parts: Sequence[ImageSet], split: Split) -> ImageSet:
    """The attacks that a detector may learn from: all but those made from calibration images, or twins."""
    known = ImageSet.join([split.calibration, split.fitting, split.reference])
    attacked = ImageSet.join([with_sources(part, known, always=True) for part in parts])

    if len(attacked):
        attacked = attacked[~torch.isin(_nearest_known_sources(attacked, known), split.calibration.ids)]
    if not len(attacked):
        raise DepthguardError(
            "the adversarial data has no successful attack outside the calibration images: "
            "attack more images, or raise the budget"
        )

    return attacked


def _nearest_known_sources(attacked: ImageSet, known: ImageSet) -> Tensor:
    """An attack may name a source that was left out as a near-duplicate. It goes with the one that stayed."""
    sources = attacked.ids.clone()
    is_unknown = ~torch.isin(sources, known.ids)
    if is_unknown.any():
        sources[is_unknown] = with_sources(replace(attacked[is_unknown], sources=None), known).ids

    return sources


def _one_of_each_group(images: ImageSet, sketches: Tensor, fewest: int) -> ImageSet:
    """Near-duplicates score alike. Counted apart, they make a threshold look surer than it is."""
    kept = first_of_each_group(sketches)
    if _is_tolerated(len(images) - len(kept), len(images)):
        return images

    found = f"the {len(images)} images are only {len(kept)} groups of near-duplicates, such as video frames"
    if len(kept) < fewest:
        warn(
            f"{found}; that is too few, so all the images are used, and false alarms on other scenes may far "
            f"exceed the promised rate: give at least {fewest} unrelated images"
        )
        return images

    warn(f"{found}, so one image of each group is used")
    return images[kept]


def _without_twins(holdout_sketches: Tensor, reference: ImageSet) -> ImageSet:
    """An image with a near-duplicate in the reference looks more familiar than a new one will."""
    if not len(reference):
        return reference

    has_twin, is_twin = find_twins(holdout_sketches, sketch(reference))
    if _is_tolerated(int(has_twin.sum()), len(has_twin)):
        return reference

    warn(
        f"{int(is_twin.sum())} reference images are near-duplicates of holdout images, and were left out; "
        "if the model was trained on them, false alarms will exceed the promised rate"
    )
    return reference[~is_twin]


def _is_tolerated(n_alike: int, n_images: int) -> bool:
    return n_alike <= max(_TOLERATED_SHARE * n_images, _TOLERATED_NUMBER)


def _calibration_size(n_images: int, fpr: float) -> int:
    needed = images_needed(fpr)
    if n_images < needed + _FEWEST_TO_FIT:
        raise DepthguardError(
            f"too few images for fpr={fpr:g}: it needs {needed} to calibrate and {_FEWEST_TO_FIT} to fit, "
            f"{needed + _FEWEST_TO_FIT} distinct images in all, and there are {n_images}; "
            "give more, or raise fpr"
        )

    wanted = max(round(_CALIBRATION_SHARE * n_images), needed)
    return min(wanted, n_images - _FEWEST_TO_FIT)


def _apart_from(holdout: ImageSet, reference: ImageSet) -> ImageSet:
    """The reference without the images that are in the holdout too."""
    shared = torch.isin(reference.ids, holdout.ids)
    if shared.sum() > _TOLERATED_OVERLAP * len(holdout):
        warn(
            f"{int(shared.sum())} holdout images are also in the reference, and were left out of it; "
            "if the model was trained on them, false alarms will exceed the promised rate"
        )

    return reference[~shared]
