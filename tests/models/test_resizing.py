"""The owner's preprocessing, against Pillow and OpenCV themselves, from the fit to a saved guard."""

import csv

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn

import depthguard as dg
from depthguard.models.linear_resize import LinearResize
from depthguard.models.resizing import as_pixels

MEAN = np.float32([0.485, 0.456, 0.406])
STD = np.float32([0.229, 0.224, 0.225])
SIZES = [(64, 48), (37, 91), (24, 16), (11, 9), (300, 7)]

CODE = """
import torch

def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 24, 4))

def stretched(picture):
    return picture.resize((24, 16))

def nearest(picture):
    return picture.resize((24, 16), 0)
"""


def network(channels=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(channels, 4, 3), nn.Flatten(), nn.Linear(4 * 14 * 22, 4)).eval()


def noise(size, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


HOLDOUT = [noise(SIZES[seed % 3], seed) for seed in range(60)]


def fitted(classifier, holdout=HOLDOUT):
    return dg.Guard(classifier, "softmax").fit(holdout)


def logits(values, channels=3):
    """The owner's own call of the model, on H×W×C values."""
    with torch.no_grad():
        return network(channels)(torch.tensor(np.atleast_3d(values)).float().permute(2, 0, 1)[None]).numpy()


def letterbox(picture):
    values = np.asarray(picture)
    scale = min(16 / picture.height, 24 / picture.width)
    height = max(round(picture.height * scale), 1)
    width = max(round(picture.width * scale), 1)

    small = cv2.resize(values, (width, height))
    return cv2.copyMakeBorder(small, 0, 16 - height, 0, 24 - width, cv2.BORDER_CONSTANT, value=(114,) * 3)


def normalised(picture):
    return torch.from_numpy((letterbox(picture) / np.float32(255) - MEAN) / STD).permute(2, 0, 1)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("resize", ["stretch", "letterbox"])
def test_a_saved_guard_resizes_as_pillow_does(resize, interpolation, tmp_path):
    classifier = dg.Classifier(network(), size=(16, 24), resize=resize, interpolation=interpolation)
    fitted(classifier).save(tmp_path / "guard")
    guard = dg.Guard.load(tmp_path / "guard", dg.Classifier(network()))

    resample = Image.Resampling[interpolation.upper()]
    for picture in map(noise, SIZES):
        theirs = (
            ImageOps.pad(picture, (24, 16), resample)
            if resize == "letterbox"
            else picture.resize((24, 16), resample)
        )
        assert np.allclose(guard.check(picture).logits, logits(np.asarray(theirs) / 255), atol=1e-5)


def test_a_narrow_strip_is_cropped_without_a_huge_picture():
    strip = Image.new("RGB", (900_000, 1), "white")
    preprocessing = dg.Classifier(network(), size=224, resize="crop").preprocessing

    assert torch.equal(preprocessing.fit_picture(strip), torch.ones(3, 224, 224))


@pytest.mark.parametrize("holdout", [HOLDOUT, np.zeros((60, 20, 20, 3), np.uint8)], ids=["files", "arrays"])
def test_the_resize_is_never_guessed(holdout):
    with pytest.raises(dg.DepthguardError, match=r"--resize crop, stretch or letterbox.*--preprocess"):
        fitted(dg.Classifier(network(), size=(16, 24)), holdout)


def test_a_guard_that_never_resized_refuses_another_size_until_it_is_told_how(tmp_path):
    fitted(dg.Classifier(network()), HOLDOUT[2::3] + [noise((24, 16), seed) for seed in range(99, 140)]).save(
        tmp_path / "guard"
    )
    picture = noise((64, 48))

    with pytest.raises(dg.DepthguardError, match=r"48×64 pixels and the model takes 16×24.*--resize"):
        dg.Guard.load(tmp_path / "guard", dg.Classifier(network())).check(picture)

    guard = dg.Guard.load(tmp_path / "guard", dg.Classifier(network(), preprocess=letterbox))
    assert np.allclose(guard.check(picture).logits, logits(letterbox(picture) / 255), atol=1e-5)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (letterbox, {"mean": MEAN, "std": STD}),
        (lambda picture: Image.fromarray(letterbox(picture)), {"mean": MEAN, "std": STD}),
        (lambda picture: torch.tensor(letterbox(picture)).permute(2, 0, 1) / 255, {"mean": MEAN, "std": STD}),
        (normalised, {}),
        (normalised, {"mean": MEAN, "std": STD}),
        (lambda picture: normalised(picture)[None].numpy(), {}),
    ],
)
def test_an_own_function_gives_the_owners_logits(function, options, tmp_path):
    fitted(dg.Classifier(network(), preprocess=function, **options)).save(tmp_path / "guard")
    guard = dg.Guard.load(tmp_path / "guard", dg.Classifier(network(), preprocess=function))

    for picture in map(noise, SIZES):
        expected = logits((letterbox(picture) / 255 - MEAN) / STD)
        assert np.allclose(guard.check(picture).logits, expected, atol=1e-4)


def test_a_function_gets_every_file_and_no_array_of_the_models_size():
    def inverted(picture):
        picture.thumbnail((24, 24))  # in place
        return ImageOps.invert(picture.resize((24, 16)))

    guard = fitted(dg.Classifier(network(), preprocess=inverted))
    sized = noise((24, 16))
    large = noise((64, 48))

    assert np.allclose(guard.check(sized).logits, logits(1 - np.asarray(sized) / 255), atol=1e-5)
    assert np.allclose(
        guard.check(np.asarray(sized)[None]).logits, logits(np.asarray(sized) / 255), atol=1e-5
    )
    assert np.array_equal(guard.check(large).logits, guard.check(np.asarray(large)[None]).logits)
    assert large.size == (64, 48)


