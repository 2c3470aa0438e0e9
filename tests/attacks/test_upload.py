"""Attacks on the file, judged by opening the saved file as a service would."""

import csv
import io

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import depthguard as dg
from depthguard.attacks.registry import ATTACKS, Attack
from depthguard.data.uploads import Encoder

SIZES = [(56, 56), (60, 48), (45, 64)]
STRONG = {
    "fgsm": "eps=0.3",
    "deepfool": "steps=20",
    "cw": "target=next,confidence=2,steps=15,searches=2",
    "square": "eps=0.4,steps=30",
    "nes": "eps=0.4,steps=4,queries=10",
    "hopskipjump": "steps=2,queries=10",
    "spatial": "steps=10,rotation=90",
    "edits": "steps=8",
    "flow": "shift=3,steps=8",
    "colour": "eps=0.6,steps=8",
    "patch": "area=0.2,steps=8",
    "sparse": "pixels=200,steps=8",
    "universal": "eps=0.5,epochs=5",
    "substitute": "eps=0.5",
}


def opencv(picture):
    return cv2.resize(np.asarray(picture.convert("L")), (28, 28))


def pillow(picture):
    return np.asarray(picture.convert("L").resize((28, 28), Image.Resampling.BILINEAR))


@pytest.fixture(scope="module")
def photos(digits):
    """Digits as files of several sizes, all larger than the model's input."""
    pictures = [Image.fromarray(x[..., 0]).resize(SIZES[row % 3]) for row, x in enumerate(digits[0][:400])]
    return pictures, digits[1][:400]


@pytest.fixture(scope="module")
def stretching(lenet_weights):
    return dg.load_classifier("zoo:lenet5", lenet_weights, resize="stretch")


@pytest.fixture(scope="module")
def folder(photos, tmp_path_factory):
    path = tmp_path_factory.mktemp("photos")
    for row, (picture, label) in enumerate(zip(*photos, strict=True)):
        part = path / ("holdout" if row < 340 else "test") / str(label)
        part.mkdir(parents=True, exist_ok=True)
        picture.save(part / f"{row}.jpg", quality=90)
    return path


def first(photos, count):
    return photos[0][:count], photos[1][:count]


def served(classifier, resize, content):
    """The pixels and the label that a service gets from an upload."""
    pixels = resize(Image.open(io.BytesIO(content)))
    with torch.no_grad():
        return pixels, int(classifier.model(torch.tensor(pixels)[None, None] / 255).argmax())


@pytest.mark.parametrize("name", sorted(ATTACKS.keys() - {"brendel-bethge"}))
def test_every_attack_works_on_files(name, stretching, photos, lenet_weights):
    options = STRONG.get(name, "eps=0.3,steps=8")
    if name == "transfer":
        options += f",model=zoo:lenet5,weights={lenet_weights}"

    result = dg.attack(stretching, first(photos, 12), f"{name}:{options},upload=jpeg80")

    assert result.success.any()
    for row, content in enumerate(result.files):
        if content is not None:
            pixels, label = served(stretching, pillow, content)
            saved = Image.open(io.BytesIO(content))
            assert (saved.format, saved.size) == ("JPEG", photos[0][row].size)
            assert np.array_equal(pixels, result.x[row, ..., 0])
            assert result.success[row] == (
                label == (result.y[row] + 1) % 10 if name == "cw" else label != result.y[row]
            )


@pytest.mark.parametrize("survive", ["", ",survive=jitter,views=2"])
def test_the_budget_holds_on_the_file_and_gradients_pass_an_own_function(survive, lenet_weights, photos):
    classifier = dg.load_classifier("zoo:lenet5", lenet_weights, preprocess=opencv)
    pictures = [picture.convert("RGB") for picture in photos[0][:24]]

    result = dg.attack(classifier, (pictures, photos[1][:24]), f"pgd:eps=64/255,steps=10,upload=png{survive}")
    on_pixels = dg.attack(classifier, (pictures, photos[1][:24]), f"pgd:eps=64/255,steps=10{survive}")

    assert result.success.mean() >= on_pixels.success.mean() - 0.1 > 0.3
    for row in np.flatnonzero(result.success):
        change = np.asarray(Image.open(io.BytesIO(result.files[row])), int) - np.asarray(pictures[row])
        assert np.abs(change).max() == 64
        assert served(classifier, opencv, result.files[row])[1] != result.y[row]


def test_an_image_that_the_model_has_wrong_is_not_attacked(stretching, photos):
    pictures, labels = first(photos, 3)
    result = dg.attack(stretching, (pictures, (labels + 1) % 10), "fgsm:upload=png")

    assert result.files == [None] * 3 and not result.success.any()
    assert np.array_equal(result.x[..., 0], [pillow(picture) for picture in pictures])


