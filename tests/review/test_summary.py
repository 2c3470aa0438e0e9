import numpy as np

from depthguard.review.sources import Placed
from depthguard.review.summary import Summary, Timeline


def test_a_year_in_any_order_is_counted_by_the_week():
    rng = np.random.default_rng(0)
    times = rng.uniform(0, 365 * 86_400, 3000)
    p_values = rng.random(3000)

    summary = Summary(Timeline.of_seconds(), most=5)
    for time, p_value in zip(times, p_values, strict=True):
        summary.add(Placed(position=time, label=0, p_value=p_value, flagged=p_value <= 0.1, fpr=0.1))

    periods = summary.timeline.periods()
    weeks = np.arange(54) * 7 * 86_400
    assert list(periods) == weeks[:-1].tolist()
    assert [count.images for count in periods.values()] == np.histogram(times, weeks)[0].tolist()
    assert sum(count.flagged for count in periods.values()) == (p_values <= 0.1).sum()
    assert summary.p_values == np.histogram(p_values, 20, (0, 1))[0].tolist()
    assert [entry.p_value for entry in summary.shown() if entry.flagged] == np.sort(p_values)[:5].tolist()
