"""Calibration within each predicted class."""

import itertools
import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy.stats import fisher_exact
from torch import nn

import depthguard as dg
from depthguard.adaptive.attackers import own_guard
from depthguard.adaptive.defence import Defence
from depthguard.detectors.base import Detector, Scored
from depthguard.detectors.registry import DETECTORS
from depthguard.guard.calibration import Calibration, uneven_classes

RARE = 2


@dataclass
class Brightness(Detector):
    """Scores the lower half of an image. The model reads only the first row."""

    uses_reference = False

    @classmethod
    def fit(cls, context):
        return cls()

    def score(self, classifier, x):
        return Scored(classifier(x), x[:, 0, 2:].mean((1, 2)))


@pytest.fixture(autouse=True)
def brightness(monkeypatch):
    monkeypatch.setitem(DETECTORS.entries, "brightness", Brightness)


@pytest.fixture(scope="module")
def classifier():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3, bias=False))
    model[1].weight.data = 10 * torch.eye(3, 16)
    return dg.Classifier(model, classes=("a", "b", "rare"))


def draw(count, seed):
    """Images whose rare class, one in ten, is brighter than the others."""
    rng = np.random.default_rng(seed)
    y = rng.choice(3, count, p=(0.45, 0.45, 0.1))
    x = rng.normal(0.4, 0.06, (count, 1, 4, 4))
    x[:, 0, 0] = 0.45
    x[np.arange(count), 0, 0, y] = 0.5
    x[y == RARE, 0, 2:] += 0.05
    return torch.from_numpy(x).float().clamp(0, 1), y


@pytest.fixture
def guard(classifier):
    return dg.Guard(classifier, "brightness", per_class=True).fit(draw(2000, 0))


def calibration_of(scores, labels, fewest):
    order = np.argsort(scores)
    return Calibration(scores[order], 4, labels[order], fewest)


def test_a_rare_class_is_flagged_at_the_promised_rate(classifier, guard):
    x, y = draw(10_000, 1)
    plain = dg.Guard(classifier, "brightness").fit(draw(2000, 0))
    verdicts = plain.check(x)

    assert plain.describe()["uneven"] == [RARE]
    assert (verdicts.score > plain.thresholds[0])[y == RARE].mean() > 0.3
    assert verdicts.flagged[y == RARE].mean() < 0.15 and verdicts.flagged.mean() < 0.06
    for label in range(3):
        assert 0.005 < guard.check(x).flagged[y == label].mean() < 0.11


def test_p_values_are_ranks_within_the_predicted_class(guard):
    clean, fresh = draw(600, 2)[0], draw(300, 3)[0]
    known = guard.calibrate(clean).check(clean)
    verdicts = guard.check(fresh)

    peers = known.label == verdicts.label[:, None]
    expected = (1 + (peers & (known.score >= verdicts.score[:, None])).sum(1)) / (1 + peers.sum(1))
    lowest = guard.describe()["per_class"]["lowest_fpr"]

    assert lowest == 1 / (known.label == RARE).sum()
    assert np.array_equal(verdicts.p_value[expected > lowest], expected[expected > lowest])
    assert np.array_equal(verdicts.flagged, expected <= 0.05)


@pytest.mark.parametrize("sizes", [(20, 9, 4, 3), (20, 10, 1, 0), (9, 10, 11, 12), (3, 3, 3, 3)])
def test_the_promise_is_exact_whichever_image_is_the_new_one(sizes):
    """Exchangeable images are equally likely to be the new one, so leaving each out in turn is a proof."""
    labels = np.repeat(np.arange(4), sizes)

    for seed, shift in itertools.product(range(3), (-2, 0, 2)):
        scores = np.random.default_rng(seed).normal(shift * labels)
        p_values = np.empty(len(labels))
        for row in range(len(labels)):
            others = calibration_of(np.delete(scores, row), np.delete(labels, row), fewest=9)
            p_values[row] = others.p_values(scores[[row]], labels[[row]])[0]

        for rate in np.unique(p_values):
            assert (p_values <= rate).mean() <= rate + 1e-12
        for label in np.flatnonzero(np.array(sizes) > 10):
            assert (p_values[labels == label] <= 0.1).mean() <= 0.1


