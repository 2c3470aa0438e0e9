"""ONNX files as models, against the module that they were exported from and against ONNX Runtime."""

import copy
import json
import pickle
import shutil
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import depthguard as dg
from depthguard.api.guard import fitted
from depthguard.models.layers import blocks
from depthguard.models.onnx import sessions
from depthguard.models.stand_ins import with_stand_in

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from onnxruntime import quantization  # noqa: E402
from onnxruntime.transformers.float16 import convert_float_to_float16  # noqa: E402

from depthguard.models.onnx.torch_copy import OPERATORS  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::depthguard.DepthguardWarning")

HAMPER = "hamper:halfspaces=64"


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU())
        self.inner = nn.Sequential(nn.Conv2d(6, 6, 3, padding=1), nn.SiLU(), nn.Conv2d(6, 6, 1))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 4))

    def forward(self, x):
        x = self.stem(x)
        return 20 * self.head((x + self.inner(x)).relu())


class Wrapped(nn.Module):
    def __init__(self, model, before=lambda x: x, after=lambda logits: logits):
        super().__init__()
        self.model = model
        self.before = before
        self.after = after

    def forward(self, x):
        return self.after(self.model(self.before(x)))


def export(model, example, path, free=(0,), **options):
    axes = {"x": {axis: f"axis{axis}" for axis in free}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(), (example,), path, input_names=["x"], dynamic_axes=axes, dynamo=False, **options
        )

    return path


