"""A case's result: rows of plain values, with every share as a percentage."""

from typing import Any

import numpy as np

from depthguard.evaluation.metrics import separation

Row = dict[str, Any]


def row(data: str, setting: str, detector: str, attack: str, **values: Any) -> Row:
    return {"data": data, "setting": setting, "detector": detector, "attack": attack} | values


def separated(clean: np.ndarray, attacked: np.ndarray, threshold: float | None = None) -> Row:
    """An attack with no successes gets counts, and no figures."""
    counts = {"clean": len(clean), "fooled": len(attacked)}
    if not len(attacked):
        return counts
    shares = separation(clean, attacked)
    low, high = shares.pop("intervals")["auroc"]
    shares |= {"auroc_low": low, "auroc_high": high}
    if threshold is not None:
        shares |= {"detected": (attacked > threshold).mean(), "false_alarms": (clean > threshold).mean()}
    return counts | {name: round(100 * float(value), 2) for name, value in shares.items()}
