import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from depthguard import DepthguardError
from depthguard.numerics import conformal

scores = st.lists(st.integers(-5, 5).map(float), min_size=20, max_size=60)  # with many ties
rates = st.floats(0.05, 0.99)


@given(scores, scores, rates)
def test_p_values_and_the_threshold_follow_the_definition(calibration, new, fpr):
    ordered = np.sort(calibration)
    expected = [(1 + sum(c >= score for c in calibration)) / (len(calibration) + 1) for score in new]
    assert conformal.p_values(ordered, np.array(new)).tolist() == expected
    assert [score > conformal.threshold(ordered, fpr) for score in new] == [p <= fpr for p in expected]


@given(scores, rates)
def test_false_alarms_never_exceed_the_rate_among_exchangeable_scores(pool, fpr):
    p = [conformal.p_values(np.sort(np.delete(pool, i)), np.array(pool[i])) for i in range(len(pool))]
    assert np.mean(np.array(p) <= fpr) <= fpr


def test_nan_gets_the_smallest_p_value():
    assert conformal.p_values(np.arange(19.0), np.array([np.nan, np.inf])).tolist() == [0.05, 0.05]


@pytest.mark.parametrize(("fpr", "n"), [(0.5, 1), (0.3, 3), (0.05, 19), (0.03, 33), (0.01, 99), (1e-3, 999)])
def test_a_rate_that_cannot_be_resolved_says_how_many_images_it_needs(fpr, n):
    assert conformal.check_rate(fpr, n) == fpr
    with pytest.raises(DepthguardError, match=f"needs {n} "):
        conformal.check_rate(fpr, n - 1)


@pytest.mark.parametrize("fpr", [0, 1, 5, -0.1, float("nan"), "0.05", None])
def test_what_is_not_a_rate_is_refused(fpr):
    with pytest.raises(DepthguardError, match="between 0 and 1"):
        conformal.check_rate(fpr)
