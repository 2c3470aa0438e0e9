"""The figures by rate, against `Guard.check(fpr=...)` and counts made one image at a time."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image

import depthguard as dg
from depthguard.data import corruptions
from depthguard.detectors.baselines.softmax import Softmax
from depthguard.evaluation.advice import advice
from depthguard.evaluation.metrics import share

ATTACKS = {
    "fgsm L∞ 0.1": "fgsm:eps=0.1",
    "fgsm L∞ 0.25": "fgsm:eps=0.25",
    "pgd L∞ 0.15": "pgd:eps=0.15,steps=5",
    "deepfool L2": "deepfool",
}
FAMILIES = {
    "one-step": ["fgsm L∞ 0.1", "fgsm L∞ 0.25"],
    "iterated": ["pgd L∞ 0.15"],
    "minimal": ["deepfool L2"],
}
BARE = {"suite": "bare", "adaptive": False, "report": False}


@pytest.fixture(scope="module")
def unseen(digits):
    return digits[0][1000:1080], digits[1][1000:1080]


@pytest.fixture(scope="module")
def guard(lenet, digits):
    return dg.Guard(lenet, "softmax").fit(digits[0][:100]).calibrate(digits[0][100:400])


@pytest.fixture(scope="module")
def made(lenet, unseen):
    return {name: dg.attack(lenet, unseen, spec) for name, spec in ATTACKS.items()}


@pytest.fixture(scope="module")
def figures(guard, unseen):
    return dg.evaluate(guard, unseen, attacks=list(ATTACKS.values()), **BARE)["guards"]["softmax"]


def test_rates_go_as_far_as_the_calibration_resolves(figures, guard, unseen):
    assert list(figures["rates"]) == ["0.05", "0.01", "0.005"]
    assert figures["unresolved_rates"] == {"0.001": 999}
    with pytest.raises(dg.DepthguardError, match="needs 999"):
        guard.check(unseen[0], fpr=0.001)


@pytest.mark.parametrize("fpr", [0.05, 0.01, 0.005])
def test_each_rate_gives_what_a_guard_at_that_rate_does(figures, guard, made, unseen, fpr):
    key = str(fpr)
    at_rate = figures["rates"][key]
    assert at_rate["false_alarms"]["count"] == guard.check(unseen[0], fpr=fpr).flagged.sum()

    sharpened = corruptions.sharpen(torch.from_numpy(unseen[0]).permute(0, 3, 1, 2) / 255, 0.5)
    assert at_rate["benign"]["sharpening +50%"]["count"] == guard.check(sharpened, fpr=fpr).flagged.sum()

    caught = {name: guard.check(a.x[a.success], fpr=fpr).flagged.mean() for name, a in made.items()}
    families = {family: np.mean([caught[name] for name in names]) for family, names in FAMILIES.items()}
    assert {name: figures["attacks"][name]["caught"][key]["rate"] for name in ATTACKS} == pytest.approx(
        caught
    )
    assert at_rate["mean_caught"] == pytest.approx(np.mean(list(caught.values())))
    assert at_rate["families"] == pytest.approx(families)
    assert at_rate["worst_family"] == min(families, key=families.get)
    assert at_rate["worst_family_caught"] == pytest.approx(min(families.values()))


def test_a_family_with_few_successes_can_be_the_worst(guard, unseen):
    """An attack that ends on the boundary is unsure of itself, and a long one is not."""
    few = unseen[0][:14], unseen[1][:14]
    attacks = ["deepfool", "cw:steps=50", "pgd:eps=0.5,steps=40"]
    figures = dg.evaluate(guard, few, attacks=attacks, **BARE)["guards"]["softmax"]
    at_rate = figures["rates"]["0.05"]

    assert figures["families"]["iterated"]["successes"] < 20 <= figures["families"]["minimal"]["successes"]
    assert at_rate["worst_family"] == "iterated"
    assert at_rate["worst_family_caught"] < at_rate["mean_caught"]
    assert "of only" in " ".join(figures["verdict"])


@pytest.mark.parametrize("fpr", [0.05, 0.01])
def test_the_worst_case_matches_a_brute_force_count(figures, guard, made, unseen, fpr):
    flagged = {name: guard.check(attacked.x, fpr=fpr).flagged for name, attacked in made.items()}
    fooled = passed = 0
    for row in range(len(unseen[0])):
        successes = [name for name in made if made[name].success[row]]
        fooled += bool(successes)
        passed += any(not flagged[name][row] for name in successes)
    right = (guard.check(unseen[0]).label == unseen[1]).sum()

    worst = figures["worst_case"]
    passes = figures["rates"][str(fpr)]["any_attack_passes"]
    assert (worst["success"]["count"], worst["success"]["of"]) == (fooled, right)
    assert (passes["count"], passes["of"]) == (passed, right)
    assert (worst["caught"][str(fpr)]["count"], worst["caught"][str(fpr)]["of"]) == (fooled - passed, fooled)


def test_files_of_unknown_source_do_not_count_an_image_twice(guard, made, digits):
    """Their rows match no test image, so nothing shows that both files come from the same 80."""
    others = digits[0][1200:1230], digits[1][1200:1230]
    pair = [made["fgsm L∞ 0.25"], made["pgd L∞ 0.15"]]
    fooled = (pair[0].success | pair[1].success).sum()

    def worst_case(*keys):
        files = [{key: getattr(attacked, key) for key in keys} for attacked in pair]
        results = dg.evaluate(guard, others, adversarial=files, **BARE)
        return results["guards"]["softmax"]["worst_case"]

    assert worst_case("x", "y", "success", "source")["success"]["count"] == fooled
    guessed = worst_case("x", "y", "success")
    assert 0 < guessed["success"]["count"] <= fooled


def test_files_from_other_images_count_in_any_attack(guard, lenet, unseen, digits):
    others = dg.attack(lenet, (digits[0][1200:1260], digits[1][1200:1260]), "pgd:eps=0.4")
    passed = (~guard.check(others.x[others.success], fpr=0.01).flagged).sum()

    results = dg.evaluate(guard, unseen, attacks="fgsm:eps=1/255", adversarial=others, **BARE)

    assert results["guards"]["softmax"]["headline"]["any_attack_passes"]["count"] == passed > 40


def test_the_headline_is_at_one_percent(figures):
    assert figures["headline"] == figures["rates"]["0.01"]
    assert "at 1% false alarms" in figures["verdict"][0]
    assert f"worst family, {figures['headline']['worst_family']}" in figures["verdict"][0]


def test_other_rates_can_be_chosen(guard, unseen):
    figures = dg.evaluate(guard, unseen, fpr=[0.2, 0.002], **BARE)["guards"]["softmax"]
    assert list(figures["rates"]) == ["0.2", "0.05", "0.01"]
    assert figures["unresolved_rates"] == {"0.002": 499}


def test_the_lowest_resolved_rate_stands_in_for_the_headline(lenet, digits, unseen):
    small = dg.Guard(lenet, "softmax").fit(digits[0][:100]).calibrate(digits[0][100:160], force=True)
    figures = dg.evaluate(small, unseen, attacks="fgsm:eps=0.25", fpr=0.02, **BARE)["guards"]["softmax"]
    assert figures["headline"]["fpr"] == 0.02
    assert (
        "2% stands in for 1%, which needs 99 calibration images where the guard has 60." in figures["verdict"]
    )
    assert "For 1%, calibrate it on at least 99 clean images." in figures["advice"]["text"]


def test_a_per_class_guard_is_measured_by_its_own_thresholds(lenet, digits, made, unseen):
    guard = dg.Guard(lenet, "softmax", fpr=0.1, per_class=True).fit(digits[0][:100])
    guard.calibrate(digits[0][100:400])
    attacked = made["fgsm L∞ 0.25"]
    successes = attacked.x[attacked.success]

    figures = dg.evaluate(guard, unseen, attacks="fgsm:eps=0.25", **BARE)["guards"]["softmax"]
    caught = {key: count["count"] for key, count in figures["attacks"]["fgsm L∞ 0.25"]["caught"].items()}
    assert caught == {key: guard.check(successes, fpr=float(key)).flagged.sum() for key in figures["rates"]}
    assert caught["0.1"] > (guard.check(successes).score > guard.threshold).sum()


@pytest.mark.parametrize(
    ("families", "expected"),
    [
        (set(), [False, False, False]),
        ({"one-step"}, [True, False, None]),
        ({"one-step", "given"}, [True, None, None]),
    ],
)
def test_each_figure_says_whether_the_guard_trained_on_it(
    guard, made, unseen, monkeypatch, families, expected
):
    monkeypatch.setattr(Softmax, "trained_families", lambda self: frozenset(families))
    monkeypatch.setattr(Softmax, "trained_edits", lambda self: frozenset({"jpeg"}))
    attacks = ["fgsm:eps=0.25", "bim:eps=0.25,steps=2"]
    results = dg.evaluate(guard, unseen, attacks=attacks, adversarial=made["deepfool L2"], **BARE)

    figures = results["guards"]["softmax"]
    assert [result["trained_on"] for result in figures["attacks"].values()] == expected
    assert [family["trained_on"] for family in figures["families"].values()] == expected
    assert [edit for edit, count in figures["benign"].items() if count["trained_on"]] == ["JPEG quality 75"]


@pytest.mark.parametrize(
    ("shares", "lost", "failed", "decision"),
    [
        ((1, 0.95, 0.8), 0, [], "block"),
        ((1, 1, 0.697), 0, [], "review"),
        ((0.85, 0.85, 0.85), 0, [], "review"),
        ((1, 1, 1), 20, [], "review"),
        ((0.9, 0.3, 0.2), 0, [], "do not rely"),
        ((1, 1, 1), 0, ["Clean against clean is not 50"], "do not rely"),
    ],
)
def test_the_decision_follows_the_stated_rule(figures, shares, lost, failed, decision):
    figures = copy.deepcopy(figures)
    stopped = figures["headline"]["stopped"]
    stopped["flagged"]["honest"] = {"badges": share(lost, 100)}
    stopped["either"] |= {
        "families": dict(zip(FAMILIES, shares, strict=True)),
        "mean_caught": np.mean(shares),
        "worst_family": "minimal",
        "edits": {},
    }

    given = advice(figures, failed)

    assert given["decision"] == decision and given["text"][0].lower().startswith(decision)
    assert ("just under 70% of the worst" in given["text"][1]) == (0.697 in shares)
    assert ("badges" in given["text"][1]) == bool(lost) and given["text"][-1].startswith("Next: ")


def test_the_reason_names_the_attack_that_gets_the_most_images_past(figures, guard, made):
    passed = {name: (~guard.check(a.x[a.success], fpr=0.01).flagged).sum() for name, a in made.items()}
    name = max(passed, key=passed.get)

    assert f"past is {name}: {passed[name]} of" in figures["advice"]["text"][2]


def test_with_no_suite_only_what_was_given_runs_each_under_its_name(guard, made, unseen, tmp_path):
    folders = {
        "dark": unseen[0] // 4,
        "forged": made["fgsm L∞ 0.25"].x[:30],
        "more": made["deepfool L2"].x[:30],
    }
    for name, images in folders.items():
        (tmp_path / name).mkdir()
        for row, image in enumerate(images):
            Image.fromarray(image[..., 0]).save(tmp_path / name / f"{row}.png")

    own = [tmp_path / "forged", tmp_path / "more"]
    results = dg.evaluate(guard, unseen, suite="none", adversarial=own, honest={"dark": tmp_path / "dark"})
    figures = results["guards"]["softmax"]
    flagged = figures["headline"]["stopped"]["flagged"]

    assert flagged["honest"]["dark"]["count"] == guard.check(folders["dark"], fpr=0.01).flagged.sum() > 10
    assert list(flagged["families"]) == ["forged", "more"]
    assert not flagged["edits"] and figures["adaptive"] is figures["probing"] is None
