import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import depthguard as dg
from depthguard.attacks.budgets import round_within, whole_levels


@given(st.sampled_from([1.0, 2.0, np.inf]), st.floats(0.001, 5), st.floats(1e-4, 1), st.integers(0, 99))
def test_rounding_gives_whole_levels_inside_the_budget(norm, eps, spread, seed):
    rng = torch.Generator().manual_seed(seed)
    x = torch.randint(-20, 276, (3, 3, 5, 5), generator=rng).clamp(0, 255) / 255
    rounded = round_within(x, x + spread * torch.randn(x.shape, generator=rng), norm, eps)
    assert torch.equal(rounded, (rounded * 255).round().clamp(0, 255) / 255)
    assert (rounded - x).flatten(1).norm(norm, dim=1).max() <= eps + 1e-5
    assert torch.equal(round_within(x, rounded, norm, eps), rounded)


@pytest.mark.parametrize("norm", [1.0, 2.0])
def test_a_perturbation_fainter_than_one_level_keeps_its_size(norm):
    x, delta = torch.full((1, 3, 16, 16), 100 / 255), torch.full((1, 3, 16, 16), 0.3 / 255)
    eps = float(delta.norm(norm))
    assert 0.85 * eps < (round_within(x, x + delta, norm, eps) - x).norm(norm) <= eps * 1.0001


def test_a_budget_typed_as_a_fraction_keeps_all_its_levels():
    assert [round(whole_levels(n / 255) * 255) for n in range(256)] == list(range(256))
    assert whole_levels(0.03) == 7 / 255


def test_a_budget_below_one_level_needs_floats(linear):
    with pytest.raises(dg.DepthguardError, match="at least 1/255"):
        linear.attack("pgd:eps=0.001", rounded=True)
    assert linear.attack("pgd:eps=0.001")[0].abs().max() == pytest.approx(0.001, rel=1e-3)


@pytest.mark.parametrize(
    "spec", ["deepfool", "deepfool:norm=inf", "cw:steps=15,searches=3", "cw:norm=inf,steps=15,searches=2"]
)
def test_minimal_attacks_still_fool_the_model_once_saved(lenet, few_digits, spec, tmp_path):
    dg.attack(lenet, few_digits, spec).save(tmp_path / "attacked.npz")
    with np.load(tmp_path / "attacked.npz") as file:
        assert file["x"].dtype == np.uint8 and file["success"].mean() >= 0.98
        labels = lenet(torch.from_numpy(file["x"]).permute(0, 3, 1, 2) / 255).argmax(1).numpy()
        assert np.array_equal(labels != file["y"], file["success"])


@pytest.mark.parametrize("spec", ["deepfool", "cw:steps=8,searches=2"])
def test_so_do_those_on_cifar_where_most_changes_are_under_one_level(resnet20, cifar10, spec):
    x = cifar10[0][:8]
    assert dg.attack(resnet20, x, spec).success.all()
