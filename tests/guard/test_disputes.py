"""The second verdict, and the second label."""

import numpy as np
import pytest

import depthguard as dg

FPR = 0.1


def part(digits, start, stop):
    return digits[0][start:stop], digits[1][start:stop]


@pytest.fixture(scope="module", params=["softmax", "fusion:effort=quick"])
def guard(request, lenet, digits):
    return dg.Guard(lenet, request.param, fpr=FPR).fit(part(digits, 0, 700))


def test_it_disputes_few_right_answers_and_most_wrong_ones(guard, digits):
    x, y = part(digits, 700, 2000)
    verdicts = guard.check(x)
    is_right = verdicts.label == y

    # Three deviations, for 260 calibration images and 1,300 tested ones.
    assert verdicts.disputed[is_right].mean() == pytest.approx(FPR, abs=0.06)
    assert verdicts.disputed[~is_right].mean() > 0.6
    assert np.array_equal(verdicts.disputed, verdicts.dispute_p_value <= FPR)


def test_the_p_value_is_a_rank_among_the_right_answers_of_the_calibration(guard, digits, tmp_path):
    x, y = part(digits, 700, 1100)
    guard.save(tmp_path / "guard")
    renewed = dg.Guard.load(tmp_path / "guard").calibrate((x, y), force=True)

    verdicts = renewed.check(x)
    ranks = np.sort(verdicts.dispute_p_value[verdicts.label == y]) * ((verdicts.label == y).sum() + 1)

    assert np.abs(ranks[:100] - np.arange(2, 102)).max() <= 1.01


def test_the_second_label_undoes_an_attack_that_just_crosses_the_boundary(guard, lenet, digits):
    attacked = dg.attack(lenet, part(digits, 700, 800), "deepfool")
    verdicts = guard.check(attacked.x[attacked.success])

    assert verdicts.disputed.mean() > 0.9
    assert (verdicts.second_label == attacked.y[attacked.success]).mean() > 0.7


def test_an_evasion_gets_past_both_verdicts(guard, digits):
    attacked = dg.attack_guard(guard, part(digits, 700, 708), "adaptive:eps=0.4,steps=30,method=penalty")
    verdicts = guard.check(attacked.x[attacked.success])

    assert len(verdicts) and not (verdicts.flagged | verdicts.disputed).any()


def test_without_labels_it_is_empty_and_the_flags_are_the_same(lenet, digits):
    labelled, unlabelled = (
        dg.Guard(lenet, "softmax").fit(data).check(digits[0][700:800])
        for data in (part(digits, 0, 300), digits[0][:300])
    )

    assert unlabelled.disputed is unlabelled.dispute_p_value is None
    assert np.array_equal(unlabelled.p_value, labelled.p_value)


def test_a_fit_says_what_share_it_will_dispute(cli, lenet_weights, digits, tmp_path):
    x, y = part(digits, 0, 400)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    model = ["--model", "zoo:lenet5", "--weights", lenet_weights, "--detector", "softmax"]

    _, printed, _ = cli("fit", *model, "--data", tmp_path / "data.npz", "--out", tmp_path / "guard")
    counts = dg.Guard.load(tmp_path / "guard").describe()["disputes"]

    assert 0 < counts["wrong"] < counts["disputed"] < counts["images"] == 150
    assert f"{counts['disputed'] / 150:.1%}" in printed
