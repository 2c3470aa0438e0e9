"""results.json is what schema.py says, and has all that release 600be77 wrote.

That release wrote stored/results-600be77.json, by running this file as a script.
"""

import json
import types
import typing
from pathlib import Path

import pytest
import torch

import depthguard as dg

STORED = Path(__file__).parent / "stored/results-600be77.json"


def small_run():
    rng = torch.Generator().manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3, bias=False))
    weight = torch.randn(3, 64, generator=rng)
    model[1].weight.data = weight - weight.mean(1, keepdim=True)
    classifier = dg.Classifier(model, classes=["a", "b", "c"])
    x = torch.randint(64, 192, (160, 8, 8, 1), dtype=torch.uint8, generator=rng).numpy()

    guard = dg.Guard(classifier, "softmax", fpr=0.2).fit(x[:130])
    test = x[130:], guard.check(x[130:]).label
    own = dg.attack(classifier, test, "fgsm:eps=12/255")

    return dg.evaluate(guard, test, suite="bare", attacks=["fgsm:eps=8/255", "deepfool"], adversarial=own)


@pytest.fixture(scope="module")
def results():
    return small_run()


def assert_has_type(value, kind, path):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        if value is not None:
            assert_has_type(value, arguments[0], path)
    elif typing.is_typeddict(kind):
        fields = typing.get_type_hints(kind)
        assert kind.__required_keys__ <= value.keys() <= fields.keys(), path
        for key, item in value.items():
            assert_has_type(item, fields[key], f"{path}.{key}")
    elif origin in (list, dict):
        assert type(value) is origin, path
        for key, item in value.items() if origin is dict else enumerate(value):
            assert_has_type(item, arguments[-1], f"{path}.{key}")
    elif kind is not typing.Any:
        assert type(value) is kind, path


def assert_keeps(old, new, path):
    assert type(new) is type(old), path
    if isinstance(old, dict):
        for key in old:
            assert key in new, f"{path}.{key}"
            assert_keeps(old[key], new[key], f"{path}.{key}")
    elif isinstance(old, list) and old:
        assert_keeps(old[0], new[0], f"{path}.0")


def test_the_results_are_plain_values_of_the_declared_types(results):
    from depthguard.evaluation.schema import Results

    assert_has_type(results, Results, "results")


def test_the_format_only_gains_keys(results):
    stored = json.loads(STORED.read_text())
    assert results["format"] == stored["format"] == 1
    assert_keeps(stored, results, "results")


def test_the_old_keys_keep_their_meaning(results):
    old, new = json.loads(STORED.read_text())["guards"]["softmax"], results["guards"]["softmax"]
    assert new["false_alarms"]["count"] == old["false_alarms"]["count"]
    for name in ("fgsm L∞ 8/255", "adversarial 1"):
        assert new["attacks"][name]["auroc"] == pytest.approx(old["attacks"][name]["auroc"], abs=0.005)
        for key in ("detected", "evaded"):
            assert new["attacks"][name][key]["rate"] == old["attacks"][name][key]["rate"]
    for edit in ("noise σ 4/255", "blur σ 0.5 px", "brightness +10%"):
        assert new["benign"][edit]["rate"] == old["benign"][edit]["rate"]


if __name__ == "__main__":
    STORED.write_text(json.dumps(small_run()) + "\n")
