import copy
import random

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import depthguard as dg
from depthguard.api.guard import fitted
from depthguard.detectors.base import Scored
from depthguard.numerics.noise import image_ids

QUICK = "hamper:halfspaces=100"


def floats(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255


@pytest.fixture(scope="module")
def fresh(digits):
    return digits[0][600:], digits[1][600:]


@pytest.fixture(scope="module")
def verdicts(digit_guard, fresh):
    return digit_guard.check(fresh)


def test_a_higher_score_is_more_suspicious(digit_guard, lenet, fresh, verdicts):
    attacked = dg.attack(lenet, fresh[0][:100], "fgsm:eps=0.3")
    positives = digit_guard.check(attacked.x[attacked.success]).score
    truth = np.r_[np.zeros(len(verdicts)), np.ones(len(positives))]
    assert roc_auc_score(truth, np.r_[verdicts.score, positives]) > 0.85


def test_the_threshold_is_conformal(digit_guard, digits, fresh, verdicts):
    holdout = floats(digits[0][:600])
    calibration = holdout[torch.isin(image_ids(holdout), fitted(digit_guard).record.images["calibration"])]
    scores = digit_guard.check(calibration).score
    expected = (1 + (scores >= verdicts.score[:, None]).sum(1)) / (len(scores) + 1)
    assert verdicts.p_value == pytest.approx(expected, abs=2.5 / len(scores))
    assert np.array_equal(verdicts.flagged, verdicts.p_value <= 0.05)
    assert np.array_equal(verdicts.flagged, verdicts.score > digit_guard.threshold)
    assert 0.02 < verdicts.flagged.mean() < 0.09
    assert np.array_equal(digit_guard.check(fresh, fpr=0.2).flagged, verdicts.p_value <= 0.2)


def test_every_form_of_data_gives_the_same_verdicts(digit_guard, fresh, verdicts, tmp_path):
    x, y = fresh[0][:40], fresh[1][:40]
    np.savez(tmp_path / "x.npz", x=x, y=y)
    dataset = TensorDataset(floats(x), torch.from_numpy(y))
    forms = [
        torch.from_numpy(x),
        floats(x),
        floats(x).double().numpy() - 3e-8,
        dataset,
        DataLoader(dataset, 7),
    ]
    for data in [*forms, tmp_path / "x.npz", str(tmp_path / "x.npz")]:
        found = digit_guard.check(data)
        assert np.array_equal(found.label, verdicts.label[:40])
        assert found.score == pytest.approx(verdicts.score[:40], abs=0.01 * float(verdicts.score.std()))


def test_verdicts_name_the_class(digit_guard_file, lenet, fresh, verdicts):
    named = dg.Guard.load(digit_guard_file, dg.Classifier(lenet.model, classes=list("abcdefghij")))
    assert named.check(fresh[0][:20]).class_name.tolist() == ["abcdefghij"[i] for i in verdicts.label[:20]]
    assert verdicts.class_name is None


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_score_that_is_not_finite_is_never_a_pass(digit_guard, fresh, monkeypatch, value):
    def broken(self, classifier, x):
        return Scored(classifier(x), torch.full((len(x),), value))

    monkeypatch.setattr(type(fitted(digit_guard).detector), "score", broken)
    assert digit_guard.check(fresh[0][:3]).flagged.all()


def test_an_image_that_breaks_the_model_is_flagged(lenet, digits):
    class Fragile(nn.Module):
        def forward(self, x):
            return x / x.amax((1, 2, 3), keepdim=True)

    guard = dg.Guard(dg.Classifier(nn.Sequential(Fragile(), lenet.model)), QUICK).fit(digits[0][:100])
    assert guard.check(np.zeros((1, 28, 28, 1), np.uint8)).flagged.all()


@pytest.mark.parametrize("traceable", [True, False])
def test_no_image_or_attack_on_it_both_fits_and_calibrates(lenet, digits, traceable):
    x = digits[0][:200]
    attacked = dg.attack(lenet, x, "fgsm:eps=0.15")
    adversarial = attacked if traceable else attacked.x[attacked.success]
    with pytest.warns(dg.DepthguardWarning, match="also in the reference"):
        guard = dg.Guard(lenet, QUICK).fit(np.concatenate([x, x]), digits[0][:400], adversarial=adversarial)
    parts = {name: set(ids.tolist()) for name, ids in fitted(guard).record.images.items()}
    assert len(parts["calibration"]) + len(parts["fitting"]) == len(parts["reference"]) == 200
    assert not parts["calibration"] & (parts["fitting"] | parts["reference"])
    assert parts["adversarial"] == set(attacked.source[attacked.success].tolist()) & parts["fitting"]


def test_the_order_of_the_holdout_does_not_matter_but_the_seed_does(lenet, digits):
    def scores(images, seed):
        return dg.Guard(lenet, QUICK, seed=seed).fit(images).check(digits[0][-20:]).score

    first = scores(digits[0][:100], 0)
    assert np.array_equal(scores(digits[0][:100][::-1], 0), first)
    assert not np.allclose(scores(digits[0][:100], 1), first)


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_process_are_left_as_found(lenet, digits, fails):
    model = nn.Sequential(nn.BatchNorm2d(1), copy.deepcopy(lenet.model), nn.Dropout()).train()
    model[1].block1.eval()
    model[1].linear.requires_grad_(True)
    model[1].linear.bias.grad = torch.ones(10)
    model[0].register_forward_hook(lambda *_: None)

    def snapshot():
        return (
            [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
            [(p.requires_grad, p.stride(), p.grad is None or p.grad.tolist()) for p in model.parameters()],
            [value.tolist() for value in model.state_dict().values()],
            (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
            (torch.get_num_threads(), torch.is_grad_enabled()),
        )

    before, guard = snapshot(), dg.Guard(dg.Classifier(model), QUICK + ",layers=none" * fails)
    if fails:
        with pytest.raises(dg.DepthguardError, match="unknown layer"):
            guard.fit(digits[0][:100])
    else:
        guard.fit(digits[0][:100]).check(digits[0][:10])
    assert snapshot() == before


def test_a_check_streams_its_batches_through_one_forward_pass_each(digit_guard, lenet, fresh):
    events = []

    def collate(images):
        events.append("read")
        return np.stack(images)

    with lenet.model.register_forward_hook(lambda *_: events.append("run")):
        digit_guard.check(DataLoader(fresh[0][:30], 10, collate_fn=collate))
    assert events == ["read", "run"] * 3


BAD_IMAGES = [
    (lambda x: torch.cat([x, x[:1] * np.nan]), "NaN"),
    (lambda x: x * 255, "divide 0–255 values by 255"),
    (lambda x: x * 2 - 1, "before normalisation"),
    (lambda x: x.flatten(1), "wrong shape"),
    (lambda x: x[0], "batch axis"),
    (lambda x: x.permute(0, 2, 1, 3), r"28 channel\(s\)|28×1×28"),
    (lambda x: x.expand(-1, 3, -1, -1), r"3 channel\(s\): the model takes 1"),
    (lambda x: x[:, :, 2:], "takes 28×28"),
    (lambda x: x.long(), "uint8"),
    (lambda x: x[:0], "no images"),
    (lambda x: [], "no images"),
    (lambda x: None, "NoneType"),
    (lambda x: "nowhere.npz", "does not exist"),
]


@pytest.mark.parametrize(("spoil", "cause"), BAD_IMAGES)
def test_bad_images_get_one_line(digit_guard, lenet, digits, spoil, cause):
    for call in (digit_guard.check, dg.Guard(lenet, QUICK).fit):
        with pytest.raises(dg.DepthguardError, match=cause) as caught:
            call(spoil(floats(digits[0][:60])))
        assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda c, x: dg.Guard(c.model), "depthguard.Classifier"),
        (lambda c, x: dg.Guard(c, "hampster"), "unknown detector.*hamper"),
        (lambda c, x: dg.Guard(c, "hamper:depth=3"), "no option 'depth'"),
        (lambda c, x: dg.Guard(c, fpr=5), "0.05 for 5%"),
        (lambda c, x: dg.Guard(c, seed=0.5), "whole number"),
        (lambda c, x: dg.Guard(c).check(x), "not fitted"),
        (lambda c, x: dg.Guard(c).save("never-written"), "not fitted"),
        (lambda c, x: dg.Guard(c, fpr=0.001).fit(x), "needs 999 to calibrate"),
        (lambda c, x: dg.Guard(c).fit(x[[0] * 100]), "distinct images in all, and there are 1;"),
        (lambda c, x: dg.Guard(c).fit((x, np.arange(99) % 10)), "labels of shape"),
        (lambda c, x: dg.Guard(c).fit((x, np.arange(100) % 10 + 1)), "label 10"),
        (lambda c, x: dg.Guard(c, "hamper:layers=blok1").fit(x), "unknown layer 'blok1'.*block1"),
        (lambda c, x: dg.Guard(c).fit(x, without=["pdg"]), "unknown attack family"),
        (lambda c, x: dg.Guard(c, QUICK).fit(x, adversarial={"x": x, "success": [0] * 100}), "no successful"),
        (lambda c, x: dg.Guard(dg.Classifier(nn.Sequential(c.model, nn.Softmax(1)))).fit(x), "probabilities"),
        (lambda c, x: dg.Guard(dg.Classifier(c.model)).fit(x.repeat(3, 3)), "shape 3×28×28.*channel count"),
    ],
)
def test_bad_calls_get_one_line(lenet, digits, call, cause):
    with pytest.raises(dg.DepthguardError, match=cause) as caught:
        call(lenet, digits[0][:100])
    assert "\n" not in str(caught.value)


