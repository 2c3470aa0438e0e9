"""`survive=`, judged by changes that Pillow and NumPy make."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

import depthguard as dg
from depthguard.attacks import jpeg
from depthguard.attacks.registry import Attack
from depthguard.data import corruptions


def jittered(pixels):
    return np.roll(pixels[:, ::-1], 1, axis=0)


def compressed(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=75)
    return np.asarray(Image.open(file))


def resized(pixels):
    stored = Image.fromarray(pixels).resize((26, 26), Image.Resampling.BILINEAR)
    return np.asarray(stored.resize((32, 32), Image.Resampling.BILINEAR))


def floats(pixels):
    return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize(
    ("spec", "survive", "change"),
    [
        ("pgd:eps=2/255,steps=15", "jitter,views=1", jittered),
        ("pgd:eps=3/255,steps=15", "jpeg,views=1", compressed),
        ("pgd:eps=2/255,steps=15", "resize,views=1", resized),
        ("deepfool:rivals=1,steps=5", "jpeg+jitter,views=3", compressed),
    ],
)
def test_more_attacks_survive(resnet20, cifar10, spec, survive, change):
    x, y = cifar10[0][:40], cifar10[1][:40]

    def surviving(spec):
        attacked = dg.attack(resnet20, (x, y), spec)
        labels = resnet20(floats([change(pixels) for pixels in attacked.x])).argmax(1).numpy()
        return (attacked.success & (labels != y)).sum()

    assert surviving(f"{spec},survive={survive}") >= surviving(spec) + 4


def test_the_model_of_jpeg_is_near_the_codec(cifar10):
    x = floats(cifar10[0][:8])
    real = corruptions.jpeg(x, 60)
    assert (jpeg.approximate(x, 60) - real).norm() < 0.4 * (x - real).norm()
    assert torch.equal(jpeg.compress(x.requires_grad_(), 60), real)


@pytest.mark.parametrize("name", ["fgsm", "pgd", "apgd", "deepfool", "cw", "diverse", "smooth", "patch"])
def test_the_views_do_not_depend_on_the_batch(linear, name):
    spec = f"{name}:survive=jitter+resize,views=2" + ("" if name == "fgsm" else ",steps=4")
    whole, _ = linear.attack(spec)
    rows = [7, 2]
    linear.x, linear.y = linear.x[rows], linear.y[rows]
    assert whole.any() and torch.allclose(linear.attack(spec)[0], whole[rows], atol=1e-3)


def test_transfer_takes_its_views_of_the_second_model(lenet, lenet_weights, few_digits):
    data = tuple(part[:4] for part in few_digits)
    options = "eps=0.1,steps=3,survive=jpeg"
    direct = dg.attack(lenet, data, f"diverse:{options}")
    moved = dg.attack(lenet, data, f"transfer:model=zoo:lenet5,weights={lenet_weights},{options}")
    assert np.array_equal(moved.x, direct.x)


def test_survival_is_part_of_the_cache_key():
    specs = ["pgd", "pgd:survive=jpeg", "pgd:survive=jpeg,views=1", "pgd:survive=jpeg+jitter"]
    keys = [Attack.parse(spec).canonical for spec in specs]
    assert len(set(keys)) == 4 and Attack.parse("pgd:survive=JITTER+jpeg").canonical == keys[3]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("pgd:survive=crop", "some of jitter, warp, jpeg and resize"),
        ("pgd:views=2", "needs the option survive"),
        ("nes:survive=jpeg", "follows no gradient"),
    ],
)
def test_a_bad_request_names_its_cause(spec, message):
    with pytest.raises(dg.DepthguardError, match=message):
        Attack.parse(spec)
