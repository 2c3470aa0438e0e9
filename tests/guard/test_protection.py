"""Protected classes: attacks lead out of them, and images that are predicted as them are never flagged."""

import numpy as np
import pytest
import torch

import depthguard as dg
from depthguard.api.guard import fitted

PROTECTED = [4, 9]  # which are alike, so an attack with no direction often goes from one to the other


@pytest.fixture(scope="module")
def guard(lenet, digits):
    detector = "fusion:effort=quick,signals=confidence+texture+views"
    return dg.Guard(lenet, detector, 0.1, protect=PROTECTED).fit((digits[0][:700], digits[1][:700]))


@pytest.fixture(scope="module")
def test(digits):
    return digits[0][700:], digits[1][700:]


def predicted(classifier, x):
    return classifier(torch.from_numpy(x).permute(0, 3, 1, 2) / 255).argmax(1).numpy()


@pytest.mark.parametrize(
    "spec",
    ["pgd:eps=0.2", "deepfool", "square:eps=0.3,steps=200", "universal:eps=0.4,epochs=5"]
    + [f"apgd:eps=0.3,steps=20,target={rule}" for rule in ("next", "random", "likeliest", "least-likely")],
)
def test_an_attack_leads_out_of_all_the_protected_classes(lenet, test, spec):
    x, y = test[0][:150], test[1][:150]
    attacked = dg.attack(lenet, (x, y), spec, protect=PROTECTED)
    is_threat = np.isin(y, PROTECTED)

    assert np.array_equal(attacked.x[~is_threat], x[~is_threat]) and np.array_equal(attacked.y, y)
    assert attacked.success[is_threat].mean() > 0.4 and not attacked.success[~is_threat].any()
    assert not np.isin(predicted(lenet, attacked.x[attacked.success]), PROTECTED).any()


def test_without_a_direction_many_attacks_stay_among_them(lenet, test):
    rows = np.flatnonzero(np.isin(test[1], PROTECTED))[:40]
    attacked = dg.attack(lenet, (test[0][rows], test[1][rows]), "deepfool")

    assert np.isin(predicted(lenet, attacked.x[attacked.success]), PROTECTED).mean() > 0.3


def test_the_false_alarms_all_go_to_the_other_classes(guard, lenet, test, tmp_path):
    into = dg.attack(lenet, (test[0][:40], test[1][:40]), "apgd:eps=0.4,steps=20,target=4")
    guard.save(tmp_path / "guard")

    for opened in (guard, dg.Guard.load(tmp_path / "guard", lenet)):
        verdicts = opened.check(test[0], explain=True)
        is_spared = np.isin(verdicts.label, PROTECTED)

        assert (verdicts.p_value[is_spared] == 1).all() and 0.06 < verdicts.flagged.mean() < 0.14
        assert into.success.sum() > 20 and not opened.check(into.x[into.success], fpr=0.5).flagged.any()
        assert opened.protect == opened.describe()["protected"] == ["4", "9"]

    renewed = opened.calibrate(test[0][:600], force=True).check(test[0][600:])
    assert not renewed.flagged[np.isin(renewed.label, PROTECTED)].any() and renewed.flagged.any()


def test_it_trains_on_attacks_out_of_them(guard, lenet, test):
    out = dg.attack(lenet, (test[0][:300], test[1][:300]), "pgd:eps=0.2", protect=PROTECTED)

    assert guard.check(out.x[out.success]).flagged.mean() > 0.9


def test_attacks_on_the_guard_and_evaluations_follow_it(guard, lenet, test):
    x, y = test[0][:120], test[1][:120]
    weak = dg.Guard(lenet, "softmax", protect=PROTECTED).fit(test[0][600:900])
    evasions = dg.attack_guard(weak, (x[:40], y[:40]), "adaptive:eps=0.3,steps=20,method=penalty")
    verdicts = weak.check(evasions.x[evasions.success])

    assert len(verdicts) >= 3 and np.isin(y[:40][evasions.success], PROTECTED).all()
    assert not (np.isin(verdicts.label, PROTECTED) | verdicts.flagged).any()

    anywhere = dg.attack(lenet, (x, y), "deepfool")
    counts = anywhere.success & np.isin(y, PROTECTED) & ~np.isin(predicted(lenet, anywhere.x), PROTECTED)
    results = dg.evaluate(
        guard, (x, y), suite="bare", attacks="pgd:eps=0.2", adversarial=anywhere, report=False
    )
    generated, supplied = results["attacks"].values()
    (figures,) = results["guards"].values()

    assert results["images"]["attacked"] == np.isin(y, PROTECTED).sum() >= generated["success"]["of"]
    assert supplied["success"]["count"] == counts.sum() and figures["protected"] == ["4", "9"]
    assert figures["adaptive"]["images"] <= results["images"]["attacked"]

    clean = guard.check(x)
    mistakes = figures["mistakes_among_false_alarms"]
    assert (mistakes["count"], mistakes["of"]) == (
        (clean.label != y)[clean.flagged].sum(),
        clean.flagged.sum(),
    )


def test_the_command_line_takes_names_and_a_refit_keeps_them(cli, lenet_weights, digits, tmp_path):
    np.savez(tmp_path / "data.npz", x=digits[0][:200], y=digits[1][:200])
    (tmp_path / "classes.txt").write_text("\n".join(f"digit {word}" for word in "abcdefghij"))
    model = ["--model", "zoo:lenet5", "--weights", lenet_weights, "--classes", tmp_path / "classes.txt"]
    data = ["--data", tmp_path / "data.npz"]

    cli("fit", *model, *data, "--detector", "softmax", "--protect", "Digit E", "--out", tmp_path / "first")
    status, out, _ = cli("fit", "--like", tmp_path / "first", *data, "--out", tmp_path / "second")
    assert status == 0 and "never flagged: digit e" in out
    assert fitted(dg.Guard.load(tmp_path / "second")).record.protected == (4,)

    cli("attack", *model, *data, "--attack", "pgd:eps=0.3", "--protect", 4, "--out", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as attacked:
        assert set(attacked["y"][attacked["success"]]) == {4}


@pytest.mark.parametrize(
    ("protect", "cause"),
    [("knife", "'knife' names no class"), (10, "out of range"), (range(10), "every class is protected")],
)
def test_a_bad_class_is_named(lenet, digits, protect, cause):
    with pytest.raises(dg.DepthguardError, match=cause):
        dg.Guard(lenet, "softmax", protect=protect).fit(digits[0][:100])


def test_with_a_cutoff_labels_and_attacks_follow_the_owners_rule(lenet, digits, test, tmp_path):
    def is_blocked(images):
        x = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
        return (lenet(x).softmax(1)[:, PROTECTED].sum(1) >= 0.8).numpy()

    dg.Guard(lenet, "softmax", protect=PROTECTED, cutoff=0.8).fit(digits[0][:400]).save(tmp_path / "guard")
    guard = dg.Guard.load(tmp_path / "guard")
    attacked = dg.attack(lenet, test, "deepfool", protect=PROTECTED, cutoff=0.8)
    successes = attacked.x[attacked.success]

    assert np.array_equal(np.isin(guard.check(test[0]).label, PROTECTED), is_blocked(test[0]))
    assert not is_blocked(successes).any() and np.isin(predicted(lenet, successes), PROTECTED).mean() > 0.5
    assert guard.check(successes).flagged.mean() > 0.9
