import copy
import json
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import depthguard as dg
from depthguard.attacks.problem import margin
from depthguard.detectors.base import Detector, Scored
from depthguard.detectors.registry import DETECTORS

ATTACKS = {"fgsm L∞ 0.25": "fgsm:eps=0.25", "pgd L∞ 0.15": "pgd:eps=0.15,steps=5", "deepfool L2": "deepfool"}
BARE = {"suite": "none", "adaptive": False, "report": False}


@pytest.fixture(scope="module")
def unseen(digits):
    return digits[0][1000:1100], digits[1][1000:1100]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("results")


@pytest.fixture(scope="module")
def results(digit_guard, unseen, out):
    attacks = [*ATTACKS.values(), "spatial:rotation=0,shift=0,steps=1"]
    return dg.evaluate({"g": digit_guard}, unseen, attacks=attacks, out=out, **BARE)


@pytest.fixture(scope="module")
def by_hand(digit_guard, lenet, unseen):
    """Each attack's successes and the guard's verdicts on it, through the public API alone."""
    attacked = {name: dg.attack(lenet, unseen, spec) for name, spec in ATTACKS.items()}
    return {name: (made.success, digit_guard.check(made.x)) for name, made in attacked.items()}


def area(clean, attacked):
    return roc_auc_score([0] * len(clean) + [1] * len(attacked), np.concatenate([clean, attacked]))


def titles(results, level):
    return [finding["title"] for finding in results["findings"] if finding["level"] == level]


def test_figures_match_those_worked_out_by_hand(results, by_hand, digit_guard, unseen):
    clean, guard = digit_guard.check(unseen[0]), results["guards"]["g"]
    right = (clean.label == unseen[1]).sum()
    assert guard["false_alarms"]["count"] == clean.flagged.sum()
    for name, (success, verdicts) in by_hand.items():
        found, fooled = guard["attacks"][name], results["attacks"][name]["success"]
        assert (fooled["count"], fooled["of"]) == (success.sum(), right)
        assert found["auroc"] == pytest.approx(area(clean.score, verdicts.score[success]), abs=1e-3)
        assert found["detected"]["rate"] == pytest.approx(verdicts.flagged[success].mean())
        assert found["evaded"]["rate"] == pytest.approx((success & ~verdicts.flagged).sum() / right)
    landed = np.concatenate([verdicts.label[success] for success, verdicts in by_hand.values()])
    assert guard["classes"]["attacks"] == np.bincount(landed, minlength=10).tolist()
    assert results["attacks"]["fgsm L∞ 0.25"]["median_size"]["L∞"] == pytest.approx(63 / 255)


def test_worst_case_takes_each_images_best_attack(results, by_hand, digit_guard, unseen):
    lowest = np.min([np.where(success, v.score, np.inf) for success, v in by_hand.values()], 0)
    worst = results["guards"]["g"]["worst_case"]
    assert worst["evaded"]["count"] == (lowest <= digit_guard.threshold).sum()
    expected = area(digit_guard.check(unseen[0]).score, lowest[np.isfinite(lowest)])
    assert worst["auroc"] == pytest.approx(expected, abs=1e-3)


def test_an_attack_with_no_successes_has_no_score_and_is_in_no_mean(results):
    guard = results["guards"]["g"]
    assert guard["attacks"]["spatial"] is None
    assert {name: group["attacks"] for name, group in guard["groups"].items()} == {"L2": 1, "L∞": 2, "all": 3}
    areas = [guard["attacks"][name]["auroc"] for name in ATTACKS]
    assert guard["groups"]["all"]["mean"]["auroc"] == pytest.approx(np.mean(areas))
    assert "Some attacks are too weak" in titles(results, "warning")
    assert not titles(results, "failure")


def test_the_files_hold_what_was_returned(results, out):
    assert json.loads((out / "results.json").read_text()) == results
    with np.load(out / "scores.npz") as scores:
        expected = area(scores["guard0_attack2_clean"], scores["guard0_attack2_attacked"])
    assert results["guards"]["g"]["attacks"]["deepfool L2"]["auroc"] == pytest.approx(expected)
    assert not (out / "report.html").exists()


