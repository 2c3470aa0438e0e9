"""A guard's facts, for ``describe``, ``inspect`` and the report."""

from typing import Any

from depthguard.detectors.base import Detector
from depthguard.guard.file.stored import checksum
from depthguard.guard.fitted import ModelFacts, Record, calibration_of
from depthguard.numerics import conformal
from depthguard.numerics.likeness import likeness_of


def describe(record: Record, detector: Detector) -> dict[str, Any]:
    """A guard's facts as JSON values. The secret parts are left out."""
    return {
        "detector": record.spec,
        "fpr": record.fpr,
        "seed": record.seed,
        "checksum": checksum(record, detector),
        "images": {part: len(ids) for part, ids in record.images.items()},
        "per_class": record.per_class and _per_class(record),
        "uneven": sorted(map(int, record.uneven)),
        "protected": record.protected_names,
        "cutoff": record.cutoff,
        "disputes": _disputes(record),
        "likeness": None if record.likeness is None else likeness_of(record.likeness.numpy()),
        "model": _model(record.model),
        "witness": record.witness and _model(record.witness),
        "details": detector.describe(),
    }


def _disputes(record: Record) -> dict[str, int] | None:
    """Counts among the calibration images, at the guard's rate. None if it cannot tell."""
    disputes = record.disputes
    if disputes is None or len(disputes.right) < conformal.images_needed(record.fpr):
        return None

    threshold = conformal.threshold(disputes.right.numpy(), record.fpr)
    right, wrong = (int((scores > threshold).sum()) for scores in (disputes.right, disputes.wrong))

    return {"images": len(disputes.right) + len(disputes.wrong), "disputed": right + wrong, "wrong": wrong}


def _per_class(record: Record) -> dict[str, Any]:
    calibration = calibration_of(record)
    pooled = []
    lowest_rate = 0.0

    for label in range(calibration.n_classes):
        group = calibration.group(label)
        lowest_rate = max(lowest_rate, group.lowest_rate)
        if group.is_pooled:
            pooled.append(label)

    return {"pooled": pooled, "lowest_fpr": lowest_rate}


def _model(model: ModelFacts) -> dict[str, Any]:
    return {
        "source": model.source and model.source.name,
        "weights": model.source and model.source.weights,
        "fingerprint": model.fingerprint,
        "classes": model.n_classes,
        "input": list(model.preprocessing.shape),
        "mean": model.preprocessing.mean,
        "std": model.preprocessing.std,
        "bgr": model.preprocessing.bgr,
        "bits": model.preprocessing.bits,
        "resize": model.preprocessing.resize and str(model.preprocessing.resize),
        "output": model.outputs.name,
        "probabilities": model.outputs.probabilities,
        "accuracy": model.accuracy,
    }
