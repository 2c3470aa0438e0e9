"""ONNX files as converters and optimisers other than torch's write them."""

import json

import numpy as np
import pytest
import torch

import depthguard as dg

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

NAMES = ("cat", "dog", "fox")
WEIGHTS = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
X = torch.rand(5, 1, 4, 4, generator=torch.Generator().manual_seed(0))
LOGITS = X.flatten(1) @ torch.from_numpy(WEIGHTS)


def written(path, last="y = Identity(scores)", takes="float[N,1,4,4]", gives="float[N,3]", metadata=None):
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["" : 17, "ai.onnx.ml" : 1]>
        linear ({takes} x) => ({gives} y) <int64[2] axes = {{1, 2}}> {{
            flat = Flatten(x)
            scores = MatMul(flat, weights)
            {last}
        }}"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "weights"))
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, path / "model.onnx")

    return path / "model.onnx"


def assert_is_the_linear_model(classifier):
    x = X.clone().requires_grad_()
    logits = classifier(x)
    (gradient,) = torch.autograd.grad(logits[:, 0].sum(), x)

    assert torch.allclose(logits, LOGITS, atol=1e-5)
    assert np.allclose(gradient.flatten(1), WEIGHTS[:, 0], atol=1e-5)


@pytest.mark.parametrize(
    "last", ["y = Unsqueeze(scores, axes)", "z = Unsqueeze(scores, axes) y = Softmax(z)"]
)
def test_scores_with_axes_of_one(last, tmp_path):
    assert_is_the_linear_model(dg.load_classifier(written(tmp_path, last, gives="float[N,1,1,3]")))


@pytest.mark.parametrize(
    ("keys", "kind", "names"),
    [(f"strings = {json.dumps(NAMES)}", "string", NAMES), ("int64s = [0, 1, 2]", "int64", None)],
)
def test_a_final_zip_map(keys, kind, names, tmp_path):
    last = f"shares = Softmax(scores) y = ai.onnx.ml.ZipMap <classlabels_{keys}> (shares)"
    classifier = dg.load_classifier(written(tmp_path, last, gives=f"seq(map({kind}, float))"))

    assert_is_the_linear_model(classifier)
    assert classifier.classes == names


@pytest.mark.parametrize(
    ("metadata", "names"),
    [
        ({"names": "{2: 'fox', 0: 'cat', 1: 'dog'}"}, NAMES),
        ({"id2label": json.dumps(dict(enumerate(NAMES)))}, NAMES),
        ({"classes": json.dumps(NAMES)}, NAMES),
        ({"names": "['too', 'few']"}, None),
        ({"names": "print('code')"}, None),
    ],
)
def test_class_names_in_the_metadata(metadata, names, tmp_path):
    assert dg.load_classifier(written(tmp_path, metadata=metadata)).classes == names


def test_a_flat_input_needs_its_size(tmp_path):
    path = written(tmp_path, takes="float[N,16]")
    classifier = dg.load_classifier(path, size=4)

    assert classifier.preprocessing.shape == (1, 4, 4)
    assert_is_the_linear_model(classifier)
    with pytest.raises(dg.DepthguardError, match=r"16 values.*--size"):
        dg.load_classifier(path)(torch.rand(2, 1, 5, 5))


def test_a_file_that_onnx_runtime_optimised_keeps_its_gradients(lenet, digits, tmp_path):
    x = (torch.from_numpy(digits[0][:4]).permute(0, 3, 1, 2) / 255).requires_grad_()
    torch.onnx.export(lenet.model, (x,), tmp_path / "plain.onnx", dynamo=False)

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(tmp_path / "plain.onnx", options)
    assert {"FusedConv", "FusedGemm"} <= {
        node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node
    }

    noisy = (0.8 * x + 0.2 * torch.rand(x.shape)).detach().requires_grad_()  # without ties in the pooling
    ours, theirs = (
        torch.autograd.grad(model(noisy)[:, 0].sum(), noisy)[0]
        for model in (dg.load_classifier(tmp_path / "fused.onnx"), lenet)
    )
    assert torch.allclose(ours, theirs, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_works_or_gets_one_line(tmp_path):
    path = written(tmp_path, "y = Softmax(scores)", metadata={"names": json.dumps(NAMES)})
    whole = path.read_bytes()
    start = whole.index(WEIGHTS.tobytes())
    rng = np.random.default_rng(0)

    refused = 0
    for place in [*range(start), *range(start + WEIGHTS.nbytes, len(whole))]:
        for value in (rng.integers(256), 0xFF, 0):
            path.write_bytes(whole[:place] + bytes([value]) + whole[place + 1 :])
            try:
                dg.load_classifier(path)(X)
            except dg.DepthguardError as error:
                assert "\n" not in str(error)
                refused += 1

    assert refused > 100