def deployed(path, x):
    """What the untouched file gives for each image on its own."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)

    return torch.cat([torch.from_numpy(session.run(None, {"x": image[None].numpy()})[0]) for image in x])


def gradient(classifier, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(classifier(x)[:, 1].sum(), x)[0]


def whole_layers(classifier, x):
    return classifier.run(x, {layer.name: torch.clone for layer in classifier.profile(x.shape[1:]).layers})


@pytest.fixture
def net():
    return Residual().eval()


@pytest.fixture
def x():
    return torch.randint(256, (5, 3, 8, 10)) / 255


@pytest.fixture(scope="module")
def digit_x(digits):
    return torch.from_numpy(digits[0][:64]).permute(0, 3, 1, 2).contiguous() / 255


@pytest.fixture(scope="module")
def lenet_file(lenet, digit_x, tmp_path_factory):
    return export(lenet.model, digit_x[:2], tmp_path_factory.mktemp("onnx") / "lenet.onnx")


def levels_last(x):
    return x.permute(0, 3, 1, 2).float() / 255


FORMS = {
    "free": lambda net, x, path: export(net, x, path),
    "one at a time": lambda net, x, path: export(net, x[:1], path, free=()),
    "three at a time": lambda net, x, path: export(net, x[:3], path, free=()),
    "free sides": lambda net, x, path: export(net, x[..., :6, :6], path, free=(0, 1, 2, 3)),
    "old": lambda net, x, path: export(net, x, path, opset_version=9, keep_initializers_as_inputs=True),
    "only said to be free": lambda net, x, path: export(
        Wrapped(net, after=lambda y: y.view(1, 4)), x[:1], path
    ),
    "squeezed": lambda net, x, path: export(Wrapped(net, after=torch.squeeze), x[:1], path, free=()),
    "channels last": lambda net, x, path: export(
        Wrapped(net, lambda x: x.permute(0, 3, 1, 2)), x.permute(0, 2, 3, 1), path
    ),
    "uint8": lambda net, x, path: export(
        Wrapped(net, levels_last), x.permute(0, 2, 3, 1).to(torch.uint8), path, free=(0, 1, 2)
    ),
    "softmax": lambda net, x, path: export(Wrapped(net, after=lambda y: y.softmax(1)), x, path),
    "reshaped softmax": lambda net, x, path: export(
        Wrapped(net, after=lambda y: y[:, None, None].softmax(3).flatten(1)), x, path
    ),
    "softmax beside a sigmoid": lambda net, x, path: export(
        Wrapped(net, after=lambda y: (y[:, :1].sigmoid(), y.softmax(1))), x, path
    ),
    "extra outputs": lambda net, x, path: export(
        Wrapped(net, after=lambda y: (y.argmax(1), y.topk(2).values, y.softmax(1), y.sum())),
        x[:1],
        path,
        free=(),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_modules_logits_and_gradients(form, net, x, tmp_path):
    classifier = dg.load_classifier(FORMS[form](net, x, tmp_path / "model.onnx"))
    original = dg.Classifier(net)

    assert torch.allclose(classifier(x), original(x), atol=1e-4)
    assert torch.allclose(gradient(classifier, x), gradient(original, x), atol=1e-5)
    assert torch.allclose(whole_layers(classifier, x)[0], classifier(x), atol=1e-5)


def test_the_newer_exporter_with_attention_and_external_weights(x, tmp_path):
    pytest.importorskip("onnxscript")
    encoder = nn.TransformerEncoderLayer(80, 2, 16, batch_first=True, norm_first=True, activation="gelu")
    model = nn.Sequential(nn.Flatten(2), encoder, nn.Flatten(), nn.Linear(240, 4)).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x[:2],), tmp_path / "model.onnx", dynamo=True, external_data=True)

    classifier = dg.load_classifier(tmp_path / "model.onnx")
    assert torch.allclose(gradient(classifier, x), gradient(dg.Classifier(model), x), atol=1e-5)
    assert [layer.shape for layer in classifier.profile(x.shape[1:]).layers] == [(3, 80), (3, 80), (4,)]

    (tmp_path / "model.onnx.data").unlink()
    with pytest.raises(dg.DepthguardError, match=r"external weights.*beside it"):
        dg.load_classifier(tmp_path / "model.onnx")


def test_layers_are_the_ends_of_the_parts_and_have_gradients(net, x, tmp_path):
    classifier = dg.load_classifier(export(net, x[:1], tmp_path / "model.onnx", free=()))
    probe = x.clone().requires_grad_()
    found = list(whole_layers(classifier, probe)[1].values())

    stem = net.stem(probe)
    block = (stem + net.inner(stem)).relu()
    expected = [stem, block, block.mean((2, 3), keepdim=True), net(probe)]

    for ours, theirs in zip(found, expected, strict=True):
        assert torch.allclose(ours, theirs, atol=1e-4)
        gradients = [torch.autograd.grad(y.sum(), probe, retain_graph=True)[0] for y in (ours, theirs)]
        assert torch.allclose(*gradients, atol=1e-4)
    assert len(blocks(classifier.profile(x.shape[1:]).layers)) == 3


@pytest.mark.parametrize("probabilities", [None, True])
def test_a_saturated_head_keeps_its_margin(probabilities, net, x, tmp_path):
    many = Wrapped(net, after=lambda y: (1000 * y).softmax(1))
    binary = Wrapped(net, after=lambda y: (1000 * y[:, :1]).sigmoid())
    logits = 1000 * net(x).detach()

    classifier = dg.load_classifier(export(many, x, tmp_path / "a.onnx"), probabilities=probabilities)
    assert torch.allclose(classifier(x), logits, atol=0.05)

    classifier = dg.load_classifier(export(binary, x, tmp_path / "b.onnx"), probabilities=probabilities)
    assert torch.allclose(classifier(x).diff()[:, 0], logits[:, 0], atol=0.05)


def test_a_sigmoid_beside_the_logits_is_not_taken_for_the_classifier(net, x, tmp_path):
    model = Wrapped(net, after=lambda y: (y, y[:, :1].sigmoid()))
    classifier = dg.load_classifier(export(model, x, tmp_path / "model.onnx"))

    with pytest.raises(dg.DepthguardError, match="could each be its logits"):
        classifier(x)


def test_a_sigmoid_for_each_class_is_still_multi_label(net, x, tmp_path):
    path = export(Wrapped(net, after=torch.sigmoid), x, tmp_path / "model.onnx")
    with pytest.raises(dg.DepthguardError, match="multi-label"):
        dg.load_classifier(path)(x)


def coarsened(form, source, x, path):
    batches = iter(x.split(16))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            batch = next(batches, None)
            return None if batch is None else {"x": batch.numpy()}

    unsigned = quantization.QuantType.QUInt8
    if form == "half":
        onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), path)
    elif form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=unsigned)
    else:
        kind = quantization.QuantFormat[form]
        quantization.quantize_static(
            source, path, Reader(), kind, activation_type=unsigned, reduce_range=True
        )

    return path


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic", "half"])
def test_few_bits_give_the_deployed_logits_whatever_the_batch(form, lenet, lenet_file, digit_x, tmp_path):
    path = coarsened(form, lenet_file, digit_x, tmp_path / "model.onnx")
    classifier = dg.load_classifier(path)
    x = digit_x[:16] * torch.linspace(0.3, 1, 16).view(-1, 1, 1, 1)

    logits, layers = whole_layers(classifier, x)
    assert len(layers) >= 5
    assert torch.allclose(logits, deployed(path, x), atol=0.02 if form == "half" else 1e-5)
    assert torch.equal(logits, classifier(x))
    assert torch.equal(logits, classifier(x.clone().requires_grad_()))

    likeness = torch.cosine_similarity(gradient(classifier, x).flatten(1), gradient(lenet, x).flatten(1))
    assert likeness.mean() > 0.8


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_quantised_softmax_is_taken_off(form, lenet, digit_x, tmp_path):
    source = export(Wrapped(lenet.model, after=lambda y: y.softmax(1)), digit_x, tmp_path / "float.onnx")
    path = coarsened(form, source, digit_x, tmp_path / "model.onnx")
    logits = dg.load_classifier(path)(digit_x)

    assert torch.allclose(logits.softmax(1), deployed(path, digit_x), atol=0.01)
    assert (logits - lenet(digit_x)).abs().mean() < 0.5


def test_a_float16_input(net, x, tmp_path):
    path = export(net, x, tmp_path / "model.onnx")
    onnx.save(convert_float_to_float16(onnx.load(path)), path)

    assert torch.allclose(dg.load_classifier(path)(x), net(x), atol=0.05)


def test_the_input_gives_the_size_and_uint8_takes_no_normalisation(net, x, tmp_path):
    assert dg.load_classifier(export(net, x, tmp_path / "a.onnx")).preprocessing.shape == (3, 8, 10)
    with pytest.raises(dg.DepthguardError, match="takes images of shape 3×8×10, not 3×8×9"):
        dg.load_classifier(tmp_path / "a.onnx")(x[..., :9])

    path = FORMS["uint8"](net, x, tmp_path / "b.onnx")
    with pytest.raises(dg.DepthguardError, match="uint8 pixels"):
        dg.load_classifier(path, mean=0.5, std=0.5)


def test_threads_follow_torch_and_a_used_model_can_be_copied(lenet_file, digit_x, monkeypatch):
    counts = []
    start = onnxruntime.InferenceSession

    def counted(model, options, **others):
        counts.append(options.intra_op_num_threads)
        return start(model, options, **others)

    monkeypatch.setattr(onnxruntime, "InferenceSession", counted)
    classifier = dg.load_classifier(lenet_file)
    expected = gradient(classifier, digit_x)
    assert set(counts) == {torch.get_num_threads()}

    for other in (copy.deepcopy(classifier.model), pickle.loads(pickle.dumps(classifier.model))):
        assert torch.allclose(gradient(dg.Classifier(other), digit_x), expected, atol=1e-6)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    classifier(digit_x)
    assert counts[-1] == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_attacks_work_when_the_caller_has_gradients_off(mode, lenet, lenet_file, digit_x):
    with mode():
        attacked = dg.attack(dg.load_classifier(lenet_file), digit_x[:16], "fgsm:eps=0.3")

    assert (attacked.x == dg.attack(lenet, digit_x[:16], "fgsm:eps=0.3").x).mean() > 0.99


def test_an_unknown_operator_costs_only_the_gradients(lenet, lenet_file, digit_x, monkeypatch):
    monkeypatch.delitem(OPERATORS, "MaxPool")
    classifier = dg.load_classifier(lenet_file)
    assert torch.allclose(classifier(digit_x), lenet(digit_x), atol=1e-4)

    with (
        pytest.warns(dg.DepthguardWarning, match="MaxPool is not supported"),
        pytest.raises(dg.DepthguardError, match=r"no gradients.*MaxPool.*--stand-in"),
    ):
        gradient(classifier, digit_x)

    assert torch.allclose(gradient(with_stand_in(classifier, lenet), digit_x), gradient(lenet, digit_x))


def test_a_copy_that_differs_only_on_the_holdout_is_dropped(lenet_file, digits, monkeypatch):
    conv = OPERATORS["Conv"]

    def wrong_on_black(x, *weights, **options):
        return conv(x + (x == 0) * (x.shape[1] == 1), *weights, **options)

    monkeypatch.setitem(OPERATORS, "Conv", wrong_on_black)
    with pytest.warns(dg.DepthguardWarning, match="differs from ONNX Runtime"):
        guard = dg.Guard(dg.load_classifier(lenet_file), "fusion-clean:signals=confidence+counter")
        guard.fit(digits[0][:200])

    assert guard.describe()["details"]["signals"] == ["confidence"]


def test_the_default_detector_reads_layers_and_trains_on_gradient_attacks(lenet_file, digits):
    guard = dg.Guard(dg.load_classifier(lenet_file), "fusion:signals=confidence+depth,effort=quick")
    details = guard.fit(digits[0][:120], digits[0][1000:1300]).describe()["details"]

    assert len(details["layers"]) == 4 and not details["left out"]
    assert "iterated" in fitted(guard).detector.trained_families()


def test_dropout_says_that_it_cannot_run(lenet_file, digits):
    with pytest.raises(dg.DepthguardError, match="outside torch"):
        dg.Guard(dg.load_classifier(lenet_file), "mc-dropout").fit(digits[0][:100])


def test_a_guard_finds_its_file_and_refuses_other_weights(lenet_file, digits, tmp_path):
    first = tmp_path / "first"
    first.mkdir()
    model = onnx.load(lenet_file)
    onnx.save(model, first / "model.onnx", save_as_external_data=True, location="weights")

    guard = dg.Guard(dg.load_classifier(first / "model.onnx"), "softmax").fit(digits[0][:100])
    guard.save(first / "guard")
    moved = first.rename(tmp_path / "second")
    expected = guard.check(digits[0][:9]).score

    assert np.array_equal(dg.Guard.load(moved / "guard").check(digits[0][:9]).score, expected)
    assert dg.Guard.load(moved / "guard", dg.load_classifier(lenet_file)).threshold == guard.threshold

    weights = np.fromfile(moved / "weights", np.float32)
    weights[:25] += 0.02
    weights.tofile(moved / "weights")
    with pytest.raises(dg.DepthguardError, match="other weights"):
        dg.Guard.load(moved / "guard")


def test_an_old_copy_does_not_silently_take_a_replaced_models_place(lenet_file, net, x, digits, tmp_path):
    (tmp_path / "models").mkdir()
    deployed_file = shutil.copy(lenet_file, tmp_path / "models/model.onnx")
    shutil.copy(lenet_file, tmp_path / "model.onnx")
    dg.Guard(dg.load_classifier(deployed_file), "softmax").fit(digits[0][:100]).save(tmp_path / "guard")
    dg.Guard.load(tmp_path / "guard")

    export(net, x, deployed_file)
    with pytest.raises(dg.DepthguardError, match="other weights"):
        dg.Guard.load(tmp_path / "guard")


def test_no_output_overwrites_external_weights(cli, lenet_file, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.load(lenet_file), "m.onnx", save_as_external_data=True, location="weights")
    np.savez("fit.npz", x=digits[0][:100])

    assert "also an input" in cli("fit", "--model", "m.onnx", "--data", "fit.npz", "--out", "weights")[2]


def test_the_flags_take_fractions(cli, lenet_file, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("fit.npz", x=digits[0][:100])
    model = ["--model", lenet_file, "--mean", "0", "--std", "1/2"]
    cli("fit", *model, "--data", "fit.npz", "--detector", "softmax", "--out", "guard")

    assert dg.Guard.load("guard").classifier.preprocessing.std == (0.5,)
    assert "positive numbers" in cli("inspect", *model[:-1], "1/0")[2]


def test_external_weights_must_lie_beside_the_file(lenet_file, tmp_path):
    model = onnx.load(lenet_file)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            entry.value = entry.value.replace("weights", "../weights")

    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(dg.DepthguardError, match="external weights"):
        dg.load_classifier(tmp_path / "inner/model.onnx")


def test_a_link_keeps_its_format(lenet_file, digits, tmp_path):
    shutil.copy(lenet_file, tmp_path / "blob")
    (tmp_path / "model.onnx").symlink_to(tmp_path / "blob")
    dg.Guard(dg.load_classifier(tmp_path / "model.onnx"), "softmax").fit(digits[0][:100]).save(tmp_path / "g")

    assert dg.Guard.load(tmp_path / "g").classifier.backend.source.name == str(
        tmp_path.resolve() / "model.onnx"
    )


def test_bad_files_get_one_line(lenet_file, lenet_weights, net, x, tmp_path):
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "cut.onnx").write_bytes(lenet_file.read_bytes()[:5000])
    export(nn.Linear(5, 2), torch.rand(1, 5), tmp_path / "table.onnx")
    export(Wrapped(net, after=lambda y: y.argmax(1)), x, tmp_path / "labels.onnx")

    changed = onnx.load(lenet_file)
    changed.graph.input.append(onnx.helper.make_tensor_value_info("mask", onnx.TensorProto.FLOAT, [1]))
    onnx.save(changed, tmp_path / "two.onnx")

    changed = onnx.load(lenet_file)
    changed.graph.node[1].op_type = "Unheard"
    onnx.save(changed, tmp_path / "custom.onnx")

    causes = {
        "gone": "does not exist",
        "empty": "not an ONNX model",
        "cut": "not an ONNX model",
        "table": "takes 5 values for each image",
        "labels": "no float output",
        "two": r"inputs \[x, mask\]",
        "custom": "ONNX Runtime cannot load.*Unheard",
    }
    for name, cause in causes.items():
        with pytest.raises(dg.DepthguardError, match=cause) as caught:
            dg.load_classifier(tmp_path / f"{name}.onnx").profile((1, 28, 28))
        assert "\n" not in str(caught.value)

    with pytest.raises(dg.DepthguardError, match="leave out --weights"):
        dg.load_classifier(lenet_file, lenet_weights)
    with pytest.raises(dg.DepthguardError, match="give it as --model"):
        dg.load_classifier("zoo:lenet5", lenet_file)


@pytest.mark.filterwarnings("default::depthguard.DepthguardWarning")
def test_the_commands(cli, lenet_file, lenet_weights, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(lenet_file, "m.onnx")
    np.savez("fit.npz", x=digits[0][:200], y=digits[1][:200])
    np.savez("test.npz", x=digits[0][300:330], y=digits[1][300:330])

    def run(*arguments):
        status, printed, error = cli(*arguments)
        assert status == 0, error
        return printed

    assert json.loads(run("inspect", "--model", "m.onnx", "--json"))["input"] == [1, 28, 28]
    run("fit", "--model", "m.onnx", "--data", "fit.npz", "--detector", HAMPER, "--out", "a")
    run("fit", "--like", "a", "--data", "fit.npz", "--out", "b")
    assert dg.Guard.load("a").describe() == dg.Guard.load("b").describe()

    torch_model = ["--model", "zoo:lenet5", "--weights", lenet_weights]
    witnessed = ["--witness", "m.onnx", "--detector", "fusion-clean:signals=confidence+witness"]
    run("fit", *torch_model, *witnessed, "--data", "fit.npz", "--out", "c")
    assert len(run("scan", "c", "test.npz").splitlines()) >= 30

    transfer = "transfer:model=m.onnx,eps=0.3,steps=3,flip=false"
    run("attack", *torch_model, "--data", "test.npz", "--attack", transfer, "--out", "t.npz")
    assert np.load("t.npz")["success"].any()

    run("attack", "--against", "a", "--data", "test.npz", "--attack", "adaptive:steps=2", "--out", "e.npz")
    few = ["--suite", "none", "--attack", "fgsm:eps=0.3", "--no-adaptive", "--no-report"]
    run("evaluate", "a", "--data", "test.npz", *few, "--out", "report")
    (facts,) = json.loads((tmp_path / "report/results.json").read_text("utf-8"))["attacks"].values()
    assert facts["success"]["count"] > 15

    assert "also an input" in cli("fit", "--model", "m.onnx", "--data", "fit.npz", "--out", "m.onnx")[2]


def test_the_provider_follows_the_device_or_says_that_it_cannot(monkeypatch):
    assert sessions.providers(torch.device("cpu")) == ["CPUExecutionProvider"]

    monkeypatch.setattr(sessions.onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.warns(dg.DepthguardWarning, match="runs on the CPU"):
        assert sessions.providers(torch.device("cuda")) == ["CPUExecutionProvider"]

    monkeypatch.setattr(sessions.onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    assert sessions.providers(torch.device("cuda:1"))[0] == (
        "CUDAExecutionProvider",
        {"device_id": 1, "use_tf32": 0},
    )
