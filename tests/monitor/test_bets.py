import numpy as np
import pytest

from depthguard.monitor.bets import BETS, Bets
from depthguard.numerics import conformal


def turn_of_alarm(bets, p_values):
    wealth = np.zeros(BETS)
    for turn, p_value in enumerate(p_values, 1):
        wealth = bets.play(wealth, turn, p_value, may_win=True)
        if bets.is_won(wealth):
            return turn

    return None


def test_no_bet_gains_on_average_at_its_honest_share():
    bets = Bets.of((600,), 0.001)
    wealth = np.full(BETS, 3.0)

    won = bets.play(wealth, 4, 0.0, may_win=True)
    lost = bets.play(wealth, 4, 1.0, may_win=True)

    assert bets.honest_shares * won + (1 - bets.honest_shares) * lost == pytest.approx(3 + 1 / 20)


@pytest.mark.parametrize("n_scores", [19, 99, 600])
def test_the_honest_share_allows_for_an_unlucky_calibration(n_scores):
    """Scores are uniform, so the share over a threshold is one minus the threshold."""
    bets = Bets.of((n_scores,), 0.1)
    calibrations = np.sort(np.random.rand(2000, n_scores), 1)
    shares = np.array([1 - conformal.threshold(scores, 0.05) for scores in calibrations])

    assert (shares + 3 * 0.05 > bets.honest_shares[-1]).mean() == pytest.approx(0.1 / 8, abs=0.008)


def test_clients_at_the_limit_of_honesty_are_seldom_marked():
    bets = Bets.of((600,), 0.1)
    low, high = bets.honest_shares[[0, -1]]
    clients = np.random.choice([0.01, 0.05, 1], (200, 200), p=[low, high - low, 1 - high])

    assert np.mean([turn_of_alarm(bets, p_values) is not None for p_values in clients]) <= 0.1 / 4


@pytest.mark.parametrize(("padding", "every", "most"), [(0, 1, 5), (10_000, 1, 14), (0, 5, 120)])
def test_probes_are_found_behind_padding(padding, every, most):
    attack = np.where(np.arange(most) % every == 0, 0.005, 1)

    assert turn_of_alarm(Bets.of((600,), 0.001), [1] * padding + attack.tolist()) is not None


@pytest.mark.parametrize(("every", "is_marked"), [(10, True), (20, False)])
def test_how_thinly_odd_queries_must_be_spread_to_pass(every, is_marked):
    stream = np.where(np.arange(10_000) % every == 0, 0.005, 1)

    assert (turn_of_alarm(Bets.of((600,), 0.001), stream.tolist()) is not None) == is_marked
