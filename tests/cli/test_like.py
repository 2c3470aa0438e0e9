from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image

import depthguard as dg
from depthguard.detectors.baselines.softmax import Softmax
from depthguard.detectors.registry import DETECTORS


@dataclass
class Witnessed(Softmax):
    uses_witness = True

    @classmethod
    def fit(cls, context, *, effort: str = "normal", depth: int = 1):
        return cls()


@pytest.fixture
def first(cli, lenet_weights, digits, tmp_path, monkeypatch):
    """The facts of a guard, in the file `first`, for which nothing is left at its default."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(DETECTORS.entries, "witnessed", Witnessed)
    np.savez("data.npz", x=digits[0][:300])
    (tmp_path / "names.txt").write_text("\n".join("abcdefghij"))

    model = ["--model", "zoo:lenet5", "--weights", lenet_weights, "--mean", 0.01, "--std", 0.9, "--size", 28]
    witness = ["--witness", "zoo:lenet5", "--witness-weights", lenet_weights]
    witness += ["--witness-mean", 0.02, "--witness-std", 1.1]
    choices = ["--detector", "witnessed:effort=quick,depth=2", "--fpr", 0.1, "--seed", 7, "--per-class"]
    files = ["--classes", "names.txt", "--data", "data.npz", "--out", "first"]
    status, _, error = cli("fit", *model, *witness, *choices, *files)
    assert status == 0, error

    return dg.Guard.load("first").describe()


def test_the_same_data_gives_the_same_guard(cli, first):
    assert cli("fit", "--like", "first", "--data", "data.npz", "--out", "second")[0] == 0
    assert dg.Guard.load("second").describe() == first


def test_what_is_given_takes_the_place_of_the_guards(cli, first, lenet):
    torch.save({name: 1.01 * value for name, value in lenet.model.state_dict().items()}, "new.pt")
    changes = ["--weights", "new.pt", "--seed", 0, "--no-per-class", "--effort", "thorough"]
    assert cli("fit", "--like", "first", "--data", "data.npz", "--out", "second", *changes)[0] == 0

    second = dg.Guard.load("second")
    facts = second.describe()
    assert (facts["seed"], facts["per_class"], facts["fpr"]) == (0, None, 0.1)
    assert facts["detector"] == "witnessed:depth=2,effort=thorough"
    assert facts["model"]["fingerprint"] != first["model"]["fingerprint"]
    assert facts["witness"]["fingerprint"] == first["witness"]["fingerprint"]
    assert (facts["model"]["std"], second.classifier.classes[0]) == ((0.9,), "a")


def test_a_guard_file_still_imports_no_code(cli, lenet_weights, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=digits[0][:100])
    (tmp_path / "net.py").write_text("from depthguard.models.zoo import LeNet5 as build")
    model = dg.load_classifier("net.py:build", lenet_weights)
    guard = dg.Guard(model, "softmax").fit("data.npz")
    guard.save("first")

    command = ["fit", "--like", "first", "--data", "data.npz", "--out", "second"]
    status, _, error = cli(*command)
    assert status == 2 and "--model" in error

    assert cli(*command, "--model", "net.py:build")[0] == 0
    assert dg.Guard.load("second", model).threshold == guard.threshold


def test_a_refit_without_the_old_reference_or_marks_stops_unless_that_is_meant(
    cli, lenet_weights, digits, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=digits[0][:150])
    np.savez("reference.npz", x=digits[0][150:300])
    for table, rows in (("a", range(400, 406)), ("b", range(406, 409))):
        for row in rows:
            Image.fromarray(digits[0][row, ..., 0]).save(f"{row}.png")
        (tmp_path / f"{table}.csv").write_text(
            "file,verdict\n" + "".join(f"{row}.png,attack\n" for row in rows)
        )

    model = [
        "--model",
        "zoo:lenet5",
        "--weights",
        lenet_weights,
        "--detector",
        "fusion:effort=quick,signals=confidence",
    ]
    reference = ["--reference", "reference.npz"]
    marks = ["--feedback", "a.csv", "--feedback", "b.csv"]
    assert cli("fit", *model, "--data", "data.npz", *reference, *marks, "--out", "first")[0] == 0
    assert dg.Guard.load("first").describe()["images"]["feedback"] == 9

    again = ["fit", "--like", "first", "--data", "data.npz", "--out", "second"]
    for given, missing in ((marks, "--reference"), (reference, "--feedback")):
        status, _, error = cli(*again, *given)
        assert status == 2 and missing in error

    status, printed, _ = cli(*again, *marks, "--force", "--honest", "reference.npz")
    flagged = [dg.Guard.load(name).check(digits[0][150:300]).flagged.mean() for name in ("first", "second")]
    (line,) = (line for line in printed.splitlines() if "reference.npz" in line)
    assert status == 0 and all(f"{100 * share:.1f}" in line for share in flagged)
