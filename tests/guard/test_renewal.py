from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

import depthguard as dg
from depthguard.api.guard import fitted, guard_of
from depthguard.detectors.baselines.softmax import Softmax
from depthguard.guard.fitting import recalibrate
from depthguard.guard.renewal import assess_renewal, check_batch, compare_scores


def concerns(draw_new, n_old=300, fpr=0.05, trials=40):
    rng = np.random.default_rng(0)
    pairs = [(rng.normal(size=n_old), draw_new(rng)) for _ in range(trials)]

    return [compare_scores(np.sort(old), np.sort(new), fpr) for old, new in pairs]


@pytest.mark.parametrize(("n_old", "n_new", "fpr"), [(112, 320, 0.05), (1500, 100, 0.01), (19, 2000, 0.05)])
def test_clean_batches_seldom_raise_a_concern(n_old, n_new, fpr):
    found = concerns(lambda rng: rng.normal(size=n_new), n_old, fpr, trials=200)
    assert found.count(None) >= 194


def test_tied_scores_raise_none():
    assert compare_scores(np.zeros(300), np.zeros(300), 0.05) is None


@pytest.mark.parametrize(("n_old", "fpr"), [(112, 0.05), (300, 0.05), (1500, 0.01)])
def test_twenty_attacks_among_320_are_noticed(n_old, fpr):
    found = concerns(lambda rng: np.r_[rng.normal(size=300), rng.normal(6, size=20)], n_old, fpr)
    assert found.count("contaminated") >= 39


def test_attacks_among_the_highest_clean_scores_are_noticed():
    found = concerns(lambda rng: np.r_[rng.normal(size=300), rng.normal(1.7, 0.15, size=56)])
    assert found.count("contaminated") >= 36


@pytest.mark.parametrize("shift", [-1, 1, 10])
def test_a_shift_either_way_is_called_one(shift):
    assert concerns(lambda rng: rng.normal(shift, size=320)).count("shifted") >= 38


def test_a_slight_shift_in_a_huge_batch_is_let_through():
    assert concerns(lambda rng: rng.normal(0.1, size=50_000), n_old=50_000, trials=1) == [None]


def test_detection_is_that_of_the_two_guards_on_the_attacks(lenet, digits):
    x, y = digits
    guard = dg.Guard(lenet, "softmax").fit(x[:100]).calibrate(x[100:500])
    made = dg.attack(lenet, (x[500:560], y[500:560]), "deepfool")
    attacks = made.x[made.success]

    @dataclass
    class WithAttacks(Softmax):
        def attack_scores(self):
            return torch.from_numpy(guard.check(attacks).score)

    old = replace(fitted(guard), detector=WithAttacks())
    new, labels = recalibrate(old, np.concatenate([x[600:900], attacks]), 0.05, False)
    renewal = assess_renewal(old, new, labels)

    caught = [guard_of(parts).check(attacks).flagged.mean() for parts in (old, new)]
    assert renewal.concern == "contaminated" and caught[1] < caught[0] / 2
    assert renewal.detection == pytest.approx(caught, abs=0.04)
    with pytest.warns(dg.DepthguardWarning, match="attacks.*detection goes from"):
        check_batch(old, new, labels, force=False)
