"""The parts that turn fusion's signals into a score."""

from itertools import permutations

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

from depthguard.detectors.fusion.combiner import shapley_values
from depthguard.detectors.fusion.held_out import HeldOut
from depthguard.detectors.fusion.mlp_ensemble import train_ensemble
from depthguard.detectors.fusion.novelty import Novelty
from depthguard.detectors.fusion.training_set import Rows, TrainingSet
from depthguard.numerics.tails import TailProbability


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def test_shapley_values_are_the_mean_gain_over_all_orders():
    rows, usual, columns = torch.randn(5, 4, generator=rng()), torch.ones(4), ([0], [1, 2], [3])

    def function(z):
        return z[:, 0] * z[:, 1] + z[:, 2:].amax(1)

    expected = torch.zeros(3, 5)
    for order in permutations(range(3)):
        z = usual.repeat(5, 1)
        for group in order:
            before = function(z)
            z[:, columns[group]] = rows[:, columns[group]]
            expected[group] += (function(z) - before) / 6
    torch.testing.assert_close(shapley_values(function, rows, usual, [1, 2, 1]), expected)


def test_the_surprise_of_an_exponential_value_is_itself_even_beyond_the_sample():
    surprise = TailProbability.fit(-torch.rand(50_000, generator=rng()).log())
    values = torch.tensor([0.3, 1.0, 3.0, 4.5, 20.0])
    torch.testing.assert_close(surprise(values), values, rtol=0.05, atol=0.02)


def test_surprise_keeps_rising_when_the_values_are_few_and_tied():
    assert (TailProbability.fit(torch.zeros(20))(torch.linspace(-1, 1, 9)).diff() > 0).all()


def test_novelty_is_the_mahalanobis_distance_to_the_neighbours():
    rows, fresh = (torch.randn(300, 3, generator=rng()) @ torch.rand(3, 3, generator=rng(1))).split(280)
    novelty, _ = Novelty.fit(rows, torch.arange(280), torch.ones(3), rng())
    metric = {"VI": np.linalg.inv(np.cov(rows.T) + 0.05 * np.eye(3))}
    search = NearestNeighbors(n_neighbors=10, metric="mahalanobis", metric_params=metric).fit(rows)
    np.testing.assert_allclose(novelty(fresh), np.log(search.kneighbors(fresh)[0].mean(1)), atol=1e-3)


def test_a_row_is_not_made_ordinary_by_its_own_copies():
    rows = torch.cat([torch.randn(100, 2, generator=rng()), torch.full((12, 2), 9.0)])
    _, held_out = Novelty.fit(rows, torch.arange(112).clamp_max(100), torch.ones(2), rng())
    assert held_out[100:].min() > held_out[:100].max()


def test_the_committee_learns_what_no_line_separates():
    x, fresh = torch.randn(900, 2, generator=rng()).split(600)
    committee, _ = train_ensemble(x, x.prod(1) > 0, torch.ones(600), torch.arange(600), rng())
    assert roc_auc_score(fresh.prod(1) > 0, committee(fresh)) > 0.97


def test_held_out_votes_know_nothing_of_their_own_source():
    x, y = torch.randn(200, 30, generator=rng()).repeat(2, 1), (torch.arange(400) % 200) < 100
    committee, votes = train_ensemble(x, y, torch.ones(400), torch.arange(400) % 200, rng())
    assert roc_auc_score(y, committee(x)) > 0.95
    assert abs(roc_auc_score(y, votes) - 0.5) < 0.15


def test_the_summary_pools_small_families_and_leaves_none_out():
    def part(kind, count, *family):
        return Rows(
            kind, torch.zeros(count, 1), torch.arange(count), torch.zeros(count).bool(), frozenset(family)
        )

    parts = [
        part("clean", 200),
        part("render", 30, "iterated"),
        part("render", 6, "flow"),
        part("render", 4, "patch"),
    ]
    scores = torch.cat(
        [torch.arange(200.0), torch.full((30,), 999.0), torch.zeros(6), torch.full((4,), 999.0)]
    )

    held_out = HeldOut.of(TrainingSet({"signal": 1}, parts), scores)

    assert held_out.caught["1%"] == {"iterated": 1.0, "flow + patch": 0.4}
    assert "catches 70%" in held_out.lines()[1] and "flow + patch, at 40%" in held_out.lines()[1]