@pytest.mark.parametrize("fpr", [0.02, 0.05, 0.1, 0.5])
def test_every_class_has_a_threshold_that_agrees_with_its_p_values(fpr):
    labels = np.repeat(np.arange(4), (40, 15, 2, 0))
    calibration = calibration_of(np.random.default_rng(0).normal(labels), labels, fewest=9)
    scores = np.tile(np.r_[calibration.scores, calibration.scores + 1e-9], 4)
    predicted = np.repeat(np.arange(4), len(scores) // 4)

    flagged = calibration.p_values(scores, predicted) <= fpr
    assert np.array_equal(flagged, scores > calibration.thresholds(fpr)[predicted])
    assert set(predicted[flagged]) == {0, 1, 2, 3}


def test_another_rate_uses_the_same_p_values(guard):
    x, _ = draw(4000, 4)
    verdicts = guard.check(x)

    for fpr in (0.002, 0.01, 0.2):
        flagged = guard.check(x, fpr=fpr).flagged
        assert np.array_equal(flagged, verdicts.p_value <= fpr)
        assert 0 < flagged.mean() < 2.5 * fpr

    assert np.array_equal(verdicts.flagged, verdicts.score > guard.thresholds[verdicts.label])
    assert guard.threshold == guard.thresholds[RARE] > guard.thresholds[0]


def test_it_survives_a_save_and_can_be_turned_off_and_on(guard, classifier, tmp_path):
    x, _ = draw(150, 5)
    guard.save(tmp_path / "guard")
    loaded = dg.Guard.load(tmp_path / "guard", classifier)

    assert loaded.per_class and own_guard(loaded).per_class and loaded.describe() == guard.describe()
    assert np.array_equal(loaded.check(x).p_value, guard.check(x).p_value)

    assert len(set(loaded.thresholds[:RARE])) == 2
    assert len(set(loaded.calibrate(x, per_class=False, force=True).thresholds[:RARE])) == 1
    assert loaded.describe()["per_class"] is None
    assert RARE in loaded.calibrate(x, per_class=True).describe()["per_class"]["pooled"]

    with pytest.raises(dg.DepthguardError, match="give True or False"):
        dg.Guard(classifier, per_class="no")


def test_the_adaptive_attack_aims_at_the_threshold_of_the_class_that_it_lands_in(guard):
    x, y = draw(400, 6)
    verdicts = guard.check(x)
    excess = Defence.of(guard).look(x)[1].numpy()
    clear = np.abs(excess) > 0.01
    assert np.array_equal(excess[clear] > 0, (verdicts.flagged | verdicts.disputed)[clear])

    # These pass as the rare class, and must get darker to pass as any other.
    bright = (y == RARE) & ~verdicts.flagged & (verdicts.score > guard.thresholds[:RARE].max() + 0.01)
    attacked = dg.attack_guard(guard, (x[bright], y[bright]), "adaptive:eps=24/255,steps=20")
    assert bright.sum() > 5 and attacked.success.all()


def test_classes_that_are_alike_seldom_seem_uneven():
    rng = np.random.default_rng(0)
    scores = np.arange(300.0)
    found = [uneven_classes(scores, rng.integers(0, 20, 300), 0.05) for _ in range(300)]

    assert sum(map(len, found)) <= 0.01 * 20 * 300


@pytest.mark.parametrize("fpr", [0.01, 0.05])
@pytest.mark.parametrize("size", [25, 100])
def test_a_class_that_scores_high_stays_near_the_rate(fpr, size):
    rng = np.random.default_rng(0)
    shares = []
    for _ in range(100):
        labels = (np.arange(1000) < size).astype(int)
        scores = (rng.normal(size=1000) + 1.5 * labels).astype(np.float32)
        order = scores.argsort()
        scores, labels = scores[order], labels[order]

        uneven = {label: scores[labels == label] for label in uneven_classes(scores, labels, fpr)}
        calibration = Calibration(scores, 2, uneven=uneven)
        new = np.concatenate([scores, rng.normal(1.5, size=1000).astype(np.float32)])
        flagged = calibration.p_values(new, np.ones(2000, int)) <= fpr

        assert np.array_equal(flagged, new > calibration.thresholds(fpr)[1])
        shares.append(flagged[1000:].mean())

    assert np.mean(shares) < 1.5 * max(2 * fpr, 1 / (size + 1))


@pytest.mark.parametrize(
    ("size", "alarms", "uneven"), [(40, 16, True), (4, 1, False), (4000, 350, False), (40, 6, False)]
)
def test_an_uneven_class_differs_both_significantly_and_by_much(size, alarms, uneven):
    labels = np.zeros(9999, int)
    labels[: size - alarms] = 1
    labels[-alarms:] = 1
    table = [[alarms, size - alarms], [499 - alarms, 9500 - size + alarms]]
    significant = fisher_exact(table, "greater").pvalue <= 0.01

    assert uneven == (significant and alarms / size > 0.1)
    assert uneven_classes(np.arange(9999.0), labels, 0.05) == ([1] if uneven else [])


def test_the_commands(cli, lenet_weights, digits, tmp_path):
    np.savez(tmp_path / "holdout.npz", x=digits[0][:700])
    np.savez(tmp_path / "new.npz", x=digits[0][700:1100])
    path = tmp_path / "guard"
    model = ("--model", "zoo:lenet5", "--weights", lenet_weights, "--detector", "softmax")

    status, out, err = cli("fit", *model, "--data", tmp_path / "holdout.npz", "--per-class", "--out", path)
    assert (status, err) == (0, "") and "classes have a threshold of their own" in out
    assert "per class lowest fpr: 0.0" in cli("inspect", path)[1]

    flagged = dg.Guard.load(path).check(digits[0][700:1100]).flagged
    status, out, _ = cli("calibrate", path, "--data", tmp_path / "new.npz")
    assert status == 0 and f"flags {flagged.mean():.1%} of these 400" in out and out.count("by class") == 2

    assert cli("calibrate", path, "--data", tmp_path / "new.npz", "--no-per-class")[0] == 0
    assert json.loads(cli("inspect", path, "--json")[1])["per_class"] is None