def test_a_rate_too_small_for_the_calibration_is_refused(digit_guard, fresh):
    with pytest.raises(dg.DepthguardError, match="needs 999 and there are 225"):
        digit_guard.check(fresh, fpr=0.001)


def test_accuracy_near_chance_warns(lenet, digits):
    with pytest.warns(dg.DepthguardWarning, match="where chance is 10.0%"):
        dg.Guard(lenet, "softmax").fit((digits[0][:100], digits[1][1:101]))


@pytest.mark.parametrize("detector", [QUICK, "attackdist:steps=3", "fusion:effort=quick", "fusion-clean"])
def test_the_fewest_images_that_the_error_asks_for_are_enough(lenet, digits, detector):
    guard = dg.Guard(lenet, detector).fit(digits[0][:39])
    assert guard.describe()["images"]["calibration"] == 19
    assert guard.check(digits[0][39:99]).flagged.mean() < 0.3


def test_classes_with_one_reference_image_or_none(lenet, digits, fresh):
    x, y = digits[0][1500:], digits[1][1500:]
    rows = np.r_[np.flatnonzero(y > 2), np.flatnonzero(y == 2)[:2], np.flatnonzero(y == 1)[:1]]
    guard = dg.Guard(lenet, QUICK).fit(digits[0][:300], (x[rows], y[rows]))
    verdicts = guard.check(fresh[0][:400])
    assert np.abs(verdicts.score).max() < 100 and verdicts.flagged.mean() < 0.12


def test_calibrating_again_moves_the_threshold_and_keeps_the_scores(
    digit_guard_file, digits, fresh, verdicts
):
    guard, faint = dg.Guard.load(digit_guard_file), fresh[0] // 2 + 20
    assert guard.check(faint[700:]).flagged.mean() > 0.2
    with pytest.warns(dg.DepthguardWarning, match="score unlike the old calibration images"):
        assert guard.calibrate(faint[:700], fpr=0.1) is guard
    assert 0.05 < guard.check(faint[700:]).flagged.mean() < 0.15
    assert np.array_equal(guard.check(fresh).score, verdicts.score)
    with pytest.warns(dg.DepthguardWarning, match="375 of these images fitted the detector"):
        guard.calibrate(digits[0][:700], force=True)
    with pytest.raises(dg.DepthguardError, match="needs 99 and there are 50"):
        guard.calibrate(faint[:50], fpr=0.01)
    assert (guard.fpr, guard.describe()["images"]["calibration"]) == (0.1, 325)
