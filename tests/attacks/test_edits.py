"""Edits by hand."""

import numpy as np
import pytest
import torch

import depthguard as dg
from depthguard.data.hand_edits import EDITS, edit_by_hand
from depthguard.numerics.norms import to_8_bit
from depthguard.numerics.rng import Rng


@pytest.mark.parametrize("shape", [(3, 60, 90), (1, 28, 28), (5, 9, 7)])
@pytest.mark.parametrize("kind", EDITS)
def test_each_kind_gives_another_8_bit_image_of_any_shape_and_repeats(kind, shape):
    x = to_8_bit(torch.rand(shape))
    first, again = (edit_by_hand(x, kind, Rng((1,))) for _ in range(2))

    assert first.shape == shape and torch.equal(first, to_8_bit(first.clamp(0, 1)))
    assert torch.equal(first, again) and not torch.equal(first, x)


def test_the_attacker_keeps_any_edit_that_fools_the_model(lenet, digits):
    data = digits[0][:60], digits[1][:60]
    one, many = (dg.attack(lenet, data, f"edits:steps={steps}") for steps in (1, 12))
    labels = lenet(torch.from_numpy(many.x).permute(0, 3, 1, 2) / 255).argmax(1).numpy()

    assert many.success.sum() > 2 * one.success.sum() > 0
    assert (labels != many.y)[many.success].all() and np.all(many.success >= one.success)
