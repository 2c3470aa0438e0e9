"""On real images: a guard catches kinds of attack that were kept out of its training."""

import pytest

import depthguard as dg
from depthguard.api.guard import fitted

WITHHELD = ["patch", "sparse", "universal"]


@pytest.fixture(scope="module")
def guard(resnet20, cifar10):
    x, y = cifar10
    guard = dg.Guard(resnet20, "fusion:effort=quick", fpr=0.05)

    return guard.fit((x[:800], y[:800]), (x[1000:3000], y[1000:3000]), without=WITHHELD)


@pytest.mark.parametrize(
    ("spec", "least"), [("patch:steps=20", 0.5), ("sparse:pixels=8", 0.4), ("universal:eps=12/255", 0.5)]
)
def test_a_family_that_it_never_saw_is_caught_far_above_the_false_alarm_rate(
    guard, resnet20, cifar10, spec, least
):
    x, y = cifar10
    attacked = dg.attack(resnet20, (x[3000:3040], y[3000:3040]), spec)

    assert not fitted(guard).detector.trained_families() & set(WITHHELD)
    assert attacked.success.sum() >= 10
    assert guard.check(attacked.x[attacked.success]).flagged.mean() >= least


def test_clean_images_still_pass_it(guard, cifar10):
    assert "pixels" in guard.describe()["details"]["signals"]
    assert guard.check(cifar10[0][3100:3500]).flagged.mean() < 0.1
