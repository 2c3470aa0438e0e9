"""A refit for new weights takes over what does not depend on the model."""

import copy

import pytest
import torch
from torch import nn

import depthguard as dg
from depthguard.api.guard import fitted
from depthguard.cache import digest

DETECTOR = "fusion:effort=quick,signals=confidence+texture+pixels+views+witness"


@pytest.fixture(scope="module")
def backbone():
    return dg.Classifier(nn.Sequential(nn.Flatten(), nn.Linear(784, 200), nn.ReLU()))


@pytest.fixture(scope="module")
def reference(all_digits):
    return all_digits[0][:1000], all_digits[1][:1000]


@pytest.fixture(scope="module")
def earlier(lenet, backbone, digits, reference, tmp_path_factory):
    guard = dg.Guard(lenet, DETECTOR, witness=backbone).fit(digits[0][:500], reference)
    guard.save(path := tmp_path_factory.mktemp("earlier") / "guard")

    return guard, path


@pytest.fixture(scope="module")
def retrained(lenet):
    classifier = copy.deepcopy(lenet)
    for weight in classifier.model.parameters():
        weight.data += 0.1 * weight.std() * torch.randn_like(weight)

    return classifier


def learnt(guard, name):
    (group,) = (group for group in fitted(guard).detector.signals.groups if group.name == name)
    return digest(group)


def test_it_keeps_the_networks(earlier, retrained, backbone, digits, reference):
    old, path = earlier
    new = dg.Guard(retrained, DETECTOR, witness=backbone).fit(digits[0][:520], reference, like=path)
    attacked = dg.attack(retrained, digits[0][600:700], "pgd:eps=0.15")

    assert all(learnt(new, name) == learnt(old, name) for name in ("pixels", "witness"))
    assert new.check(attacked.x[attacked.success]).flagged.mean() > 0.95
    assert 0.02 < new.check(digits[0][700:]).flagged.mean() < 0.09

    before, after = fitted(old).record.images, fitted(new).record.images
    assert not torch.isin(after["calibration"], torch.cat([before["fitting"], before["reference"]])).any()


def test_what_the_earlier_guard_learnt_from_never_calibrates(earlier, retrained, backbone, digits, reference):
    old, path = earlier
    new = dg.Guard(retrained, DETECTOR, witness=backbone).fit(digits[0][485:700], reference, like=path)
    known = fitted(old).record.images["fitting"]

    assert learnt(new, "witness") == learnt(old, "witness")
    assert not torch.isin(fitted(new).record.images["calibration"], known).any()

    with pytest.warns(dg.DepthguardWarning, match="fitted the detector"):
        new.calibrate(digits[0][:700], force=True)
    assert not torch.isin(fitted(new).record.images["calibration"], known).any()


@pytest.mark.parametrize("change", ["seed", "witness", "protect", "images"])
def test_nothing_is_taken_over_where_it_would_be_wrong(
    earlier, retrained, backbone, digits, reference, change
):
    old, path = earlier
    other = dg.Classifier(nn.Sequential(nn.Flatten(), nn.Linear(784, 200)))
    options = {"seed": {"seed": 1}, "witness": {"witness": other}, "protect": {"protect": 3}, "images": {}}

    guard = dg.Guard(retrained, DETECTOR, **{"witness": backbone} | options[change])
    guard.fit(
        reference[0][:100] if change == "images" else digits[0][900:1000], reference[0][100:200], like=path
    )

    assert learnt(guard, "witness") != learnt(old, "witness")
    assert "earlier" not in guard.describe()["images"]