def test_a_large_file_can_be_shrunk_first(stretching, photos):
    result = dg.attack(stretching, [photos[0][0].resize((300, 200))], "fgsm:upload=png,file_side=50")

    assert Image.open(io.BytesIO(result.files[0])).size == (75, 50)


def test_the_substitute_needs_no_gradient_and_beats_noise(lenet, digits):
    blind = dg.Classifier(lambda x: lenet(torch.from_numpy(x)).numpy())
    x, y = digits[0][:200], digits[1][:200]
    noise = 51 * np.random.default_rng(0).choice([-1, 1], x.shape)

    by_chance = lenet(torch.tensor((x + noise).clip(0, 255)).permute(0, 3, 1, 2) / 255).argmax(1).numpy() != y
    assert dg.attack(blind, (x, y), "substitute:eps=51/255").success.mean() > by_chance.mean() + 0.1


def test_specs_that_differ_in_the_file_have_other_keys():
    specs = ["pgd", "pgd:upload=png", "pgd:upload=jpeg", "pgd:upload=jpeg75", "pgd:upload=png,file_side=99"]

    assert len({Attack.parse(spec).canonical for spec in specs}) == 5
    assert Attack.parse("pgd:upload=JPG").canonical == Attack.parse("pgd:upload=jpeg90").canonical


@pytest.mark.parametrize(
    ("spec", "options", "cause"),
    [
        ("pgd:upload=gif", {}, "png, jpeg"),
        ("pgd:upload=jpeg0", {}, "from 1 to 100"),
        ("pgd:file_side=50", {}, "needs the option upload"),
        ("pgd:upload=png", {"rounded": False}, "leave out --float"),
    ],
)
def test_a_bad_upload_names_its_cause(spec, options, cause, stretching, photos):
    with pytest.raises(dg.DepthguardError, match=cause):
        dg.attack(stretching, first(photos, 2), spec, **options)


def test_the_main_job_on_photographs(cli, folder, lenet_weights, tmp_path):
    model = ("--model", "zoo:lenet5", "--weights", lenet_weights, "--resize", "stretch")
    guard = tmp_path / "guard"
    assert cli("fit", *model, "--data", folder / "holdout", "--effort", "quick", "--out", guard)[0] == 0

    attack = ("attack", *model, "--data", folder / "test", "--attack", "pgd:eps=0.25,steps=8,upload=jpeg")
    assert cli(*attack, "--out", tmp_path / "attacked")[0] == 0
    assert "not an empty folder" in cli(*attack, "--out", tmp_path / "attacked")[2]

    def scanned(path):
        return list(csv.DictReader(cli("scan", guard, path)[1].splitlines()))

    rows = scanned(tmp_path / "attacked")
    assert len(rows) > 40
    assert all(row["label"] != row["input"].split("/")[-2] for row in rows)
    assert np.mean([row["flagged"] == "true" for row in rows]) > 0.8
    assert np.mean([row["flagged"] == "true" for row in scanned(folder / "test")]) < 0.2


def test_photographs_are_evaluated_as_uploads_and_arrays_are_not(stretching, folder, digits, tmp_path):
    guard = dg.Guard(stretching, "softmax").fit(folder / "holdout")
    options = {"max_attacked": 3, "adaptive": False, "cache": tmp_path}

    results = dg.evaluate(guard, folder / "test", **options)
    families = {facts["family"] for facts in results["attacks"].values()}

    assert results["suite"] == "uploads"
    assert families == {
        "iterated",
        "one-step",
        "smooth",
        "flow",
        "colour",
        "patch",
        "minimal",
        "transfer",
        "edits",
    }
    assert dg.evaluate(guard, folder / "test", **options)["attacks"] == results["attacks"]
    assert dg.evaluate(guard, digits[0][500:530], **options)["suite"] == "quick"


def test_only_photographs_train_through_an_encoder(stretching, photos, digits, monkeypatch):
    saved = []
    reopened = Encoder.reopened
    monkeypatch.setattr(Encoder, "reopened", lambda *given: saved.append(given[1].shape) or reopened(*given))

    def fit(detector, holdout):
        saved.clear()
        dg.Guard(stretching, f"{detector}:effort=quick,signals=confidence").fit(holdout)
        return [shape[:0:-1] for shape in saved]

    edits = fit("fusion-clean", first(photos, 60))
    assert set(edits) == set(SIZES)
    assert len(fit("fusion", first(photos, 60))) > 2 * len(edits)
    assert not fit("fusion", (digits[0][:60], digits[1][:60]))
