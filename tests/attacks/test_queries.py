"""The attacks that only ask the model questions: how many they ask, and what."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from depthguard.attacks.hopskipjump import hopskipjump
from depthguard.attacks.problem import Problem
from depthguard.attacks.spatial import transform
from depthguard.attacks.square import square_search
from depthguard.numerics.noise import Noise


def problem_of(linear, model=None, discrete=False):
    return Problem(model or linear.classifier, linear.x, linear.y, Noise.of(linear.x, 0), discrete)


@pytest.mark.parametrize("norm", [2, np.inf])
def test_square_search_asks_only_about_8_bit_images_within_each_rows_budget(linear, norm):
    eps, asked = torch.linspace(0.01, 0.3, 24), torch.zeros(24)
    linear.y = torch.arange(24)  # to tell the rows apart

    def objective(part, candidate):
        asked[part.y] += 1
        assert torch.equal(candidate, (candidate * 255).round() / 255)
        assert ((candidate - part.x).flatten(1).norm(norm, dim=1) <= eps[part.y] + 1e-6).all()
        return torch.where((part.y == 3) & (asked[3] == 5), -1.0, candidate.mean((1, 2, 3)))

    problem = problem_of(linear, discrete=True)
    result = square_search(problem, objective, norm=norm, eps=eps, steps=40)
    assert asked[3] == 5 and (asked[linear.y != 3] == 40).all()
    assert (result - linear.x)[4:].mean((1, 2, 3)).max() < 0


def test_hopskipjump_uses_nothing_but_the_decision(linear):
    def decision(x):
        return torch.eye(4)[linear.classifier(x).argmax(1)]

    found = hopskipjump(problem_of(linear, decision), steps=20)
    assert (linear.classifier(found).argmax(1) != linear.y).all()
    assert ((found - linear.x).flatten(1).norm(dim=1) / linear.distances(2).amin(1)).median() < 1.5


def test_hopskipjump_fills_the_models_batches_and_never_exceeds_them(linear):
    most, sizes = linear.classifier.profile((3, 6, 8)).batch_size, []
    linear.classifier.model.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    linear.attack("hopskipjump:steps=1,queries=500")
    assert most - 24 < max(sizes) <= most


def test_the_spatial_transform_is_scipys():
    x = torch.rand(1, 1, 20, 30, generator=torch.Generator().manual_seed(0))
    turned = ndimage.rotate(x[0, 0].numpy(), 25, reshape=False, order=1, mode="nearest")
    found = transform(x, torch.tensor([25.0]), torch.tensor([[3.0, -2.0]]), "edge")[0, 0]
    np.testing.assert_allclose(found[:-2, 3:], turned[2:, :-3], atol=1e-4)
    assert not transform(x, torch.zeros(1), torch.tensor([[3.0, 0.0]]), "black")[..., :2].any()


def test_spatial_searches_and_keeps_to_its_limits(linear):
    one, many = (linear.attack(f"spatial:shift=1,steps={n}", rounded=True)[1] for n in (1, 30))
    assert many[one].all() and many.sum() > one.sum()
    assert not linear.attack("spatial:rotation=0,shift=0", rounded=True)[0].any()
