from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import linprog

import depthguard as dg
from depthguard.adaptive import rules
from depthguard.adaptive.attempts import QUICK, THOROUGH, Attempt
from depthguard.adaptive.blackbox import adaptive_square
from depthguard.adaptive.defence import Defence
from depthguard.adaptive.evasions import Evasions
from depthguard.adaptive.search import judge, search
from depthguard.adaptive.whitebox import LEVEL
from depthguard.api.guard import fitted, guard_of
from depthguard.detectors.base import Detector, Scored
from depthguard.models.guarded import guarded
from depthguard.numerics.norms import INF, size, to_8_bit


def evade(guard, x, y, *, eps, norm=INF, steps=100, rounds=THOROUGH):
    images = search(Defence.of(guard), to_8_bit(x), y, rounds, norm=norm, eps=eps, steps=steps, seed=0).images
    return images, judge(guard, images, y)


def smallest_evasion(guard, x, y, *, eps, norm=INF, steps=100, bare=False):
    defence = Defence.of(guard).bare if bare else Defence.of(guard)
    found = search(defence, to_8_bit(x), y, THOROUGH, norm=norm, eps=eps, steps=steps, seed=0, down_to=LEVEL)
    return found.images, found.size


def optimum(flatland, guard, norm):
    """The smallest change d with lead · (x + d − 0.5) ≤ 0 and weight · (x + d) ≤ threshold."""
    normals = torch.stack([flatland.lead, flatland.weight]).double().numpy()
    limits = np.array([normals[0].sum() / 2, guard.threshold]) - flatland.x.flatten(1).numpy() @ normals.T
    if norm == 2:
        # Both constraints bind here, so this is the distance to the planes' intersection.
        return torch.tensor(np.linalg.norm(limits @ np.linalg.pinv(normals).T, axis=1)).float()
    # The largest multiple of the limits that a change of at most 1 can meet.
    cost, bounds = [0] * normals.shape[1] + [-1], [(-1, 1)] * normals.shape[1] + [(0, None)]
    return torch.tensor(
        [-1 / linprog(cost, np.c_[normals, -row], [0, 0], bounds=bounds).fun for row in limits]
    )


def test_smallest_evasion_in_linf_is_the_linear_programs(flatland):
    guard = flatland.guard()
    images, sizes = smallest_evasion(guard, flatland.x, flatland.y, eps=0.2)
    surplus = (sizes * 255).round() - (optimum(flatland, guard, INF) * 255).ceil()
    assert surplus.min() == 0 and surplus.max() <= 1 and surplus.mean() < 0.35
    assert judge(guard, images, flatland.y).all()


def test_smallest_evasion_in_l2_is_the_distance_to_the_wedge(flatland):
    guard = flatland.guard()
    images, sizes = smallest_evasion(guard, flatland.x, flatland.y, norm=2, eps=3.0)
    ratio = sizes / optimum(flatland, guard, 2)
    assert ratio.min() > 0.999 and ratio.median() < 1.05
    assert torch.equal(sizes, size(images - flatland.x, 2))


@pytest.mark.parametrize("norm", [INF, 2])
def test_the_bare_model_falls_at_its_distance_to_the_plane(flatland, norm):
    sizes = smallest_evasion(flatland.guard(), flatland.x, flatland.y, norm=norm, eps=1.0, bare=True)[1]
    exact = (flatland.x.flatten(1) - 0.5) @ flatland.lead / flatland.lead.norm(1 if norm == INF else 2)
    torch.testing.assert_close(sizes, (exact * 255).ceil() / 255 if norm == INF else exact, rtol=0.03, atol=0)


@pytest.mark.parametrize("rule", rules.RULES)
@pytest.mark.parametrize("norm", [INF, 2])
def test_each_rule_evades_within_each_rows_budget_and_never_under_the_optimum(flatland, rule, norm):
    guard = flatland.guard()
    roomy = torch.arange(len(flatland.x)) % 2 == 0
    eps = optimum(flatland, guard, norm) * torch.where(roomy, 1.6, 0.9)
    images, success = evade(guard, flatland.x, flatland.y, norm=norm, eps=eps, rounds=[[Attempt(rule)]])
    assert torch.equal(success, roomy)
    assert torch.equal(images, to_8_bit(images))
    assert (size(images - flatland.x, norm) <= eps + 1e-5).all()


def test_selective_and_orthogonal_steps_are_the_papers():
    model, score = torch.tensor([[2.0, 0.0]] * 4), torch.tensor([[-3.0, 4.0]] * 4)
    rule = torch.tensor([rules.SELECTIVE] * 2 + [rules.ORTHOGONAL] * 2)
    steps = rules.uphill(rule, torch.tensor([False, True] * 2), torch.ones(4), model, score)
    torch.testing.assert_close(steps, torch.tensor([[1, 0], [-0.6, 0.8], [0.8, 0.6], [0, 1]]))


