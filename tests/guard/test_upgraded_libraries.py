"""`stored/transformers-4` holds tiny models and their guards, as they were saved with transformers 4.45."""

import json
from pathlib import Path

import numpy as np
import pytest

import depthguard as dg

transformers = pytest.importorskip("transformers")

FOLDER = Path(__file__).with_name("stored") / "transformers-4"
IMAGES = np.random.default_rng(0).integers(0, 256, (130, 16, 16, 3), np.uint8)[120:]


def model(name):
    return transformers.AutoModelForImageClassification.from_pretrained(
        FOLDER / name, attn_implementation="eager"
    )


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize("name", ["vit", "beit", "swin"])
def test_a_guard_knows_its_model_and_its_layers_under_their_new_names(name, version):
    path = FOLDER / f"{name}-v{version}.safetensors"
    expected = np.array(json.loads(path.with_suffix(".json").read_text()))
    scores = dg.Guard.load(path, dg.Classifier(model(name))).check(IMAGES).score

    assert np.allclose(scores, expected, atol=0.02 * expected.std())

    retrained = model(name)
    retrained.classifier.bias.data[0] += 0.01
    with pytest.raises(dg.DepthguardError, match="other weights"):
        dg.Guard.load(path, dg.Classifier(retrained))