def test_a_skipped_adaptive_run_is_said_in_the_verdict(results):
    assert "No attacker who knows the guard was tried" in results["guards"]["g"]["verdict"][-1]


@pytest.mark.parametrize("keys", [("x", "y", "success", "source"), ("x", "y", "success"), ("x", "y")])
def test_a_file_gives_the_figures_of_the_attack_that_made_it(
    results, digit_guard, lenet, unseen, tmp_path, keys
):
    made = dg.attack(lenet, unseen, "pgd:eps=0.15,steps=5")
    np.savez(tmp_path / "mine.npz", **{key: vars(made)[key] for key in keys})
    mine = dg.evaluate({"g": digit_guard}, unseen, adversarial=tmp_path / "mine.npz", **BARE)
    assert mine["attacks"]["mine.npz"]["success"] == results["attacks"]["pgd L∞ 0.15"]["success"]
    expected = results["guards"]["g"]["attacks"]["pgd L∞ 0.15"]["auroc"]
    assert mine["guards"]["g"]["attacks"]["mine.npz"]["auroc"] == pytest.approx(expected, abs=1e-3)


def test_a_claimed_success_is_checked(digit_guard, unseen):
    claims = {"x": unseen[0], "y": unseen[1], "success": np.ones(100, bool)}
    found = dg.evaluate(digit_guard, unseen, adversarial=claims, **BARE)
    assert found["attacks"]["adversarial 1"]["success"]["count"] == 0
    assert "adversarial 1 holds attacks that fail" in titles(found, "warning")


def test_limits_draw_from_every_class_of_sorted_data(digit_guard, digits):
    order = np.argsort(digits[1][1000:1500]) + 1000
    found = dg.evaluate(
        digit_guard, (digits[0][order], digits[1][order]), max_clean=90, max_attacked=9, **BARE
    )
    assert found["images"] == {"clean": 90, "attacked": 9}
    assert min(found["guards"][digit_guard.detector]["classes"]["clean"]) > 0


def test_float_attacks_and_missing_labels_are_said(digit_guard, unseen):
    found = dg.evaluate(digit_guard, unseen[0][:30], attacks="deepfool", rounded=False, **BARE)
    assert {"Attacks were judged as float pixels", "The test images have no labels"} <= {
        *titles(found, "warning")
    }
    assert found["attacks"]["deepfool L2"]["success"]["of"] == 30


def test_guards_of_different_models_are_refused(digit_guard, lenet, digits, unseen):
    model = copy.deepcopy(lenet.model)
    with torch.no_grad():
        model.linear.bias += 0.1
    other = dg.Guard(dg.Classifier(model), "softmax").fit(digits[0][:100])
    with pytest.raises(dg.DepthguardError, match="different models"):
        dg.evaluate([digit_guard, other], unseen, **BARE)


def test_guards_that_run_the_same_weights_differently_are_refused():
    x = torch.rand(60, 3, 2, 2)
    layers = torch.nn.Flatten(), torch.nn.Linear(12, 3)
    model = torch.nn.Sequential(*layers)
    edited = torch.nn.Sequential(*layers, torch.nn.Tanhshrink())
    guard = dg.Guard(dg.Classifier(model), "softmax").fit(x)

    for classifier in (dg.Classifier(model, bgr=True), dg.Classifier(edited)):
        with pytest.raises(dg.DepthguardError, match="different models"):
            dg.evaluate([guard, dg.Guard(classifier, "softmax").fit(x)], x, **BARE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suite": "fast"}, "unknown suite 'fast'"),
        ({"attacks": ["pgd:epsilon=1"]}, "no option 'epsilon'"),
        ({"max_attacked": 0}, "from 1 up"),
        ({"fpr": [0.01, 5]}, "not a rate"),
        ({"fpr": "0.01"}, "not a rate"),
        ({"min_caught": 90}, "not a share"),
        ({"max_false_alarms": float("nan")}, "not a share"),
        ({"out": __file__}, "is a file"),
        ({"adversarial": ["missing.npz"]}, "missing.npz"),
        ({"suite": "adaptive"}, "keep the run"),
    ],
)
def test_bad_options_are_refused(digit_guard, unseen, options, message):
    with pytest.raises(dg.DepthguardError, match=message):
        dg.evaluate(digit_guard, unseen, **BARE | options)


