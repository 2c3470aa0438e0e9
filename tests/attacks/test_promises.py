"""What every registered attack keeps to."""

import numpy as np
import pytest
import torch
from torch import nn

import depthguard as dg
from depthguard.attacks.registry import ATTACKS, Attack

BUDGETS = {1: 2.0, 2: 0.3, np.inf: 5.5 / 255}
BRIEF = {
    "cw": "steps=8,searches=2",
    "hopskipjump": "steps=2,queries=20",
    "brendel-bethge": "steps=2",
    "fgsm": "",
    "nes": "steps=3,queries=6",
    "universal": "epochs=2",
    "substitute": "steps=8,queries=2,epochs=2",
}
SPECS = [
    f"{name}:{BRIEF.get(name, 'steps=8')}" + (f",norm={norm},eps={BUDGETS[norm]}" if norm else "")
    for name, method in ATTACKS.items()
    for norm in method.norms or [None]
]
SECOND_MODEL = """
import torch

def build():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(144, 4))
"""


@pytest.fixture(params=SPECS)
def spec(request, linear, tmp_path):
    if request.param.startswith("brendel-bethge"):
        request.getfixturevalue("interpreted_foolbox")
    if not request.param.startswith("transfer"):
        return request.param
    (tmp_path / "net.py").write_text(SECOND_MODEL)
    torch.save(linear.classifier.model.state_dict(), tmp_path / "net.pt")
    return f"{request.param},model={tmp_path / 'net.py'}:build,weights={tmp_path / 'net.pt'}"


@pytest.mark.parametrize("rounded", [False, True])
def test_results_stay_in_the_budget_and_success_is_true(linear, spec, rounded):
    linear.x[::2, :, :2], linear.x[1::2, :, :2] = 0, 1
    linear.x[:4, :, :2] = 128 / 255
    linear.y = linear.classifier(linear.x).argmax(1)
    linear.y[0] = (linear.y[0] + 1) % 4
    delta, success = linear.attack(spec, rounded=rounded)
    attack, images = Attack.parse(spec), linear.x + delta
    assert images.min() >= -1e-7 and images.max() <= 1 + 1e-7
    if attack.norm:
        assert delta.flatten(1).norm(attack.norm, dim=1).max() <= attack.eps * (1 + 1e-4)
    assert not success[0] and not delta[0].any()  # the model had this one wrong already
    assert torch.equal(success[1:], (linear.classifier(images).argmax(1) != linear.y)[1:])
    assert delta[1:].any()


def test_an_image_is_attacked_alike_in_any_batch(linear, spec):
    whole, _ = linear.attack(spec)
    assert torch.equal(linear.attack(spec)[0], whole)
    # A pooled attack is made on the other images, so they must all stay.
    rows = torch.arange(len(whole)).roll(5) if Attack.parse(spec).method.pooled else [7, 2, 11]
    linear.x, linear.y = linear.x[rows], linear.y[rows]
    assert torch.allclose(linear.attack(spec)[0], whole[rows], atol=1e-3)


def test_the_model_and_the_random_state_are_left_as_found(linear, spec):
    model, state, numpy_state = linear.classifier.model, torch.get_rng_state(), np.random.get_state()[1:3]
    linear.x, linear.y = linear.x[:3], linear.y[:3]
    with torch.inference_mode():
        linear.attack(spec)
    assert model.training and all(p.grad is None and p.requires_grad for p in model.parameters())
    assert torch.equal(torch.get_rng_state(), state)
    np.testing.assert_equal(np.random.get_state()[1:3], numpy_state)


def test_a_model_that_cannot_be_fooled_gives_finite_failures(linear, spec):
    with torch.no_grad():
        linear.classifier.model[1].weight.zero_()
    linear.x = linear.x[:2]
    linear.y = linear.classifier(linear.x).argmax(1)
    delta, success = linear.attack(spec)
    assert delta.isfinite().all() and not success.any()


@pytest.mark.parametrize("name", ["pgd", "square", "spatial", "diverse", "hopskipjump", "nes", "patch"])
def test_the_seed_chooses_the_draws(linear, name):
    first, second = (linear.attack(f"{name}:steps=2", seed=seed)[0] for seed in (0, 1))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("spec", ["square", "square:norm=2", "spatial", "hopskipjump", "nes"])
def test_black_box_attacks_need_no_gradients(linear, spec):
    linear.classifier.model.register_forward_hook(lambda module, inputs, output: output.detach())
    assert linear.attack(spec + ("," if ":" in spec else ":") + "steps=20")[1].any()
    with pytest.raises(dg.DepthguardError, match="no gradients"):
        linear.attack("pgd")


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 9), (2, 7, 2), (4, 11, 5)])
@pytest.mark.parametrize("name", ["square:norm=2,", "square:", "spatial:", "diverse:", "hopskipjump:"])
def test_images_of_any_shape(shape, name):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        classifier = dg.Classifier(nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), 3)))
        x = torch.rand(5, *shape)
    result = dg.attack(classifier, x, f"{name}steps=5", rounded=False)
    assert result.x.shape == x.shape and 0 <= result.x.min() <= result.x.max() <= 1
