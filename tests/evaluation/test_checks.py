"""Each fault is planted in a real run, and must come out as a finding."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

import depthguard as dg
from depthguard.data.loading import open_images
from depthguard.evaluation import checks, guard_scores, metrics

BARE = {"suite": "none", "adaptive": False, "report": False}


def levels(results):
    return {finding["title"]: finding["level"] for finding in results["findings"]}


def rows(digits, start, stop):
    return digits[0][start:stop], digits[1][start:stop]


@pytest.mark.parametrize(("seeds", "leaks"), [((1, 2), True), ((1, 1), False)])
def test_two_draws_of_halfspaces_are_caught(lenet, digits, seeds, leaks):
    """As in HAMPER's published code: each call draws its own halfspaces, and a regression learns the mark."""

    def logits(images):
        return lenet(open_images(images, lenet).load()).numpy()

    reference, clean = rows(digits, 0, 500), digits[0][500:700]
    draws = [dg.HalfspaceMassDepth(100, seed=seed).fit(logits(reference), reference[1]) for seed in seeds]
    attacked = dg.attack(lenet, clean, "fgsm:eps=2/255").x
    depths = [draws[1].depth(logits(clean)), draws[0].depth(logits(attacked))]
    regression = LinearRegression().fit(np.concatenate(depths), np.repeat([0, 1], 200))

    class Leaky(dg.Guard):
        def check(self, images, **options):
            draws.append(draw := draws.pop(0))
            return replace(
                super().check(images, **options), score=regression.predict(draw.depth(logits(images)))
            )

    results = dg.evaluate(Leaky(lenet, "softmax").fit(reference), rows(digits, 1000, 1100), **BARE)
    guard = results["guards"]["softmax"]
    if leaks:
        assert abs(guard["clean_against_clean_auroc"] - 0.5) > 0.3
        assert levels(results)["Clean against clean is not 50"] == "failure"
        assert guard["verdict"][0].startswith("A self-check failed")
    else:
        assert guard["clean_against_clean_auroc"] == pytest.approx(0.5, abs=0.005)
        assert levels(results)["Clean against clean is 50"] == "ok"


def test_scores_that_jitter_are_caught():
    first, jitter = np.random.default_rng(0).normal(size=(2, 1000))
    assert checks.clean_against_clean(first, first + 0.3 * jitter, "g").title == "Scores do not repeat"


def test_images_that_fitted_the_guard_are_left_out(digit_guard, lenet, digits):
    mixed = rows(digits, 570, 650)
    results = dg.evaluate(digit_guard, mixed, adversarial=dg.attack(lenet, mixed, "fgsm:eps=0.3"), **BARE)
    overlaps = [f for f in results["findings"] if "overlap" in f["title"]]
    assert [f["level"] for f in overlaps] == ["warning", "warning"]
    assert overlaps[0]["text"].startswith("30 of 80 test images")
    assert results["images"]["clean"] == 50 >= results["attacks"]["adversarial 1"]["success"]["of"]


def test_testing_on_the_holdout_fails(digit_guard, digits):
    assert (
        levels(dg.evaluate(digit_guard, rows(digits, 0, 60), **BARE))["Test images overlap the guard's own"]
        == "failure"
    )


def test_images_unlike_the_calibration_break_the_promise(digit_guard, digits):
    x, y = rows(digits, 1000, 1100)
    noisy = np.maximum(x, np.random.default_rng(0).integers(0, 160, x.shape, np.uint8))
    found = levels(dg.evaluate(digit_guard, (noisy, y), **BARE | {"suite": "bare"}))
    assert found["False alarms exceed the promise"] == "failure"
    assert found["Harmless changes raise false alarms"] == "warning"


def test_a_kept_promise_is_rarely_called_broken():
    """With few calibration images the rate scatters far more than a binomial test allows."""
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(300):
        threshold = np.sort(rng.random(99))[-5]
        flagged = metrics.share(rng.binomial(3000, 1 - threshold), 3000)
        alarms += checks.false_alarms(flagged, 0.05, 99, "g").level == "failure"
    assert alarms <= 8


def test_wrong_labels_are_caught(digit_guard, digits):
    x, y = rows(digits, 1000, 1040)
    assert (
        levels(dg.evaluate(digit_guard, (x, (y + 1) % 10), **BARE))["The model is near chance"] == "failure"
    )


def test_an_inverted_score_is_said(lenet, digits):
    guard = dg.Guard(lenet, "softmax").fit(rows(digits, 0, 200))
    results = dg.evaluate(guard, rows(digits, 1000, 1060), attacks="pgd:eps=0.5", **BARE)
    assert levels(results)["Some attacks look cleaner than clean images"] == "warning"


def test_a_failed_adaptive_attack_is_not_sold_as_robustness(digit_guard, digits, monkeypatch, tmp_path):
    attacker = {"evaded": [0.0, 0.05], "price": 8.0, "price_is_lower_bound": True}
    norms = {"inf": {"budgets": [0.5, 1.0], "bare_median": 0.125, "attackers": {"file": attacker}}}
    monkeypatch.setattr(
        guard_scores, "study", lambda *_, **__: {"images": 20, "fpr": 0.01, "norms": norms, "findings": []}
    )
    results = dg.evaluate({"g": digit_guard}, rows(digits, 1000, 1020), suite="bare", out=tmp_path)
    assert levels(results)["The adaptive attack is inconclusive"] == "warning"
    assert "inconclusive" in results["guards"]["g"]["verdict"][-1]
    assert "<dd>unknown</dd>" in (tmp_path / "report.html").read_text("utf-8")


def test_a_class_with_many_false_alarms_is_named():
    counts = {"clean": [200, 200, 40, 0], "false_alarms": [6, 8, 14, 0]}
    (finding,) = checks.uneven_classes(counts, ["cat", "dog", "ship", "frog"], 0.05, "g")
    assert "rate: ship (14 of 40)." in finding.text


def test_luck_among_many_small_classes_is_rarely_called_uneven():
    rng = np.random.default_rng(0)
    runs = [{"clean": [5] * 1000, "false_alarms": rng.binomial(5, 0.05, 1000)} for _ in range(100)]
    assert sum(len(checks.uneven_classes(counts, None, 0.05, "g")) for counts in runs) <= 3


@pytest.mark.parametrize(
    ("count", "of", "title"),
    [
        (12, 12, "Too few images were attacked"),
        (0, 12, "Too few images were attacked"),
        (2, 200, "Some attacks are too weak"),
        (30, 200, "The attacks are strong enough to count"),
    ],
)
def test_an_attack_is_called_weak_only_on_enough_images(count, of, title):
    (finding,) = checks.weak_attacks({"pgd": {"success": metrics.share(count, of)}})

    assert finding.title == title