def test_only_fitted_guards_are_taken(lenet, unseen):
    for guards in ("guard.safetensors", [], dg.Guard(lenet)):
        with pytest.raises(dg.DepthguardError, match="fitted"):
            dg.evaluate(guards, unseen)


def test_the_results_say_when_and_how_they_were_made(results, digit_guard):
    assert datetime.fromisoformat(results["date"]) <= datetime.now(UTC)
    assert results["command"].startswith("depthguard.evaluate(..., suite='none', attacks=['fgsm:eps=0.25'")
    assert results["guards"]["g"]["checksum"] == digit_guard.describe()["checksum"]
    assert results["gate"] is None


class Detached(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).detach()


def test_a_model_without_gradients_gets_the_attacks_that_need_none(lenet, digits, unseen, tmp_path):
    guard = dg.Guard(dg.Classifier(Detached(lenet.model)), "softmax").fit(digits[0][:100])
    attacks = ["pgd", "square:eps=0.4,steps=20", "deepfool"]
    found = dg.evaluate(guard, unseen, suite="bare", attacks=attacks, max_attacked=20, cache=tmp_path)

    (finding,) = [item for item in found["findings"] if item["title"] == "The model gives no gradients"]
    assert "pgd L∞ 8/255, deepfool L2" in finding["text"]
    assert [facts["method"] for facts in found["attacks"].values()] == ["square"]
    assert found["guards"]["softmax"]["headline"]["mean_caught"] is not None
    assert "The adaptive attack could not run" in titles(found, "warning")


def test_the_gate_holds_at_its_limits_and_fails_past_them(results, digit_guard, unseen):
    figures = results["guards"]["g"]
    caught = figures["attacks"]["pgd L∞ 0.15"]["detected"]["rate"]
    alarms = figures["false_alarms"]["rate"]

    def failures(min_caught, max_false_alarms):
        limits = {"min_caught": min_caught, "max_false_alarms": max_false_alarms}
        gate = dg.evaluate(digit_guard, unseen, attacks=ATTACKS["pgd L∞ 0.15"], **limits, **BARE)["gate"]
        assert gate["passed"] == (not gate["failures"])
        return gate["failures"]

    assert failures(caught, alarms) == []
    too_few, too_many = failures(caught + 0.001, alarms - 0.001)
    assert "on pgd L∞ 0.15, under the limit" in too_few
    assert "over the limit" in too_many


def test_the_gate_fails_on_a_self_check_and_when_nothing_was_measured(digit_guard, digits):
    gate = dg.evaluate(digit_guard, (digits[0][:30], digits[1][:30]), min_caught=0, **BARE)["gate"]
    assert "the share caught is unknown" in gate["failures"][0]
    assert "Test images overlap the guard's own" in gate["failures"][1]


@dataclass
class SecondOpinion(Detector):
    uses_reference = False
    uses_witness = True

    @classmethod
    def fit(cls, context):
        return cls()

    def score(self, classifier, x):
        logits = classifier(x)
        return Scored(logits, -margin(classifier.witness(x), logits.argmax(1)))


def test_guards_with_and_without_a_witness_run_together(lenet, digits, unseen, tmp_path, monkeypatch):
    monkeypatch.setitem(DETECTORS.entries, "second-opinion", SecondOpinion)
    model = copy.deepcopy(lenet.model)
    model.linear.weight.data *= 1 + 0.3 * torch.randn_like(model.linear.weight)
    guards = [
        dg.Guard(lenet, "second-opinion", witness=dg.Classifier(model)).fit(digits[0][:100]),
        dg.Guard(lenet, "softmax").fit(digits[0][:100]),
    ]
    few = unseen[0][:12], unseen[1][:12]
    found = dg.evaluate(guards, few, suite="bare", attacks="fgsm:eps=0.25", cache=tmp_path)

    attacked = dg.attack(lenet, few, "fgsm:eps=0.25")
    for guard in guards:
        figures = found["guards"][guard.detector]
        caught = guard.check(attacked.x[attacked.success]).flagged.sum()
        assert figures["attacks"]["fgsm L∞ 0.25"]["detected"]["count"] == caught
        assert figures["adaptive"]["images"] > 0
