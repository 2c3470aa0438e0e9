"""Holding an exported graph against ``check``, before it is written."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from depthguard.errors import DepthguardError, first_line
from depthguard.export.runtime import Session
from depthguard.export.verdicts import output_names
from depthguard.guard.fitted import FittedGuard
from depthguard.guard.verdicts import Verdicts, join, judge, score_scale
from depthguard.models.patterns import pattern_images
from depthguard.models.preprocessing import Shape
from depthguard.numerics.filters import gaussian_blur
from depthguard.numerics.norms import to_8_bit

# Errors are shares of a score's distance from a typical clean one, plus the clean scores' deviation.
# Depths and quantised models move in steps, so rounding alone gives a few images a far larger error.
_TYPICAL_ERROR = 1e-3
_TYPICAL_ERROR_IN_FEW_BITS = 0.05
_LARGEST_ERROR = 0.25
_MOST = 0.8  # of the images, on which a further output must agree. Rounding may change the rest
_HIGH = 0.9  # as a quantile of the clean scores
_FEWEST_HIGH = 5
_CLOSE_CALL = 0.02  # of the range of an image's logits; within it, rounding may change the label


def trial_images(shape: Shape) -> Tensor:
    """A guard holds no images, so these are made: grids of colours, sharp, blurred and faint."""
    grids = pattern_images(shape)
    blurred = gaussian_blur(grids, max(min(shape[1:]) / 16, 1))
    faint = 0.2 * grids + 0.6 * blurred.flip(0)

    return to_8_bit(torch.cat([grids, blurred, faint]))


def verify(content: bytes, guard: FittedGuard, rate: float, x: Tensor) -> None:
    """Refuse a graph that judges these images otherwise than the guard, together or alone."""
    batches = x.split(guard.classifier.profile(x.shape[1:]).batch_size)
    expected = judge(guard, x, rate)
    logits = torch.cat([guard.classifier(batch) for batch in batches])

    broken = x[:1].clone()
    broken[0, 0, 0, 0] = torch.nan
    together, alone, of_broken = _verdicts(content, [x, x[:1], broken], output_names(guard, rate))

    found = join([together, alone])
    rows = [*range(len(x)), 0]

    same_label = _check_labels(found.label, expected.label[rows], logits[rows])
    _check_scores(found.score[same_label], expected.score[rows][same_label], guard)

    p_values = guard.calibration.p_values(found.score, found.label)
    if not np.array_equal(found.p_value, p_values) or not np.array_equal(found.flagged, p_values <= rate):
        raise _mismatch("its p-values are not those of the calibration")
    for column in ("disputed", "second_label"):
        if (ours := getattr(found, column)) is not None and (
            ours == getattr(expected, column)[rows]
        ).mean() < _MOST:
            raise _mismatch(f"its {column} is another")
    if not of_broken.flagged.all():
        raise _mismatch("it passes an image that holds NaN")


def _verdicts(content: bytes, batches: list[Tensor], names: list[str]) -> list[Verdicts]:
    try:
        session = Session(content)
        runs = [session(batch) for batch in batches]
    except Exception as error:  # the runtime's errors share no other base
        raise DepthguardError(
            f"ONNX Runtime cannot run the exported graph ({first_line(error)[:300]}): upgrade onnxruntime"
        ) from error

    verdicts = []
    for outputs in runs:
        columns: dict[str, Any] = {name: values.numpy() for name, values in zip(names, outputs, strict=True)}
        verdicts.append(Verdicts(**columns))

    return verdicts


def _check_labels(found: np.ndarray, expected: np.ndarray, logits: Tensor) -> np.ndarray:
    """Gives the rows whose labels agree. The others must be close calls."""
    shortfall = logits.amax(1) - logits.gather(1, torch.from_numpy(found)[:, None])[:, 0]
    is_wrong = shortfall > _CLOSE_CALL * (logits.amax(1) - logits.amin(1))
    if is_wrong.any() or not (found == expected).any():
        raise _mismatch("it gives other labels")

    return found == expected


def _check_scores(found: np.ndarray, expected: np.ndarray, guard: FittedGuard) -> None:
    clean_scores = guard.calibration.scores
    differences = np.abs(found.astype(np.float64) - expected)
    scales = score_scale(expected, clean_scores) + clean_scores.std()

    models = filter(None, (guard.classifier, guard.classifier.witness))
    typical = (
        _TYPICAL_ERROR_IN_FEW_BITS if any(model.backend.is_coarse for model in models) else _TYPICAL_ERROR
    )

    # The high scores count apart, since only they may come from a detector's later stages.
    is_close = differences <= typical * scales
    is_high = expected > np.quantile(clean_scores, _HIGH)
    most_are_close = is_close.mean() >= 0.5 and (
        is_high.sum() < _FEWEST_HIGH or is_close[is_high].mean() >= 0.5
    )

    if not most_are_close or not (differences <= _LARGEST_ERROR * scales).all():
        raise _mismatch(f"its scores differ by up to {differences.max():.3g}")


def _mismatch(evidence: str) -> DepthguardError:
    return DepthguardError(
        f"the exported graph does not match the guard ({evidence}), so nothing was written: if the model is "
        "in torch, convert it to ONNX yourself and fit a guard on that file; or else use `depthguard serve`"
    )
