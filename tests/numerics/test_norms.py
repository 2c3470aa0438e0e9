import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq

from depthguard.numerics import norms

vectors = st.lists(st.integers(-20, 20).map(lambda n: n / 10), min_size=6, max_size=6).map(np.array)


def nearest_in_ball(v, norm, radius):
    if np.linalg.norm(v, norm) <= radius:
        return v
    if norm == 1:
        cut = brentq(lambda t: np.maximum(np.abs(v) - t, 0).sum() - radius, -1e-9, 2)
        return np.sign(v) * np.maximum(np.abs(v) - cut, 0)
    return v * radius / np.linalg.norm(v) if norm == 2 else v.clip(-radius, radius)


@pytest.mark.parametrize("norm", [1, 2, math.inf])
@given(vectors, vectors, st.floats(0.01, 8))
def test_each_row_is_projected_onto_its_own_ball(norm, a, b, radius):
    delta = torch.tensor(np.stack([a, b])).float().view(2, 1, 2, 3)
    found = norms.project(delta, norm, torch.tensor([radius, radius / 2])).flatten(1)
    assert np.allclose(
        found, [nearest_in_ball(a, norm, radius), nearest_in_ball(b, norm, radius / 2)], atol=1e-5
    )


@pytest.mark.parametrize("norm", [1, 2, math.inf])
@given(vectors)
def test_a_direction_goes_uphill_and_has_size_one_unless_the_gradient_is_zero(norm, v):
    step = norms.direction(torch.tensor(v).float()[None], norm)[0].numpy()
    assert np.linalg.norm(step, norm) == pytest.approx(float(v.any()))
    assert np.array_equal(np.sign(step), np.sign(v))


def test_rounding_gives_the_floats_that_a_file_gives():
    levels = torch.arange(256) / 255
    assert torch.equal(norms.to_8_bit(levels + 0.49 / 255), levels)
    assert norms.to_8_bit(torch.tensor([-0.1, 1.1])).tolist() == [0, 1]
