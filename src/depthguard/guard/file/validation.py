"""What a stored record must satisfy, beyond the types of its values."""

import math

import torch
from PIL import Image
from torch import Tensor

from depthguard.guard.file.codec import InvalidValue
from depthguard.guard.fitted import ModelFacts, Record
from depthguard.models.picture_functions import OwnFunction
from depthguard.models.preprocessing import DEPTHS
from depthguard.models.resizing import CentralWindow, Resize


def check_record(record: Record) -> None:
    _require(0 < record.fpr < 1, "guard/fpr is not between 0 and 1")

    scores = record.calibration
    _require(_is_vector(scores, torch.float32), "its calibration is not a list of float32 scores")
    _require(len(scores) > 0, "its calibration is empty")
    _require(scores.isfinite().all(), "its calibration has scores that are NaN or infinite")
    _require((scores[:-1] <= scores[1:]).all(), "its calibration is not sorted")

    _require({"fitting", "calibration"} <= record.images.keys(), "guard/images lacks a part")
    for part, ids in record.images.items():
        _require(_is_vector(ids, torch.int64), f"guard/images/{part} is not a list of 64-bit hashes")

    _check_model(record.model, "guard/model")
    if record.witness is not None:
        _check_model(record.witness, "guard/witness")

    if record.likeness is not None:
        levels = record.likeness
        is_list = _is_vector(levels, torch.float32) and len(levels) > 0
        _require(
            is_list and ((levels >= 0) & (levels <= 1)).all(), "guard/likeness is not a list from 0 to 1"
        )

    for label, own in record.uneven.items():
        is_a_class = label.isdecimal() and len(label) < 10 and int(label) < record.model.n_classes
        is_sorted = _is_sorted(own) and len(own) > 0
        _require(is_a_class and is_sorted and torch.isin(own, scores).all(), "guard/uneven is not valid")

    are_classes = all(0 <= label < record.model.n_classes for label in record.protected)
    _require(are_classes, "guard/protected has a class that the model lacks")

    has_valid_cutoff = record.cutoff is None or (0 < record.cutoff < 1 and bool(record.protected))
    _require(has_valid_cutoff, "guard/cutoff is not valid")

    several = record.several_readings
    _require(
        several is None or (_is_sorted(several) and len(several) > 0), "guard/several_readings is not valid"
    )
    if record.disputes is not None:
        _require(_is_sorted(record.disputes.right), "guard/disputes/right is not a sorted list of scores")
        _require(_is_sorted(record.disputes.wrong), "guard/disputes/wrong is not a sorted list of scores")

    if record.per_class is not None:
        labels = record.per_class.labels
        one_each = _is_vector(labels, torch.int64) and len(labels) == len(scores)
        _require(one_each, "guard/per_class/labels is not one label for each score")

        known = (labels >= 0) & (labels < record.model.n_classes)
        _require(known.all(), "guard/per_class/labels has a class that the model lacks")
        _require(1 <= record.per_class.fewest <= len(scores), "guard/per_class/fewest is out of range")


def _check_model(model: ModelFacts, place: str) -> None:
    _require(model.n_classes >= 2, f"{place}/n_classes is under 2")
    _require(not model.classes or len(model.classes) == model.n_classes, f"{place}/classes has another count")

    preprocessing = model.preprocessing
    sides = [preprocessing.channels or 0, *(preprocessing.size or [0])]
    _require(min(sides) >= 1, f"{place}/preprocessing has no valid input shape")
    _require(_is_valid(preprocessing.resize), f"{place}/preprocessing has no valid resize")

    finite_mean = all(math.isfinite(value) for value in preprocessing.mean or ())
    positive_std = all(0 < value < math.inf for value in preprocessing.std or ())
    _require(finite_mean and positive_std, f"{place}/preprocessing has no valid normalisation")
    _require(preprocessing.bits in (None, *DEPTHS), f"{place}/preprocessing has no valid bits")

    if model.patterns is not None:
        is_table = model.patterns.shape[1:] == (model.n_classes,) and model.patterns.dtype == torch.float32
        _require(is_table and len(model.patterns) > 0, f"{place}/probes is not a table of float32 logits")
        _require(model.patterns.isfinite().all(), f"{place}/probes has logits that are NaN or infinite")


def _is_valid(resize: Resize | None) -> bool:
    if isinstance(resize, CentralWindow):
        keeps_some = resize.share is None or resize.share > 0
        return keeps_some and resize.interpolation.upper() in Image.Resampling.__members__
    if isinstance(resize, OwnFunction):
        return bool(resize.patterns) and all(pattern.ndim == 3 for pattern in resize.patterns)

    return True


def _is_sorted(scores: Tensor) -> bool:
    return _is_vector(scores, torch.float32) and bool((scores[:-1] <= scores[1:]).all())


def _is_vector(values: Tensor, dtype: torch.dtype) -> bool:
    return values.ndim == 1 and values.dtype == dtype


def _require(condition: bool | Tensor, otherwise: str) -> None:
    if not condition:
        raise InvalidValue(otherwise)
