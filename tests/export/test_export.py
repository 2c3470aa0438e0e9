"""Exported files against `check`. A trace takes seconds, so each file serves several tests."""

import json
import runpy
import shlex
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import depthguard as dg
from depthguard.api.guard import fitted
from depthguard.detectors.fusion import pixel_training
from depthguard.detectors.fusion.groups import pixels
from depthguard.export import run
from depthguard.export.model_graphs import model_graphs
from depthguard.export.runtime import Session
from depthguard.guard.file.stored import StoredGuard, save_guard
from depthguard.guard.verdicts import Verdicts
from depthguard.models.backend import Source
from depthguard.models.classifier import for_shape
from depthguard.models.outputs import Outputs
from depthguard.testing import _patterns

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "guard" / "make_stored.py"))
V1 = SCRIPT["STORED"] / "v1"
WORST = np.finfo(np.float32).max

FACTORY = f"""
import runpy

def build():
    return runpy.run_path({SCRIPT["__file__"]!r})["stored_problem"]()[0].model
"""

WITHOUT_TORCH = """
import sys

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
print(session.run(["flagged"], {"images": np.load(sys.argv[2])})[0].tolist())
assert not {"torch", "depthguard", "onnx"} & set(sys.modules)
"""


def verdicts_of(path, x):
    outputs = Session(path.read_bytes())(x)
    return Verdicts(*(output.numpy() for output in outputs))


def assert_matches(path, guard, x, fpr=None):
    """A depth is a sum of steps, so rounding may move the odd score further than the rest."""
    expected = guard.check(x, fpr=fpr)
    assert expected.flagged.any() and not expected.flagged.all()

    for rows in (slice(None), slice(1)):
        found = verdicts_of(path, x[rows])
        errors = np.abs(found.score - expected.score[rows]) / expected.score.std()

        assert np.array_equal(found.label, expected.label[rows])
        assert np.array_equal(found.flagged, expected.flagged[rows])
        assert np.quantile(errors, 0.9) < 1e-3 and errors.max() < 0.05
        assert np.mean(found.p_value == expected.p_value[rows]) >= 0.9


def with_noisy_copies(x):
    return torch.cat([x, (x + 0.15 * torch.randn_like(x)).clamp(0, 1)])


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def nearest_mean(x, y, *head):
    """A small network that tells the classes of these images apart, with no training."""
    features = nn.Sequential(nn.Conv2d(x.shape[1], 4, 3, 2), nn.ReLU(inplace=True), nn.Flatten())
    with torch.no_grad():
        z = features(x)
        means = torch.stack([z[y == label].mean(0) for label in range(3)]) - z.mean(0)
        last = nn.Linear(z.shape[1], 3)
        last.weight.copy_(means * 4 / means.square().sum(1).mean())
        last.bias.copy_(-last.weight @ z.mean(0))

    return nn.Sequential(*features, last, *head)


@pytest.fixture(scope="module")
def images():
    """Of 12×9 pixels, with their classes."""
    x, y = _patterns(340)
    return x[..., :9].contiguous(), y


@pytest.fixture(scope="module")
def fusion(images, tmp_path_factory):
    """A guard with every group of signals that can be exported and every option, and its file."""
    x, y = images
    model = nearest_mean((x.flip(1) - 0.5) / 0.25, y, nn.Softmax(1))
    classifier = dg.Classifier(model, 0.5, 0.25, bgr=True, probabilities=True, classes=["a", "b", "é"])
    witness = dg.Classifier(nearest_mean((x - 0.4) / 0.5, y), 0.4, 0.5)
    signals = "confidence+depth+texture+tones+views+pixels+witness"
    guard = dg.Guard(
        classifier, f"fusion:effort=quick,signals={signals}", 0.1, witness=witness, per_class=True
    )

    with pytest.MonkeyPatch.context() as patch:
        for module in (pixels, pixel_training):
            patch.setattr(module, "FEWEST_TILES", 50)
        guard.fit((x[:300], y[:300]))

    path = tmp_path_factory.mktemp("export") / "guarded.onnx"
    run.export_guard(guard, path, chunk=7)

    return guard, path


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The stored guards' model as `net.py:build` in the current folder, and their test images."""
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(FACTORY)
    classifier, levels = SCRIPT["stored_problem"]()

    return classifier, levels.permute(0, 3, 1, 2) / 255


