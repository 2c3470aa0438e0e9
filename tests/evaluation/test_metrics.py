import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from depthguard.evaluation import metrics

# Few distinct values, so that ties are common.
scores = st.lists(st.integers(-6, 6) | st.floats(-9, 9, width=32), min_size=1, max_size=60).map(np.float32)


@given(scores, scores)
def test_metrics_match_scikit_learn(clean, attacked):
    truth, both = np.arange(len(clean) + len(attacked)) >= len(clean), np.concatenate([clean, attacked])
    fpr, tpr, _ = roc_curve(truth, both, drop_intermediate=False)
    balanced = np.where(truth, 1 / len(attacked), 1 / len(clean))
    expected = {
        "auroc": roc_auc_score(truth, both),
        "aupr": average_precision_score(truth, both, sample_weight=balanced),
        "fpr_at_95_tpr": fpr[tpr >= 0.95][0],
        "tnr_at_90_tpr": 1 - fpr[tpr >= 0.90][0],
        "tnr_at_99_tpr": 1 - fpr[tpr >= 0.99][0],
        "best_accuracy": ((tpr + 1 - fpr) / 2).max(),
    }
    found = metrics.separation(clean, attacked)
    assert found.pop("intervals").keys() == expected.keys()
    assert found == pytest.approx(expected)
    assert np.trapezoid(*metrics.roc(clean, attacked)[::-1]) == pytest.approx(expected["auroc"])


def test_auroc_is_not_folded():
    assert metrics.auroc(np.array([2.0, 3.0]), np.array([0.0, 1.0])) == 0


def test_interval_matches_resampling_the_images():
    rng = np.random.default_rng(0)
    clean, attacked = rng.normal(0, 1, 200), rng.normal(1, 1, 60)

    def area(a, b, axis):
        return stats.mannwhitneyu(b, a, axis=axis).statistic / (200 * 60)

    expected = stats.bootstrap(
        (clean, attacked), area, n_resamples=2000, method="percentile", random_state=rng
    )
    found = metrics.separation(clean, attacked)["intervals"]["auroc"]
    assert found == pytest.approx(tuple(expected.confidence_interval), abs=0.012)


@pytest.mark.parametrize("count", [0, 1, 17, 40])
def test_share_has_the_exact_interval(count):
    assert metrics.share(count, 40)["interval"] == pytest.approx(stats.binomtest(count, 40).proportion_ci())


def test_share_of_nothing_has_no_rate():
    assert metrics.share(0, 0)["rate"] is None
