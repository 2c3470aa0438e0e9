"""Holdouts that cannot carry the promise as they are: near-duplicates, and too few classes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from torch import nn

import depthguard as dg
from depthguard.api.guard import fitted
from depthguard.data import duplicates
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import open_images, with_ids
from depthguard.guard.splitting import split_holdout, usable_attacks


def frames_of(scenes, count, seed=0):
    """Noisy frames of each scene. Their labels say which."""
    x = np.repeat(scenes, count, 0)
    noise = np.random.default_rng(seed).integers(-3, 4, x.shape)
    return (x + noise).clip(0, 255).astype(np.uint8), np.repeat(np.arange(len(scenes)), count)


def opened(frames, classifier):
    x, scene = frames
    return replace(with_ids(open_images(x, classifier)), labels=torch.from_numpy(scene))


def split(holdout, reference=None):
    return split_holdout(holdout, reference, needs_reference=True, fpr=0.05, seed=0)


def test_clusters_are_those_of_single_linkage():
    points = torch.rand(600, 3, dtype=torch.float64) * 6
    links = duplicates._spanning_links(points)
    tree = linkage(points.numpy(), "single")

    for step in (0.1, 0.4, 0.6, 1.0):
        found = duplicates._first_in_cluster(links, len(points), step)
        wanted = fcluster(tree, step, "distance")
        assert np.array_equal(found[:, None] == found, wanted[:, None] == wanted)


@pytest.mark.filterwarnings("error")
def test_unrelated_digits_are_all_kept(lenet, all_digits):
    images = open_images(all_digits[0], lenet)
    parts = split(images[:600], images[600:])
    assert (len(parts.calibration) + len(parts.fitting), len(parts.reference)) == (600, 4400)


def test_a_scene_is_counted_once_and_on_one_side(lenet, digits):
    frames = opened(frames_of(digits[0][:100], 6), lenet)
    with pytest.warns(dg.DepthguardWarning, match="600 images are only .* groups"):
        parts = split(frames)

    scenes = torch.cat([part.y for part in vars(parts).values()])
    assert 95 <= len(scenes) == len(scenes.unique())

    attacks = usable_attacks([frames], parts)
    assert len(attacks) > 300
    assert not torch.isin(attacks.y, parts.calibration.y).any()


def test_panning_frames_are_one_scene(cifar10):
    wide = cifar10[0][:80].repeat(2, 1).repeat(2, 2)
    x = np.stack([wide[:, 8:56, start : start + 48] for start in range(6)], 1).reshape(-1, 48, 48, 3)
    kept = duplicates.first_of_each_group(
        duplicates.sketch(ImageSet.of(torch.from_numpy(x).permute(0, 3, 1, 2) / 255))
    )
    assert kept.tolist() == list(range(0, 480, 6))


def test_the_reference_loses_other_frames_of_the_holdouts_scenes(lenet, digits):
    holdout = opened(frames_of(digits[0][:100], 1), lenet)
    reference = opened(frames_of(digits[0][:300], 2, seed=1), lenet)
    with pytest.warns(dg.DepthguardWarning, match="near-duplicates of holdout"):
        scenes = split(holdout, reference).reference.y

    assert scenes.min() >= 100
    assert len(scenes) > 380


def test_too_few_scenes_get_a_guard_and_a_warning(lenet, digits):
    with pytest.warns(dg.DepthguardWarning, match="only 20 groups.*far exceed"):
        guard = dg.Guard(lenet, "softmax").fit(frames_of(digits[0][:20], 15)[0])

    with pytest.warns(dg.DepthguardWarning, match="one image of each group"):
        guard.calibrate(frames_of(digits[0][100:150], 4)[0], force=True)
    assert 47 <= len(fitted(guard).record.calibration) <= 50


@pytest.mark.parametrize("labelled", [False, True])
def test_a_holdout_that_lacks_most_classes(lenet, digits, labelled):
    x, y = digits
    rows = np.flatnonzero(np.isin(y, (0, 6)))[:150]
    with pytest.warns(dg.DepthguardWarning, match="covers only [2-5] of the model's 10 classes"):
        dg.Guard(lenet, "softmax").fit((x[rows], y[rows] if labelled else None))


def test_a_model_that_gives_one_class(lenet, digits):
    shift = nn.Linear(10, 10)
    shift.weight.data = torch.eye(10)
    shift.bias.data = 100 * torch.eye(10)[3]
    with pytest.warns(dg.DepthguardWarning, match="predicts class 3 for 100%"):
        dg.Guard(dg.Classifier(nn.Sequential(lenet.model, shift)), "softmax").fit(digits[0][:100])