def test_fusion_gives_the_verdicts_of_check(fusion, images):
    guard, path = fusion
    groups = guard.describe()["details"]["signals"]

    assert groups == ["confidence", "depth", "texture", "tones", "pixels", "witness", "views"]
    assert_matches(path, guard, with_noisy_copies(images[0][300:]))


def test_it_runs_where_torch_is_never_imported(fusion, images, tmp_path):
    guard, path = fusion
    x = with_noisy_copies(images[0][300:310])
    np.save(tmp_path / "x.npy", x.numpy())

    command = [sys.executable, "-c", WITHOUT_TORCH, path, tmp_path / "x.npy"]
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == str(guard.check(x).flagged.tolist())


def test_an_image_that_check_refuses_is_flagged_and_harms_no_other(fusion, images):
    guard, path = fusion
    x = images[0][300:]
    x = x[~guard.check(x).flagged][:8].clone()
    x[6:, 0, 0, 0] = torch.tensor([-5e-4, 1.0005])  # `check` clamps these

    for row, value in enumerate([torch.nan, torch.inf, -torch.inf, 255, -0.01]):
        x[row, 1, 2, 3] = value
        with pytest.raises(dg.DepthguardError):
            guard.check(x[row : row + 1])

    found = verdicts_of(path, x)
    assert found.flagged[:5].all() and (found.score[:5] == WORST).all()
    assert (found.p_value[:5] == 1 / (1 + guard.describe()["images"]["calibration"])).all()
    assert np.allclose(found.score[5:], guard.check(x[5:]).score, atol=1e-3)


def test_the_graph_is_standard_and_has_the_signature_that_triton_batches(fusion):
    model = onnx.load(fusion[1])
    onnx.checker.check_model(model, full_check=True)

    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 18)]
    assert {node.domain for node in nodes_of(model.graph)} == {""} and not model.functions
    assert [
        onnx.helper.printable_value_info(value) for value in (*model.graph.input, *model.graph.output)
    ] == [
        "%images[FLOAT, batchx3x12x9]",
        "%label[INT64, batch]",
        "%score[FLOAT, batch]",
        "%p_value[DOUBLE, batch]",
        "%flagged[BOOL, batch]",
        "%disputed[BOOL, batch]",
        "%second_label[INT64, batch]",
    ]


def test_the_file_is_private_and_says_only_what_it_is(fusion):
    guard, path = fusion
    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}

    assert metadata["checksum"] == guard.describe()["checksum"]
    assert float(metadata["fpr"]) == 0.1
    assert json.loads(metadata["classes"]) == ["a", "b", "é"]

    assert sys.platform == "win32" or stat.S_IMODE(path.stat().st_mode) == 0o600
    for trace in ('.py"', "stack_trace", "site-packages", str(Path(dg.__file__).parent)):
        assert trace.encode() not in path.read_bytes()


def test_an_exported_guard_is_not_taken_for_a_model(fusion):
    with pytest.raises(dg.DepthguardError, match="is an exported guard"):
        dg.load_classifier(fusion[1])


def test_the_guard_and_its_models_are_left_as_they_were(fusion, images):
    guard, _ = fusion

    assert guard.classifier.model.training
    assert not any(module._forward_hooks for module in guard.classifier.model.modules())
    assert np.isfinite(guard.check(images[0][:3], explain=True).signals["depth"]).all()


@pytest.mark.parametrize("fault", ["score", "rate", "label"])
def test_a_graph_that_does_not_match_is_not_written(fault, fusion, images, tmp_path, monkeypatch):
    guard, path = fusion
    monkeypatch.setattr(run, "assemble", lambda *_: onnx.load(path))
    parts = fitted(guard)
    if fault == "score":
        monkeypatch.setattr(parts.detector.combiner, "scale", 1.05 * parts.detector.combiner.scale)
    if fault == "label":
        monkeypatch.setattr(parts.classifier.model[-1], "forward", lambda logits: (-logits).softmax(1))

    out = tmp_path / "old.onnx"
    out.write_text("old")
    with pytest.raises(dg.DepthguardError, match="does not match the guard"):
        run.export_guard(guard, out, fpr=0.9 if fault == "rate" else None, data=images[0][300:])

    assert out.read_text() == "old" and list(tmp_path.iterdir()) == [out]


