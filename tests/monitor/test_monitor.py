"""The public class, on real images."""

import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import depthguard as dg
from depthguard.api.guard import fitted, guard_of
from depthguard.data import corruptions
from depthguard.guard.file.stored import GUARD_FILE
from depthguard.monitor.clusters import MARKING_SIZES

pytestmark = pytest.mark.filterwarnings("error::depthguard.DepthguardWarning", "ignore:the model predicts")

FREE = MARKING_SIZES[0] - 1  # so many variants are never marked
SURE = MARKING_SIZES[-1]  # and this one always is


def tiny_classifier(channels):
    return dg.Classifier(nn.Sequential(nn.Conv2d(channels, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()))


def as_floats(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


@pytest.fixture(scope="module")
def cifar_guard(cifar10):
    """Links do not depend on the model."""
    return dg.Guard(tiny_classifier(3), "softmax").fit(cifar10[0][:500])


def test_the_verdicts_are_the_guards(digit_guard, digits):
    images = digits[0][700:720]
    expected = digit_guard.check(images, fpr=0.2, explain=True)
    verdicts = dg.Monitor(digit_guard).check(images, "alice", fpr=0.2, explain=True)

    for name, value in vars(expected).items():
        np.testing.assert_equal(getattr(verdicts, name), value)
    assert verdicts.probing.tolist() == [False] * 20


def test_variants_are_marked_across_clients_and_stay_marked(small_guard, digits, probes):
    monitor = dg.Monitor(small_guard)
    variants = probes(digits[0][900], 30)

    probing = monitor.check(variants, client=range(30)).probing
    assert not probing[:FREE].any() and probing[SURE - 1 :].all()
    assert (np.diff(probing.astype(int)) >= 0).all()

    assert not monitor.check(digits[0][1000:1200]).probing.any()
    assert monitor.check(np.stack([variants[0], digits[0][900]])).probing.all()


def test_an_empty_id_is_no_client(small_guard, digits, probes):
    monitor = dg.Monitor(small_guard)
    assert monitor.check(probes(digits[0][900], 40), client="").probing[-1]

    assert not monitor.check(digits[0][1000:1005], client="").probing.any()


def test_steps_under_one_level_are_not_repeats(small_guard, digits):
    x = as_floats(digits[0][900:901]) + 1e-4 * torch.rand(SURE, 1, 28, 28)

    assert dg.Monitor(small_guard).check(x.clamp(0, 1)).probing[-1]


def test_the_moment_of_the_mark_varies(small_guard, digits, probes):
    monitor = dg.Monitor(small_guard)
    moments = {monitor.check(probes(image, SURE)).probing.argmax() for image in digits[0][900:912]}

    assert len(moments) >= 4


@pytest.mark.parametrize("holdout", [100, 500])
def test_digits_and_blank_images_are_not_marked(lenet, digits, holdout):
    monitor = dg.Monitor(dg.Guard(lenet, "softmax").fit(digits[0][:holdout]))
    blanks = np.arange(0, 256, 4, np.uint8)[:, None, None, None] * np.ones((28, 28, 1), np.uint8)

    assert not monitor.check(digits[0][500:], client="alice").probing.any()
    assert not monitor.check(blanks).probing.any()


def test_repeats_and_a_few_copies_are_not_marked(cifar_guard, cifar10):
    x = as_floats(cifar10[0][500:4000])
    copies = [corruptions.jpeg(x[:200], quality) for quality in (95, 90, 80, 70, 50)]
    stream = torch.cat([x, *copies, x[:1].expand(300, -1, -1, -1)])

    assert not dg.Monitor(cifar_guard).check(stream[torch.randperm(len(stream))]).probing.any()


def test_a_shared_caption_or_frame_is_not_marked(cifar_guard, cifar10):
    x = as_floats(cifar10[0][500:1100])
    stream = torch.cat([corruptions.caption(x[:300], 1 / 6), corruptions.borders(x[300:], 1 / 16)])

    assert not dg.Monitor(cifar_guard).check(stream).probing.any()


@pytest.mark.parametrize(
    ("disguise", "queries"),
    [
        (lambda picture: picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT), SURE),
        (lambda picture: picture.rotate(0, translate=(4, -4)), SURE),
        (lambda picture: np.roll(picture, 14, 1), SURE),
        (lambda picture: picture.rotate(15, Image.Resampling.BILINEAR), 200),
    ],
    ids=["mirrored", "shifted", "rolled", "turned"],
)
def test_a_search_on_a_stand_in_marks_the_real_image(cifar_guard, cifar10, probes, disguise, queries):
    monitor = dg.Monitor(cifar_guard)
    real = cifar10[0][600:603]
    for image in real:
        monitor.check(probes(np.asarray(disguise(Image.fromarray(image))), queries))

    assert monitor.check(real).probing.all()


def test_a_probe_in_a_later_frame_is_marked_and_one_animation_is_not(small_guard, digits, probes, tmp_path):
    def animation(frames):
        pictures = [Image.fromarray(frame[..., 0]) for frame in frames]
        file = io.BytesIO()
        pictures[0].save(file, "TIFF", save_all=True, append_images=pictures[1:])

        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.tiff"
        path.write_bytes(file.getvalue())
        return path

    x = digits[0]
    monitor = dg.Monitor(small_guard)
    assert monitor.check([animation(probes(x[900], 30))]).probing.tolist() == [False]

    files = [animation(frames) for frames in zip(x[1000:], probes(x[901], SURE), strict=False)]
    assert monitor.check(files).probing[-1]


def test_threads_lose_no_query(small_guard, digits, probes):
    monitor = dg.Monitor(small_guard)
    variants = probes(digits[0][900], 40)
    in_order = dg.Monitor(small_guard).check(variants).probing

    monitor.check(variants[:1])  # the first member settles the size at which the cluster is marked
    with ThreadPoolExecutor(4) as pool:
        probing = list(pool.map(lambda image: monitor.check(image[None]).probing[0], variants[1:]))

    assert sum(probing) == in_order.sum()


def test_the_history_outlives_a_restart_and_a_refit(small_guard, lenet, digits, probes, tmp_path):
    monitor = dg.Monitor(small_guard)
    monitor.check(probes(digits[0][900], SURE))
    monitor.save(tmp_path / "history")

    refitted = dg.Guard(lenet, "softmax", seed=1).fit(digits[0][300:600])
    monitor.guard = refitted

    for later in (monitor, dg.Monitor.load(tmp_path / "history", refitted, capacity=500)):
        assert later.check(np.stack([digits[0][900], digits[0][901]])).probing.tolist() == [True, False]


@pytest.mark.parametrize("shape", [(2, 9, 12), (5, 70, 40)])
def test_any_size_and_channels(shape):
    x = torch.rand(101, *shape)
    monitor = dg.Monitor(dg.Guard(tiny_classifier(shape[0]), "softmax").fit(x[:60]))

    assert not monitor.check(x[60:]).probing.any()
    assert monitor.check((x[0] + 0.01 * torch.randn(SURE, *shape)).clamp(0, 1)).probing[-1]


def test_a_guard_without_the_measurement_is_cautious_until_it_is_calibrated(
    small_guard, lenet, digits, probes, tmp_path
):
    small_guard.save(tmp_path / "guard")
    _, config, tensors = GUARD_FILE.read(tmp_path / "guard")
    del tensors[config["guard"].pop("likeness")]
    GUARD_FILE.write(tmp_path / "guard", config, tensors)
    guard = dg.Guard.load(tmp_path / "guard", lenet)

    with pytest.warns(dg.DepthguardWarning, match="calibrate it"):
        monitor = dg.Monitor(guard)
    assert not monitor.check(digits[0][1000:1500]).probing.any()
    assert monitor.check(probes(digits[0][900], SURE)).probing[-1]

    assert guard.describe()["likeness"] is None
    assert 0.25 < guard.calibrate(digits[0][300:600]).describe()["likeness"] < 0.55
    dg.Monitor(guard)


def test_a_fixed_camera_warns_and_is_not_marked(lenet, digits):
    frames = np.repeat(digits[0][:1], 500, 0) * 0.8 + np.random.default_rng(0).normal(20, 2, (500, 28, 28, 1))
    frames = frames.astype(np.uint8)
    with pytest.warns(dg.DepthguardWarning, match="near-duplicates"):
        guard = dg.Guard(lenet, "softmax").fit(frames[:200])

    with pytest.warns(dg.DepthguardWarning, match="alike by nature"):
        monitor = dg.Monitor(guard)
    assert not monitor.check(frames[200:], client="camera").probing.any()


def test_a_rare_group_of_near_duplicates_warns(small_guard):
    parts = fitted(small_guard)
    levels = torch.cat([torch.full((1990,), 0.2), torch.full((10,), 0.9)])

    with pytest.warns(dg.DepthguardWarning, match=r"0\.5% of the guard's clean images"):
        dg.Monitor(guard_of(replace(parts, record=replace(parts.record, likeness=levels))))


def test_copies_of_one_calibration_image_do_not_blind_the_monitor(digits, probes):
    images = digits[0]
    with pytest.warns(dg.DepthguardWarning):
        guard = dg.Guard(tiny_classifier(1), "softmax").fit(
            np.concatenate([images[:500], probes(images[0], 12)])
        )

    with pytest.warns(dg.DepthguardWarning, match=r"2\.5% of the guard's clean images"):
        monitor = dg.Monitor(guard)

    noisy = as_floats(images[900:901]) + 0.05 * torch.randn(SURE, 1, 28, 28)
    assert monitor.check(noisy.clamp(0, 1)).probing[-1]
    assert guard.describe()["likeness"] < 0.55


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"false_marks": 5}, "false_marks=5"),
        ({"capacity": 10}, "at least 100"),
        ({"capacity": 10**15}, "too large"),
        ({"lifetime": float("nan")}, "seconds"),
    ],
)
def test_bad_settings_are_refused(small_guard, options, cause):
    with pytest.raises(dg.DepthguardError, match=cause):
        dg.Monitor(small_guard, **options)


def test_bad_arguments_are_refused_and_nothing_is_remembered(small_guard, lenet, digits, probes):
    for guard, cause in [(Path("guard.safetensors"), "needs a Guard"), (dg.Guard(lenet), "not fitted")]:
        with pytest.raises(dg.DepthguardError, match=cause):
            dg.Monitor(guard)

    monitor = dg.Monitor(small_guard)
    for client, cause in [(["a", "b"], "2 client ids for 30 images"), (1.5, "a client id is a float")]:
        with pytest.raises(dg.DepthguardError, match=cause):
            monitor.check(probes(digits[0][900], 30), client)

    assert not monitor.check(digits[0][900:901]).probing.any()
