from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import depthguard as dg
from depthguard.api.guard import fitted, guard_of
from depthguard.data.batch import Batch, Input
from depthguard.guard.verdicts import Verdicts, merge_readings


@dataclass
class Rounding(dg.Detector):
    """Scores an image by its first pixel, with an error that depends on the batch."""

    def score(self, classifier, x):
        return dg.Scored(classifier(x), x[:, 0, 0, 0] + 3e-5 * (len(x) % 3 - 1))


@pytest.mark.parametrize("per_class", [False, True])
def test_no_verdict_flips_with_the_batch_size(lenet, digits, per_class):
    x = digits[0][:300].transpose(0, 3, 1, 2) / np.float32(255)
    x[:, 0, 0, 0] = np.linspace(0, 1, 300)
    guard = guard_of(replace(fitted(dg.Guard(lenet, "softmax", 0.2).fit(x)), detector=Rounding()))
    guard.calibrate(x * 0.99, per_class=per_class)

    near = np.repeat(x[:1], 13, 0)
    near[:, 0, 0, 0] = guard.thresholds[guard.check(x[:1]).label[0]] + np.arange(-6, 7) * 1e-5
    for size in (1, 2, 3, 13):
        flagged = [guard.check(near[start : start + size]).flagged for start in range(0, 13, size)]
        assert np.concatenate(flagged).tolist() == [False] * 7 + [True] * 6


def test_the_confidence_is_the_models_highest_probability(digit_guard, lenet, digits):
    x = torch.from_numpy(digits[0][1000:1020]).permute(0, 3, 1, 2) / 255
    expected = lenet(x).softmax(1).amax(1)

    assert digit_guard.check(x).confidence == pytest.approx(expected.numpy(), abs=1e-5)


def test_the_worst_reading_is_that_with_the_lowest_p_value():
    score = np.array([9.0, 1, 2, 5, 3, 4])
    p_value = np.array([0.5, 0.1, 0.1, 0.9, 0.2, 0.3])
    readings = Verdicts(np.arange(6), score, p_value, p_value < 0.15, {"a": -score})
    guard = SimpleNamespace(record=SimpleNamespace(several_readings=None, protected=()))

    merged, _ = merge_readings(guard, readings, Batch(score, [Input(3), Input(1), Input(2)]), 0.15)

    assert merged.label.tolist() == [0, 3, 4]
    assert merged.score.tolist() == (-merged.signals["a"]).tolist() == [2, 5, 3]
    assert merged.flagged.tolist() == [True, False, False]