def test_a_model_over_the_limit_of_a_file_is_refused(fusion, tmp_path, monkeypatch):
    guard, _ = fusion
    monkeypatch.setitem(guard.classifier.model._buffers, "table", torch.empty(550_000_000, device="meta"))

    with pytest.raises(dg.DepthguardError, match=r"2\.2 GB of weights.*at most 2 GB"):
        run.export_guard(guard, tmp_path / "out.onnx")


def test_a_guard_of_version_1_by_the_command(cli, stored):
    classifier, x = stored
    np.save("own.npy", x.numpy())
    options = ["--model", "net.py:build", "--fpr", 0.2, "--data", "own.npy", "--out", "new/out.onnx"]

    status, text, error = cli("export", V1 / "hamper.safetensors", *options)
    assert (status, error) == (0, "")
    assert "on 36 images" in text and "N×3×12×12" in text and "20%" in text

    assert_matches(Path("new/out.onnx"), dg.Guard.load(V1 / "hamper.safetensors", classifier), x, fpr=0.2)


def test_the_command_in_the_refusal_makes_a_guard_that_can_be_exported(cli, stored):
    classifier, x = stored
    Path("my guard").write_bytes((V1 / "fusion-clean.safetensors").read_bytes())
    np.save("clean.npy", _patterns(100)[0].numpy())

    status, _, error = cli("export", "my guard", "--model", "net.py:build", "--out", "out.onnx")
    assert status == 2 and "gradient" in error and not Path("out.onnx").exists()

    command = shlex.split(error.partition(": depthguard ")[2].replace("HOLDOUT", "clean.npy"))
    assert cli(*command)[0] == 0
    assert cli("export", command[-1], "--model", "net.py:build", "--out", "out.onnx")[0] == 0

    guard = dg.Guard.load(command[-1], classifier)
    assert guard.fpr == 0.1 and guard.detector.startswith("fusion-clean:")
    assert_matches(Path("out.onnx"), guard, x)


@pytest.mark.parametrize("name", ["attackdist", "jtla", "kd", "lid", "mahalanobis", "mc-dropout", "fusion"])
def test_other_guards_are_refused_with_a_command(name, cli, stored):
    status, _, error = cli(
        "export", V1 / f"{name}.safetensors", "--model", "net.py:build", "--out", "out.onnx"
    )

    assert status == 2 and error.count("\n") == 1
    assert "depthguard fit --like" in error and "--detector fusion:gradients=false" in error


def test_functions_and_endpoints_are_refused(cli, stored, images):
    guard = dg.Guard(dg.Classifier(lambda x: 9 * x.mean((2, 3))), "softmax").fit(images[0][:60])
    with pytest.raises(dg.DepthguardError, match="model is a plain function, so there is no graph"):
        run.export_guard(guard, "out.onnx")

    # The address is never asked for, nor used.
    old = StoredGuard(V1 / "softmax.safetensors")
    remote = replace(old.record.model, source=Source("http://model.invalid/v2/models/net"))
    save_guard("remote", replace(old.record, model=remote), old.detector())

    status, _, error = cli("export", "remote", "--out", "out.onnx")
    assert status == 2 and "model is behind an endpoint, so there is no graph" in error


def write_onnx(path, text, **weights):
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    model.graph.node[0].doc_string = 'File "/home/someone/train.py", line 1'
    onnx.save(model, path)

    return dg.load_classifier(str(path))


