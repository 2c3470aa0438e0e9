import numpy as np
import pytest
import torch

import depthguard as dg
from depthguard.numerics.halfspaces import Halfspaces, Subsample, sum_steps_in_torch
from depthguard.numerics.noise import generator

CPU = torch.device("cpu")


def literal_depth(X, Z, K, seed, n_s=32, reach=0.5):
    """HAMPER's Algorithms 1 and 2 for one class, line by line."""
    rng = np.random.default_rng(seed)
    depth = np.zeros(len(Z))
    for _ in range(K):
        sample = X[rng.choice(len(X), min(n_s, len(X)), replace=False)]
        u = rng.normal(size=X.shape[1])
        u /= np.linalg.norm(u)
        p = sample @ u
        middle, width = (p.max() + p.min()) / 2, p.max() - p.min()
        kappa = rng.uniform(middle - reach * width / 2, middle + reach * width / 2)
        depth += np.where(Z @ u < kappa, np.mean(p < kappa), np.mean(p >= kappa))
    return depth / K


def rms(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


@pytest.mark.parametrize("directions", ["structured", "dense"])
@pytest.mark.parametrize("columns", [slice(None), slice(300, 340), slice(200, 500)], ids=["784", "40", "300"])
def test_depths_are_within_a_draws_distance_of_the_papers_algorithm(digits, directions, columns):
    pixels, labels = digits[0].reshape(len(digits[0]), -1)[:, columns] / 255, digits[1]
    X, y, Z, K = pixels[:900][labels[:900] < 3], labels[:900][labels[:900] < 3], pixels[900:1100], 500

    def literal(seed):
        return np.stack([literal_depth(X[y == c], Z, K, (seed, c)) for c in range(3)], 1)

    draws = [literal(seed) for seed in range(3)]
    ours = [dg.HalfspaceMassDepth(K, seed, directions=directions).fit(X, y).depth(Z) for seed in range(3)]
    between_draws = np.mean([rms(draws[i], draws[i - 1]) for i in range(3)])
    assert np.mean([rms(a, b) for a in ours for b in draws]) <= 1.3 * between_draws


def test_a_closed_form_on_a_line():
    # The cut is uniform in [0.25, 0.75], with three points on one side of it and one on the other.
    depth = dg.HalfspaceMassDepth(20_000).fit([[0.0], [0.0], [0.0], [1.0]]).depth([[-5], [0.375], [0.5], [9]])
    assert depth[:, 0] == pytest.approx([0.75, 0.625, 0.5, 0.25], abs=0.01)


def test_columns_follow_the_sorted_labels_and_the_origin_does_not_matter():
    X = np.random.default_rng(0).normal(size=(200, 5)) + np.repeat([0, 6], 100)[:, None]
    y, Z = np.repeat(["zebra", "ant"], 100), np.array([[0.0] * 5, [6.0] * 5])
    estimator = dg.HalfspaceMassDepth(500).fit(X, y)
    assert estimator.classes_[estimator.depth(Z).argmax(1)].tolist() == ["zebra", "ant"]
    assert dg.HalfspaceMassDepth(500).fit(X + 1e8, y).depth(Z + 1e8) == pytest.approx(
        estimator.depth(Z), abs=1e-3
    )


def test_a_depth_depends_on_the_seed_and_the_point_alone():
    X = torch.randn(70, 200, generator=generator("points"))
    depth = dg.HalfspaceMassDepth(300, seed=1).fit(X).depth(X)
    assert np.array_equal(dg.HalfspaceMassDepth(300, seed=1).fit(X.numpy()).depth(X), depth)
    assert not np.array_equal(dg.HalfspaceMassDepth(300, seed=2).fit(X).depth(X), depth)
    assert dg.HalfspaceMassDepth(300, seed=1).fit(X).depth(X[41:42]) == pytest.approx(depth[41:42], abs=2e-3)


def test_tiny_and_constant_classes_have_finite_depths():
    depth = dg.HalfspaceMassDepth(100).fit([[0, 1], [2, 2], [2, 2]], [0, 1, 1]).depth([[0, 1], [5, 5]])
    assert ((depth >= 0) & (depth <= 1)).all()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda d: d.depth([[1.0]]), "not fitted"),
        (lambda d: d.fit([1.0, 2.0]), "N×d"),
        (lambda d: d.fit(np.zeros((0, 2))), "no rows"),
        (lambda d: d.fit([[np.nan]]), "NaN"),
        (lambda d: d.fit([[1.0]], [0, 1]), "one label for each"),
        (lambda d: d.fit([[1.0]]).depth([[1.0, 2.0]]), "2 columns"),
        (lambda _: dg.HalfspaceMassDepth(0), "n_halfspaces"),
        (lambda _: dg.HalfspaceMassDepth(directions="sparse"), "directions"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(dg.DepthguardError, match=cause):
        call(dg.HalfspaceMassDepth(10))


def fitted(points, count):
    sample = Subsample(len(points), count, 32, generator("sample"), CPU)
    for part in points.split(7):
        sample.add(part)
    return sample


@pytest.mark.parametrize(("rows", "count"), [(1, 1), (5, 2049), (8, 5000)])
def test_the_kernel_and_its_torch_twin_count_as_algorithm_2_does(rows, count):
    points = torch.randn(3, 50, count, generator=generator("classes"))
    halfspaces = Halfspaces.join([Halfspaces.of(fitted(part, count), 0.5) for part in points])
    projected = torch.randn(rows, count, generator=generator("queries"))
    projected[0] = halfspaces.cuts[0]  # a point on a cut counts as right of it
    left = halfspaces.left.double()
    counts = torch.where(projected[:, None] < halfspaces.cuts, left, 32 - left).sum(2)
    assert torch.allclose(halfspaces.depth(projected).double(), counts / (32 * count))
    assert torch.equal(sum_steps_in_torch(projected, halfspaces) + left.sum(1), counts)


def test_subsamples_are_uniform_and_without_replacement():
    values = fitted(torch.arange(40.0)[:, None].expand(40, 5000), 5000).values
    assert (values.sort(0).values.diff(dim=0) > 0).all()
    assert values.long().flatten().bincount() / 5000 == pytest.approx([32 / 40] * 40, abs=0.025)


def test_the_surrogate_gradient_is_that_of_sigmoid_steps():
    halfspaces = Halfspaces.of(fitted(torch.randn(50, 30, generator=generator("class")), 30), 0.5)
    projected = torch.randn(4, 30, generator=generator("queries"), requires_grad=True)
    on_left = torch.sigmoid((halfspaces.cuts - projected) / (0.2 * halfspaces.spread))
    smooth = (on_left * halfspaces.left + (1 - on_left) * (32 - halfspaces.left)).mean(1) / 32
    (expected,) = torch.autograd.grad(smooth.sum(), projected)
    (found,) = torch.autograd.grad(halfspaces.depth(projected).sum(), projected)
    assert torch.allclose(found, expected, atol=1e-6)