def test_a_function_for_a_grey_model():
    picture = noise((64, 48))

    def green(picture):
        return cv2.resize(np.asarray(picture)[..., 1], (24, 16))

    guard = fitted(dg.Classifier(network(1), preprocess=green))
    assert np.allclose(guard.check(picture).logits, logits(green(picture) / 255, 1), atol=1e-5)

    guard = fitted(dg.Classifier(network(1), preprocess=lambda picture: picture.resize((24, 16))))
    expected = logits(np.asarray(picture.convert("L").resize((24, 16))) / 255, 1)
    assert np.allclose(guard.check(picture).logits, expected, atol=1e-5)


def standardised(picture):
    values = letterbox(picture).astype(float)
    return (values - values.mean()) / (values.std() + 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"preprocess": normalised, "mean": 0.5, "std": 0.5}, "leave out --mean and --std"),
        ({"preprocess": standardised}, "beyond those of black and white"),
        ({"preprocess": letterbox, "size": 32}, "gives 16×24 pixels"),
        ({"preprocess": letterbox, "resize": "crop"}, "leave out --resize"),
        ({"preprocess": lambda picture: None}, "returned a NoneType"),
        ({"preprocess": lambda picture: picture.shape}, "raised AttributeError"),
        ({"preprocess": lambda picture: np.random.rand(3, 16, 24)}, "other pixels each time"),
        ({"preprocess": "file.py:function"}, "give a function"),
        ({"resize": "squash"}, "crop, stretch or letterbox"),
        ({"resize": "crop", "interpolation": "area"}, "nearest, bilinear, bicubic or lanczos"),
        ({"interpolation": "bicubic"}, "needs --resize"),
    ],
)
def test_what_cannot_be_right_is_refused(options, cause):
    with pytest.raises(dg.DepthguardError, match=cause):
        dg.Classifier(network(), **options)


@pytest.mark.parametrize(
    ("then", "now", "cause"),
    [
        ({"preprocess": letterbox}, {}, "the function letterbox.*--preprocess"),
        ({"preprocess": letterbox}, {"resize": "letterbox"}, "--preprocess"),
        (
            {"preprocess": letterbox},
            {"preprocess": lambda picture: letterbox(picture)[:, ::-1]},
            "other pixels",
        ),
        ({"resize": "crop"}, {"resize": "stretch"}, "'crop, bilinear', not 'stretch, bilinear'"),
        ({"resize": "crop"}, {"preprocess": letterbox}, "not 'the function letterbox'"),
    ],
)
def test_a_guard_refuses_another_preprocessing(then, now, cause, tmp_path):
    fitted(dg.Classifier(network(), size=(16, 24), **then)).save(tmp_path / "guard")

    with pytest.raises(dg.DepthguardError, match=cause):
        dg.Guard.load(tmp_path / "guard", dg.Classifier(network(), **now))


def test_the_command_line_runs_a_function_only_when_it_is_named(cli, tmp_path):
    code = tmp_path / "own.py"
    code.write_text(CODE)
    (tmp_path / "files").mkdir()
    for index, picture in enumerate(HOLDOUT):
        picture.save(tmp_path / f"files/{index}.png")

    model = ("--model", f"{code}:build")
    fit = ("fit", *model, "--data", tmp_path / "files", "--detector", "softmax", "--out")

    def scan(guard, *flags):
        status, rows, error = cli("scan", tmp_path / guard, tmp_path / "files", *model, *flags)
        return [row["score"] for row in csv.DictReader(rows.splitlines())] if status == 0 else error

    assert cli(*fit, tmp_path / "own", "--preprocess", f"{code}:stretched")[0] == 0
    assert (
        cli(
            *fit,
            tmp_path / "built-in",
            "--size",
            "16x24",
            "--resize",
            "stretch",
            "--interpolation",
            "bicubic",
        )[0]
        == 0
    )
    assert cli(*fit, tmp_path / "like", "--like", tmp_path / "built-in")[0] == 0

    scores = scan("own", "--preprocess", f"{code}:stretched")
    assert len(scores) == 60
    assert (
        scores
        == scan("built-in")
        == scan("like")
        == scan("built-in", "--resize", "stretch", "--size", "16×24")
    )

    assert "--preprocess" in scan("own")
    assert "other pixels" in scan("own", "--preprocess", f"{code}:nearest")
    assert "was fitted with" in scan("built-in", "--interpolation", "nearest")
    assert "HEIGHTxWIDTH" in scan("built-in", "--size", "16x")
    assert "--preprocess" in cli(*fit, tmp_path / "again", "--like", tmp_path / "own")[2]


def opencv_grey(picture):
    return cv2.resize(cv2.cvtColor(np.asarray(picture), cv2.COLOR_RGB2GRAY), (32, 32))


def opencv_padded(picture):
    return cv2.copyMakeBorder(cv2.resize(np.asarray(picture), (24, 32))[..., ::-1], 0, 0, 0, 8, 0)


@pytest.mark.parametrize("size", [(75, 56), (56, 100)])
@pytest.mark.parametrize(
    "options",
    [
        {"size": 32, "resize": "crop"},
        {"size": (32, 48), "resize": "stretch", "interpolation": "bicubic"},
        {"size": 32, "resize": "letterbox"},
        {"preprocess": opencv_grey},
        {"preprocess": opencv_padded},
    ],
)
def test_the_linear_resize_is_near_the_real_one(options, size):
    preprocessing = dg.Classifier(network(), **options).preprocessing
    picture = noise(size[::-1])

    real = preprocessing.fit_picture(picture)
    near = LinearResize.near(preprocessing, size)(as_pixels(picture)[None])[0]

    assert np.corrcoef(real.flatten(), near.flatten())[0, 1] > 0.97
