"""Missed and caught attacks with their perturbations magnified, and clean images that were flagged."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from PIL import Image
from torch import Tensor

from depthguard.evaluation.guard_scores import Example, GuardScores
from depthguard.evaluation.rates import p_values
from depthguard.guard.verdicts import Verdicts

_MOST_EXHIBITS = 6  # of each kind
_SIGNALS_SHOWN = 2
_LARGEST_SIDE = 128


@dataclass(frozen=True)
class Exhibit:
    attack: str | None  # None for a clean image
    truth: int | None
    label: int
    p_value: float
    pictures: dict[str, str]  # caption to URI
    signals: dict[str, float]  # those that moved the score most, against their mean on clean images


def attacks(scores: GuardScores, *, flagged: bool) -> list[Exhibit]:
    """Examples spread evenly over the attacks."""
    found = []
    for name, outcome in scores.outcomes.items():
        for example in outcome.examples:
            assert outcome.positives is not None
            if (p_values(outcome.positives, "either")[example.row] <= scores.advised_rate) == flagged:
                found.append((name, example, outcome.positives))

    chosen = np.linspace(0, len(found) - 1, min(len(found), _MOST_EXHIBITS)).round().astype(int)

    return [_exhibit(*found[index], scores.usual_signals) for index in chosen]


def false_alarms(scores: GuardScores) -> list[Exhibit]:
    return [_exhibit(None, example, scores.cleans[0], {}) for example in scores.flagged_clean]


def _exhibit(attack: str | None, example: Example, verdicts: Verdicts, usual: dict[str, float]) -> Exhibit:
    row = example.row
    moved = {name: float(values[row]) - usual.get(name, 0) for name, values in verdicts.signals.items()}
    largest = sorted(moved, key=lambda name: -abs(moved[name]))[:_SIGNALS_SHOWN]

    return Exhibit(
        attack=attack,
        truth=example.truth,
        label=int(verdicts.label[row]),
        p_value=float(verdicts.p_value[row]),
        pictures=_pictures(example, "attacked" if attack else "clean"),
        signals={name: moved[name] for name in largest},
    )


def _pictures(example: Example, caption: str) -> dict[str, str]:
    if example.original is None:
        return {caption: _uri(example.image)}

    delta = example.image - example.original
    gain = 0.5 / max(float(delta.abs().max()), 1e-4)
    shown_gain = round(gain, 1 if gain < 2 else 0)

    return {
        "clean": _uri(example.original),
        caption: _uri(example.image),
        f"change ×{shown_gain:g}": _uri(0.5 + gain * delta),
    }


def _uri(x: Tensor) -> str:
    pixels = x[0].clamp(0, 1).mul(255).round().byte().permute(1, 2, 0).cpu().numpy()
    picture = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    # Averaging would wipe out a perturbation.
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE), Image.Resampling.NEAREST)

    file = io.BytesIO()
    picture.save(file, "PNG")

    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
