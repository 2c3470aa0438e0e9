"""The guard checks the pixels that the model gets, and keeps its rate on files with several readings."""

import io
import struct
import zipfile

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import depthguard as dg
from depthguard.api.guard import fitted

NOISE = np.random.default_rng(0).integers(0, 256, (28, 28), np.uint8)


def png(pixels, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def orientation(kind, value, rest=b""):
    entry = struct.pack("<IHHHI", 8, 1, 274, kind, 1) + value.ljust(4, b"\0")
    return b"Exif\0\0II*\0" + entry + bytes(4) + rest


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def pictures(digits, count):
    return [Image.fromarray(x[..., 0]) for x in digits[0][:count]]


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.npz", "a.parquet", "a.csv"])
def test_a_picture_is_checked_whatever_its_name_and_its_tail(
    digit_guard, digit_guard_file, digits, cli, tmp_path, name
):
    with zipfile.ZipFile(tail := io.BytesIO(), "w") as archive:
        archive.writestr("a.png", png(digits[0][0, ..., 0]))
    (tmp_path / name).write_bytes(png(NOISE) + tail.getvalue())

    assert digit_guard.check(tmp_path / name).score == digit_guard.check(png(NOISE)).score
    assert ",true," in cli("scan", digit_guard_file, tmp_path / name)[1]


def test_an_orientation_that_is_a_fraction_hides_no_reading(digit_guard, digits):
    x = digits[0][700:740, ..., 0]
    as_fraction = orientation(5, struct.pack("<I", 26), struct.pack("<II", 2, 1))

    tagged = digit_guard.check([png(image, exif=as_fraction) for image in x]).score
    either = np.maximum(*(digit_guard.check(images[..., None]).score for images in (x, x[..., ::-1])))

    assert tagged == pytest.approx(either, abs=1e-3)


def test_phone_portraits_keep_the_rate_though_the_holdout_had_none(lenet, digits):
    guard = dg.Guard(lenet, "softmax").fit(digits[0][:600])
    files = [png(np.rot90(x[..., 0]), exif=orientation(3, b"\6")) for x in digits[0][700:1100]]

    assert guard.check(np.rot90(digits[0][700:1100], 1, (1, 2))).flagged.mean() > 0.2
    assert guard.check(files).flagged.mean() < 0.09


@pytest.mark.parametrize("fpr", [0.01, 0.02, 0.05])
def test_a_tagged_file_is_flagged_though_a_few_honest_ones_score_higher(lenet, digits, fpr):
    guard = dg.Guard(lenet, "softmax", fpr).fit(digits[0][:1500])
    honest = fitted(guard).record.several_readings.numpy()

    files = [png(np.rot90(x[..., 0]), exif=orientation(3, b"\6")) for x in digits[0][1500:]]
    verdicts = guard.check(files)
    n_higher = (honest >= verdicts.score[:, None]).sum(1)

    assert verdicts.flagged[(n_higher > 0) & (n_higher < 5)].any()
    assert verdicts.flagged.tolist() == (n_higher < 5).tolist()


@pytest.mark.parametrize(
    "file",
    [
        b"P5 28 28 1\n" + NOISE.tobytes(),
        tiff(np.dstack([NOISE] * 3 + [0 * NOISE]), photometric="rgb", extrasamples=["assocalpha"]),
        tiff(NOISE, photometric="palette", colormap=np.tile(np.arange(256, dtype=np.uint16), (3, 1))),
    ],
    ids=["white of 1", "over its opacity", "faint palette"],
)
def test_a_file_that_libraries_read_differently_is_refused(digit_guard, file):
    with pytest.raises(dg.DepthguardError, match="save it"):
        digit_guard.check(file)


def test_a_function_gets_a_palette_picture_as_its_service_opens_it(lenet, digits):
    def prepared(picture):
        return picture.resize((28, 28)).convert("L")

    guard = dg.Guard(dg.Classifier(lenet.model, preprocess=prepared), "softmax").fit(pictures(digits, 80))
    hiding = digits[0][90, ..., 0].repeat(8, 0).repeat(8, 1)
    hiding[4::8, 4::8] = digits[0][91, ..., 0]
    Image.fromarray(hiding).convert("P").save(file := io.BytesIO(), "PNG")

    assert digits[1][90] != digits[1][91] == guard.check(file.getvalue()).label[0]


def test_a_function_that_gives_bgr_reads_an_array_as_its_picture():
    def prepared(picture):
        return torch.tensor(np.array(picture.resize((8, 8)))).permute(2, 0, 1).flip(0) - 110.0

    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3))
    x = np.random.default_rng(0).integers(0, 256, (80, 8, 8, 3), np.uint8)
    guard = dg.Guard(dg.Classifier(model, preprocess=prepared), "softmax").fit(list(map(Image.fromarray, x)))
    expected = model(prepared(Image.fromarray(x[0]))[None]).detach()

    for image in (x[:1], Image.fromarray(x[0])):
        assert np.allclose(guard.check(image).logits, expected, atol=1e-2)


def test_a_function_that_fails_on_a_black_picture_serves(lenet, digits):
    def trimmed(picture):
        grey = picture.convert("L")
        left, top, right, bottom = grey.getbbox()
        return grey.crop((left, top, right, bottom)).resize((28, 28))

    images = pictures(digits, 80)
    guard = dg.Guard(dg.Classifier(lenet.model, preprocess=trimmed), "softmax").fit(images)
    x = torch.tensor(np.array(trimmed(images[0])))[None, None] / 255

    assert np.allclose(guard.check(images[0]).logits, lenet(x), atol=1e-4)


def test_text_that_is_no_path_is_not_repeated_whole(digit_guard):
    for images in ("data:image/png;base64," + "Ab" * 5000, ["Ab/" * 5000]):
        with pytest.raises(dg.DepthguardError, match="decode any base64") as refusal:
            digit_guard.check(images)

        assert len(str(refusal.value)) < 500