def test_a_detector_without_gradients_is_evaded_by_queries(flatland):
    guard = flatland.guard(slope=-1, differentiable=False)
    assert evade(guard, flatland.x, flatland.y, eps=0.2, steps=40)[1].float().mean() > 0.9


def test_alpha_trades_fooling_for_passing(flatland):
    guard, outcomes = flatland.guard(), []
    for alpha in (0, 100):
        images = adaptive_square(
            Defence.of(guard), flatland.x, flatland.y, norm=INF, eps=8 / 255, steps=300, alpha=alpha
        )
        verdicts = guard.check(images)
        outcomes.append(((verdicts.label != 0).mean(), verdicts.flagged.mean()))
    (fooled_low, flagged_low), (fooled_high, flagged_high) = outcomes
    assert fooled_low > fooled_high + 0.3 and flagged_low > flagged_high + 0.3


def test_a_nan_score_is_no_evasion(flatland):
    guard = flatland.guard(slope=torch.nan)
    images, sizes = smallest_evasion(guard, flatland.x, flatland.y, eps=0.2, steps=5)
    assert sizes.isinf().all() and images.isfinite().all()


def test_the_smallest_evasion_is_kept_and_else_the_lowest_score():
    found = Evasions.nothing(torch.zeros(3, 1))
    owners, tries = torch.tensor([0, 0, 0, 1, 1, 2]), torch.arange(1.0, 7)[:, None]
    sizes, excess = torch.tensor([3.0, 2, 1, 1, 2, 1]), torch.tensor([-9, -1, 1, 5, 4, INF])
    found.offer(owners, tries, sizes, excess)
    found.offer(owners[:1], tries[:1], sizes[:1], torch.tensor([-20.0]))
    assert found.images.flatten().tolist() == [2, 5, 0]
    assert found.size.tolist() == [2, INF, INF]


@pytest.mark.parametrize("detector", ["hamper:halfspaces=500", "attackdist"])
def test_the_papers_detectors_fall_on_cifar(resnet20, cifar10, detector):
    x, y = cifar10
    guard = dg.Guard(resnet20, detector).fit(x[: 60 if detector == "attackdist" else 150])
    clean = torch.from_numpy(x[3000:3012]).permute(0, 3, 1, 2) / 255
    assert evade(guard, clean, torch.from_numpy(y[3000:3012]), eps=8 / 255)[1].all()


def test_a_detector_that_sees_any_grain_in_the_background_is_evaded(lenet, digits):
    class Grain(Detector):
        def score(self, classifier, x):
            return Scored(classifier(x), (x[:, 0, :2] > 0).sum((1, 2)) + 0 * x.sum((1, 2, 3)))

    guard = dg.Guard(lenet, "softmax").fit(digits[0][:100])
    record = replace(fitted(guard).record, calibration=torch.full((40,), 0.5))
    guard = guard_of(replace(fitted(guard), record=record, detector=Grain()))
    x, y = (
        torch.from_numpy(digits[0][1000:1016]).permute(0, 3, 1, 2) / 255,
        torch.from_numpy(digits[1][1000:1016]),
    )
    shares = [
        evade(guard, x, y, eps=0.4, steps=20, rounds=rounds)[1].float().mean()
        for rounds in ([[Attempt()]], QUICK)
    ]
    assert shares[0] < 0.3 and shares[1] > 0.9


def test_with_no_bound_an_image_of_another_class_is_an_evasion(digit_guard, digits):
    x, y = (
        torch.from_numpy(digits[0][1000:1016]).permute(0, 3, 1, 2) / 255,
        torch.from_numpy(digits[1][1000:1016]),
    )
    assert evade(digit_guard, x, y, eps=1.0, steps=1, rounds=[[Attempt(start="guide")]])[1].all()


@pytest.mark.parametrize("norm", [INF, 2])
def test_the_quick_search_finds_a_near_boundary_that_likelier_classes_hide(norm):
    """Each class reads pixels of its own. The least likely one is so steep that it is by far the nearest."""
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 5))
    slopes = torch.tensor([0, 0.25, 0.25, 0.25, 8])
    gaps = torch.tensor([0, 1, 1.1, 1.2, 12])
    model[1].weight.data = torch.eye(5)[:, 1:].repeat_interleave(16, 1) * slopes[:, None]
    model[1].bias.data = -gaps - model[1].weight.data.sum(1) * 0.4

    x = torch.full((1, 1, 8, 8), 0.4)
    y = torch.zeros(1, dtype=torch.long)
    defence = Defence(guarded(dg.Classifier(model)), None, torch.zeros(5), 1.0)
    exact = gaps[1:] / (slopes[1:] * (16 if norm == INF else 4))

    def smallest(rounds):
        return search(defence, x, y, rounds, norm=norm, eps=4.0, steps=60, seed=0, down_to=LEVEL).size[0]

    assert smallest([[Attempt()]]) >= exact[0] > 2 * exact[3]
    assert exact[3] <= smallest(QUICK) < 1.05 * exact[3]
