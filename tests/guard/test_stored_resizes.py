"""Stored guards keep their resize. `stored/resizes` holds them, with their scores of the pictures below."""

import json
import runpy
from pathlib import Path

import numpy as np
import PIL
import pytest
from PIL import Image

import depthguard as dg

SCRIPT = runpy.run_path(str(Path(__file__).with_name("make_stored.py")))
FOLDER = SCRIPT["STORED"] / "resizes"

# The scores are from Pillow 13, which resizes the tall picture's columns first, and so rounds it differently.
COMPARED = [0, 1, 2, 3] if int(PIL.__version__.split(".")[0]) >= 13 else [0, 1, 3]
EXPECTED = {
    name: np.take(scores, COMPARED)
    for name, scores in json.loads((FOLDER / "scores.json").read_text()).items()
}


def shrunk(picture):
    return picture.resize((12, 12), Image.Resampling.BOX)


def pictures():
    _, images = SCRIPT["stored_problem"]()
    mosaic = np.vstack([np.hstack(list(row)) for row in images.numpy().reshape(4, 6, *images.shape[1:])])
    side = images.shape[1]

    return [
        Image.fromarray(mosaic[:rows, :columns])
        for rows, columns in [(side, side), (17, 38), (41, 20), (9, 7)]
    ]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_guard_keeps_its_resize(name, tmp_path):
    model = SCRIPT["stored_problem"]()[0].model
    classifier = dg.Classifier(model, preprocess=shrunk if name == "v3-function" else None)
    guard = dg.Guard.load(FOLDER / f"{name}.safetensors", classifier)
    guard.save(tmp_path / "guard")

    for opened in (guard, dg.Guard.load(tmp_path / "guard", classifier)):
        assert opened.check(pictures()).score[COMPARED] == pytest.approx(EXPECTED[name], abs=1e-4)


def test_a_stored_guard_takes_the_option_that_names_its_crop_and_no_other():
    model = SCRIPT["stored_problem"]()[0].model

    guard = dg.Guard.load(FOLDER / "v2-plain.safetensors", dg.Classifier(model, resize="crop"))
    assert guard.check(pictures()).score[COMPARED] == pytest.approx(EXPECTED["v2-plain"], abs=1e-4)

    with pytest.raises(dg.DepthguardError, match="was fitted with the resize 'crop, bilinear'"):
        dg.Guard.load(FOLDER / "v2-plain.safetensors", dg.Classifier(model, resize="stretch"))