def test_no_input_is_overwritten(cli, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = """<ir_version: 8, opset_import: ["": 18]>
        net (float[n, 3, 12, 9] x) => (float[n, 324] logits) { logits = Flatten (x) }"""
    classifier = write_onnx("model.onnx", text)
    dg.Guard(classifier, "softmax").fit(images[0][:60]).save("guard.onnx")

    Path("model.onnx.data").write_text("external weights")
    Path("link.onnx").symlink_to("model.onnx")

    # Only the guard names the model.
    for name in ("guard.onnx", "model.onnx", "link.onnx", "model.onnx.data"):
        before = Path(name).read_bytes()
        status, _, error = cli("export", "guard.onnx", "--out", name)

        assert status == 2 and name in error and "choose another" in error
        assert Path(name).read_bytes() == before


def test_an_int8_file_with_a_fixed_batch_is_embedded_as_it_is(images, tmp_path):
    """It is grey, takes bytes with the channels last, ends in a softmax, and has an old operator set."""
    rng = np.random.default_rng(0)
    first = rng.integers(-127, 128, (108, 16), dtype=np.int8)
    classifier = write_onnx(
        tmp_path / "model.onnx",
        """<ir_version: 6, opset_import: ["": 11]>
        net (uint8[4, 12, 9, 1] pixels) => (float[4, 3] probabilities)
        <int64[2] rows = {4, 108}, float step = {0.002}, uint8 middle = {128}> {
            flat = Reshape (pixels, rows)
            sums = MatMulInteger (flat, first, middle)
            scaled = DequantizeLinear (sums, step)
            hidden = Relu (scaled)
            logits = MatMul (hidden, second)
            probabilities = Softmax (logits)
        }""",
        first=first,
        second=rng.normal(0, 0.02, (16, 3)).astype(np.float32),
    )
    x = images[0][:, :1]
    guard = dg.Guard(classifier, "hamper:halfspaces=50", 0.2).fit(x[:200], adversarial=x[200:240].flip(2))
    run.export_guard(guard, tmp_path / "out.onnx")

    assert_matches(tmp_path / "out.onnx", guard, with_noisy_copies(x[300:323]))

    content = (tmp_path / "out.onnx").read_bytes()
    assert first.tobytes() in content and b"MatMulInteger" in content
    assert b"someone" not in content


def test_an_image_that_breaks_the_model_is_flagged(images, tmp_path):
    """The model has a later operator set than the guard, and gives NaN where the first pixel is 0."""
    classifier = write_onnx(
        tmp_path / "model.onnx",
        """<ir_version: 10, opset_import: ["": 21]>
        net (float[n, 3, 12, 9] x) => (float[n, 3] logits)
        <int64[1] zero = {0}, int64[1] one = {1}> {
            flat = Flatten (x)
            corner = Slice (flat, zero, one, one)
            ratio = Div (corner, corner)
            scores = MatMul (flat, weight)
            logits = Mul (scores, ratio)
        }""",
        weight=np.random.default_rng(0).normal(0, 0.2, (324, 3)).astype(np.float32),
    )
    x = images[0].clamp_min(0.01)
    guard = dg.Guard(classifier, "softmax", 0.2).fit(x[:100])
    run.export_guard(guard, tmp_path / "out.onnx")
    assert_matches(tmp_path / "out.onnx", guard, x[300:])

    x[0, 0, 0, 0] = 0
    assert verdicts_of(tmp_path / "out.onnx", x[:2]).score[0] == guard.check(x[:2]).score[0] == WORST


class FixedLength(nn.Linear):
    """`len` makes the exporter fix the batch size. The small constant is one that its optimiser drops."""

    def forward(self, x):
        return super().forward((1e-9 * x.view(len(x), -1) + 1e-9).log()).squeeze()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("convert", [lambda model: model, torch.jit.script], ids=["python", "torchscript"])
def test_a_model_that_is_hard_to_convert_gets_a_free_batch_size(convert, images):
    model = FixedLength(324, 3) if convert is not torch.jit.script else nearest_mean(*images)
    classifier = for_shape(dg.Classifier(convert(model), 0.1, 2), (3, 12, 9))
    x = images[0][:5].clamp_min(0.2)

    (outputs,) = Session(model_graphs(classifier, []).plain.SerializeToString())(classifier.inputs(x))
    torch.testing.assert_close(outputs, classifier(x), rtol=1e-4, atol=1e-4)


def test_a_graph_with_no_batch_axis_gets_one(images, tmp_path):
    text = """<ir_version: 8, opset_import: ["": 13]>
        net (float[12, 9, 3] x) => (float[3] logits)
        { logits = ReduceMean <axes = [0, 1], keepdims = 0> (x) }"""
    classifier = write_onnx(tmp_path / "model.onnx", text).replace(outputs=Outputs(probabilities=False))
    found = model_graphs(classifier, [])
    x = images[0][:5]

    (outputs,) = Session(found.plain.SerializeToString())(found.feed.as_input(x))
    torch.testing.assert_close(outputs, x.mean((2, 3)))


def test_a_model_that_cannot_be_converted_gets_one_line(images, capfd):
    class Branching(nn.Flatten):
        def forward(self, x):
            return x.mean((2, 3)) * (2 if x.max() > 0.9 else 1)

    with pytest.raises(
        dg.DepthguardError, match=r"^the model cannot be exported \(.*data-dependent.*\): .*$"
    ):
        model_graphs(for_shape(dg.Classifier(Branching()), (3, 12, 9)), [])

    assert capfd.readouterr() == ("", "")
