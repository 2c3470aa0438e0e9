"""On a linear model, the distance to the boundary is a logit gap over the dual norm of its weights."""

import numpy as np
import pytest
import torch
from torch import nn

import depthguard as dg
from depthguard.api.guard import fitted
from depthguard.numerics.noise import image_ids
from depthguard.numerics.norms import INF, dual

WEIGHT = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
IMAGES = 0.5 + 0.04 * torch.randn(240, 1, 8, 8, generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="module")
def linear():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 4))
    model[1].weight.data, model[1].bias.data = WEIGHT.clone(), -WEIGHT.sum(1) / 2
    return dg.Classifier(model)


def exact_distance(x, norm=2):
    logits = (x.flatten(1) - 0.5) @ WEIGHT.T
    top, label = logits.max(1)
    slopes = (WEIGHT[label][:, None] - WEIGHT).norm(dual(norm), dim=2).clamp_min(1e-9)
    return ((top[:, None] - logits) / slopes).scatter(1, label[:, None], INF).amin(1)


def towards_class_0(amount):
    return (0.5 + amount * (WEIGHT[0] - WEIGHT[1:].mean(0))).view(1, 1, 8, 8)


@pytest.mark.parametrize("norm", [2, INF])
def test_the_score_is_minus_the_distance_to_the_nearest_plane(linear, norm):
    scores = dg.Guard(linear, f"attackdist:norm={norm}").fit(IMAGES[:200]).check(IMAGES[200:]).score
    np.testing.assert_allclose(-scores, 1.02 * exact_distance(IMAGES[200:], norm), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("attack", ["fgsm", "bim", "pgd"])
def test_a_fixed_budget_attack_gives_its_smallest_budget_that_works(linear, attack):
    scores = dg.Guard(linear, f"attackdist:attack={attack}").fit(IMAGES[:60]).check(IMAGES[200:]).score
    # These attacks climb the loss over all rivals at once, so they are upper bounds.
    ratio = -scores / exact_distance(IMAGES[200:], INF).numpy()
    assert ratio.min() >= 0.999 and np.median(ratio) < 1.6


def test_only_the_two_sided_score_flags_an_image_far_from_the_boundary(linear):
    near_and_far = torch.cat([towards_class_0(1e-5), towards_class_0(0.08)])
    flags = [
        dg.Guard(linear, f"attackdist:sides={n}").fit(IMAGES).check(near_and_far).flagged for n in (1, 2)
    ]
    assert [flagged.tolist() for flagged in flags] == [[True, False], [True, True]]


def test_theorem_3s_figures_come_from_the_clean_distances(linear):
    guard = dg.Guard(linear, "attackdist").fit(IMAGES)
    distances = 1.02 * exact_distance(
        IMAGES[torch.isin(image_ids(IMAGES), fitted(guard).record.images["fitting"])]
    )
    mean, deviation, details = distances.numpy().mean(), distances.numpy().std(), guard.describe()["details"]
    assert details["mu (μ), mean clean distance"] == pytest.approx(mean, rel=0.01)
    assert details["sigma (σ), its deviation"] == pytest.approx(deviation, rel=0.01)
    assert details["bound on r, (μ − 3σ)/2"] == pytest.approx((mean - 3 * deviation) / 2, rel=0.02)
    assert "promises nothing" in details["Theorem 3"]


def test_theorem_3_applies_when_clean_images_keep_well_clear_of_the_boundary(linear):
    details = dg.Guard(linear, "attackdist").fit(IMAGES - 0.5 + towards_class_0(0.05)).describe()["details"]
    assert details["bound on r, (μ − 3σ)/2"] > 0 and "covers" in details["Theorem 3"]


@pytest.mark.parametrize("sides", [1, 2])
def test_the_surrogate_keeps_the_value_and_has_the_slope_of_finite_differences(linear, sides):
    detector = fitted(dg.Guard(linear, f"attackdist:sides={sides}").fit(IMAGES)).detector
    x = IMAGES[:41].clone().requires_grad_()
    score = detector.score(linear, x).score
    (slope,) = torch.autograd.grad(score.sum(), x)
    step = 2e-4 * slope / slope.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
    rise = detector.score(linear, x.detach() + step).score - score.detach()
    assert torch.equal(score.detach(), detector.score(linear, x.detach()).score)
    assert (rise / (slope * step).flatten(1).sum(1)).median() == pytest.approx(1, abs=0.02)


def test_an_option_of_another_counter_attack_is_refused(linear):
    with pytest.raises(dg.DepthguardError, match="pgd has no option 'rivals'"):
        dg.Guard(linear, "attackdist:attack=pgd,rivals=2").fit(IMAGES)
