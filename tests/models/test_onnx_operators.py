"""Each operator of the copy in torch, against ONNX Runtime."""

import numpy as np
import pytest
import torch

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from depthguard.models.onnx import fused  # noqa: E402
from depthguard.models.onnx.torch_copy import OPERATORS, Program  # noqa: E402

RNG = np.random.default_rng(0)


def f(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def i(*values):
    return np.array(values, np.int64)


def u8(*shape):
    return RNG.integers(0, 128, shape).astype(np.uint8)  # AVX2 saturates on larger products


def s8(*shape):
    return RNG.integers(-100, 100, shape).astype(np.int8)


def q(scale, zero):
    return np.float32(scale), np.uint8(zero)


X = f(2, 4, 7, 6)
LEVELS = (u8(2, 4, 7, 6), *q(0.05, 60))
OUT = q(0.07, 100)
MICROSOFT = ("QGemm", "QLinearAdd", "QLinearAveragePool", "QLinearConcat", "QLinearGlobalAveragePool")
MICROSOFT += ("QLinearLeakyRelu", "QLinearMul", "QLinearSigmoid", "QLinearSoftmax")

UNARY = "Abs Ceil Celu Cos Dropout Elu Erf Exp Floor Gelu GlobalAveragePool GlobalMaxPool HardSigmoid "
UNARY += "HardSwish Identity IsNaN LeakyRelu LogSoftmax Mish Neg Relu Round Selu Shape Sigmoid Sin Size "
UNARY += "Softmax Softplus Tanh Transpose"
BINARY = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul PRelu Sub Sum"
REDUCTIONS = "L1 L2 Max Mean Min Prod Sum SumSquare"


def case(operator, *inputs, opset=21, outputs=1, **attributes):
    name = "-".join([operator, str(opset), *attributes])
    return pytest.param(operator, inputs, attributes, opset, outputs, id=name)


CASES = [
    *(case(operator, X) for operator in UNARY.split()),
    *(case(operator, X, f(4, 1, 1)) for operator in BINARY.split()),
    *(case(operator, np.abs(X)) for operator in ("Log", "Reciprocal", "Sqrt")),
    *(case(operator, X > 0, X < 1) for operator in ("And", "Or")),
    *(case(f"Reduce{name}", X, i(1, -1), keepdims=0) for name in REDUCTIONS.split()),
    case("ReduceMean", X, axes=[2, 3], opset=11),
    case("ReduceSum", X, noop_with_empty_axes=1, opset=23),  # ONNX Runtime 1.20 fails on it
    case("Not", X > 0),
    case("Where", X > 0, X, f(6)),
    case("Div", i(7, -7), i(2, 2)),
    case("Mod", i(7, -7), i(3, 3)),
    case("Pow", X, np.int64(3)),
    case("Clip", X, None, np.float32(0.5)),
    case("Clip", X, min=0.0, max=0.6, opset=9),
    case("Gelu", X, approximate="tanh"),
    case("Swish", X, opset=24),
    case("Softmax", X, axis=1, opset=11),
    case("Softmax", X, axis=1),
    case("Gemm", f(5, 3), f(4, 5), f(4), alpha=0.5, beta=2.0, transA=1, transB=1),
    case("MatMul", X, f(6, 3)),
    case("Einsum", X, f(6, 3), equation="nchw,wk->nck"),
    case("Attention", X, f(2, 4, 7, 6), f(2, 4, 7, 6), f(7, 7), opset=23),
    case("Attention", f(2, 5, 8), f(2, 5, 8), f(2, 5, 8), q_num_heads=2, kv_num_heads=2, opset=23),
    case("BatchNormalization", X, f(4), f(4), f(4), np.abs(f(4)), epsilon=0.01),
    case("InstanceNormalization", X, f(4), f(4)),
    case("GroupNormalization", X, f(4), f(4), num_groups=2),
    case("LayerNormalization", X, f(7, 6), f(7, 6), axis=2),
    case("RMSNormalization", X, f(6), opset=23),
    case("LpNormalization", X, axis=1),
    case("LRN", X, size=3, alpha=0.5),
    case("Conv", X, f(6, 2, 3, 3), f(6), group=2, pads=[1, 1, 1, 1], dilations=[2, 1]),
    case("Conv", X, f(3, 4, 3, 2), pads=[0, 1, 2, 0], strides=[2, 1]),
    case("Conv", X, f(3, 4, 3, 3), auto_pad="SAME_UPPER", strides=[2, 2]),
    case("Conv", X, f(3, 4, 2, 2), auto_pad="SAME_LOWER"),
    case("MaxPool", X, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
    case("MaxPool", X, kernel_shape=[2, 2], strides=[2, 2], auto_pad="SAME_UPPER"),
    case("AveragePool", X, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
    case("AveragePool", X, kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1),
    case("Resize", X, None, None, i(2, 4, 10, 4), mode="linear"),
    case(
        "Resize", X, None, None, i(2, 4, 10, 9), mode="cubic", coordinate_transformation_mode="align_corners"
    ),
    case("Resize", X, None, None, i(2, 4, 3, 4), mode="linear", antialias=1, exclude_outside=1),
    case("Resize", X, None, np.float32([1, 1, 2, 1.5]), nearest_mode="floor"),
    case("Cast", np.abs(X) * 30, to=onnx.TensorProto.UINT8),
    case("CastLike", i(1, 2), X),
    case("Constant", value_ints=[1, 2]),
    case("ConstantOfShape", i(2, 3), value=onnx.numpy_helper.from_array(i(5))),
    case("Concat", X, f(2, 1, 7, 6), axis=-3),
    case("Expand", f(4, 1, 6), i(2, 1, 7, 1)),
    case("Flatten", X, axis=-1),
    case("Gather", X, np.int64(-1), axis=2),
    case("Gather", X, i([0, 1], [3, 0]), axis=1),
    case("GatherElements", f(2, 3), i([0, -1], [1, 1]), axis=1),
    case("GatherND", X, i([0, 1], [1, 3])),
    case("ScatterND", f(4, 3), i([0], [2]), f(2, 3)),
    case("Pad", X, i(0, 1, 2, 0, 0, 0, 1, 3), np.float32(2)),
    case("Pad", X, i(1, 2, 3, 0), None, i(-2, -1), mode="reflect"),
    case("Pad", X, pads=[0, 0, 1, 1, 0, 0, 2, 2], mode="edge", opset=9),
    case("Range", np.int64(1), np.int64(9), np.int64(3)),
    case("Reshape", X, i(0, -1, 3)),
    case("Shape", X, start=1, end=-1),
    case("Slice", X, i(1, -1), i(2**62, -(2**62)), i(2, 3), i(2, -1)),
    case("Slice", X, starts=[1], ends=[-1], axes=[2], opset=9),
    case("SpaceToDepth", f(2, 3, 4, 6), blocksize=2),
    case("DepthToSpace", f(2, 8, 3, 2), blocksize=2),
    case("Split", X, i(1, 3), axis=1, outputs=2),
    case("Split", X, axis=2, num_outputs=2, outputs=2),
    case("Squeeze", f(1, 3, 1), i(-1)),
    case("Unsqueeze", X, axes=[-1, 1], opset=11),
    case("Tile", X, i(1, 2, 1, 3)),
    case("Transpose", X, perm=[0, 2, 3, 1]),
    case("QuantizeLinear", X * 9, *q(0.05, 30)),
    case("QuantizeLinear", X, np.abs(f(4)) / 50, s8(4)),
    case("DequantizeLinear", s8(4, 3), np.abs(f(4)), s8(4), axis=0),
    case("DynamicQuantizeLinear", X, outputs=3),
    case("ConvInteger", u8(2, 4, 7, 6), u8(3, 4, 3, 3), np.uint8(9), np.uint8(70), pads=[1, 1, 1, 1]),
    case("MatMulInteger", u8(2, 5), s8(5, 3), np.uint8(9), s8(3)),
    case(
        "QLinearConv",
        *LEVELS,
        s8(3, 4, 3, 3),
        np.abs(f(3)) / 99,
        np.zeros(3, np.int8),
        *OUT,
        np.int32([1] * 3),
    ),
    case("QLinearMatMul", *LEVELS, u8(6, 3), *q(0.01, 64), *OUT),
    case("QGemm", u8(2, 5), *q(0.05, 60), u8(3, 5), *q(0.01, 64), np.int32([500, 0, -900]), *OUT, transB=1),
    case("QLinearAdd", *LEVELS, u8(4, 1, 1), *q(0.033, 3), *OUT),
    case("QLinearMul", *LEVELS, u8(4, 1, 1), *q(0.033, 3), *OUT),
    case("QLinearConcat", *OUT, *LEVELS, *LEVELS, axis=1),
    case("QLinearAveragePool", *LEVELS, *OUT, kernel_shape=[3, 3]),
    case("QLinearGlobalAveragePool", *LEVELS, *q(0.003, 100), channels_last=1),
    case("QLinearLeakyRelu", *LEVELS, *OUT, alpha=0.1),
    case("QLinearSigmoid", *LEVELS, *q(1 / 256, 0)),
    case("Upsample", X, np.float32([1, 1, 2, 1.5]), opset=9),
    case("Upsample", X, scales=[1.0, 1.0, 2.0, 3.0], mode="linear", opset=7),
    case("Resize", X, np.float32([1, 1, 0.6, 1.5]), opset=10),
    case("Resize", X, np.float32([1, 1, 0.6, 2.5]), mode="linear", opset=10),
    case("FusedConv", X, f(3, 4, 3, 3), f(3), f(2, 3, 7, 6), pads=[1] * 4, activation="Relu"),
    case("FusedConv", X, f(3, 4, 1, 1), activation="Clip", activation_params=[0.0, 1.5]),
    case("FusedGemm", f(2, 5), f(3, 5), f(3), transB=1, activation="LeakyRelu", activation_alpha=0.3),
    case("FusedMatMul", X, X, alpha=0.5, transB=1),
    case("FusedMatMul", f(3, 2, 4), f(2, 4, 5), transBatchA=1),
    case("BiasGelu", X, f(6)),
    case("FastGelu", X, f(6)),
    case("QuickGelu", X, alpha=1.0),
    case("SkipLayerNormalization", f(2, 5, 6), f(2, 5, 6), f(6), f(6), f(6), epsilon=1e-3),
    case("Attention", f(2, 5, 6), f(6, 18), f(18), num_heads=2),
    case("MultiHeadAttention", f(2, 5, 6), f(2, 5, 6), f(2, 5, 6), f(18), num_heads=3),
    case("QLinearSoftmax", *LEVELS, *q(1 / 256, 0), axis=-1, opset=13),
]


def one_node(operator, inputs, attributes, opset, n_outputs):
    names = ["" if value is None else f"in{index}" for index, value in enumerate(inputs)]
    outputs = [f"out{index}" for index in range(n_outputs)]
    if operator == "QLinearSoftmax":
        attributes = attributes | {"opset": opset}

    is_fused = operator in fused.OPERATORS and opset < 23
    domain = "com.microsoft" if operator in MICROSOFT or is_fused else ""
    node = onnx.helper.make_node(operator, names, outputs, domain=domain, **attributes)
    given = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    weights = [onnx.numpy_helper.from_array(value, name) for name, value in given.items()]

    graph = onnx.helper.make_graph([node], "g", [], [onnx.ValueInfoProto(name=n) for n in outputs], weights)
    opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


@pytest.mark.parametrize(("operator", "inputs", "attributes", "opset", "n_outputs"), CASES)
def test_an_operator_gives_what_onnx_runtime_gives(operator, inputs, attributes, opset, n_outputs):
    if opset > 21 and onnx.defs.onnx_opset_version() < 25:
        pytest.skip("this opset is newer than the libraries")

    model = one_node(operator, inputs, attributes, opset, n_outputs)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {})

    program = Program.of(model.graph, model.graph.node, opset)
    found = program.run({}, program.outputs).values()

    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        error = np.abs(ours.double().numpy() - theirs)
        if operator.startswith("Q"):  # a tie may round the other way
            assert error.max() <= 1 and error.mean() < 0.1
        else:
            assert (error <= 1e-4 * (1 + np.abs(theirs))).all()


def test_every_operator_has_a_case():
    assert {case.values[0] for case in CASES} == {*OPERATORS, *fused.OPERATORS, "Upsample"}


def test_gradients_pass_through_rounding_but_not_through_saturation():
    x = torch.tensor([-0.02, 0.26, 30.0], requires_grad=True)
    scale = torch.tensor(0.1)
    zero = torch.tensor(0, dtype=torch.uint8)

    restored = OPERATORS["DequantizeLinear"](OPERATORS["QuantizeLinear"](x, scale, zero), scale, zero)

    assert restored.tolist() == pytest.approx([0, 0.3, 25.5])
    assert torch.autograd.grad(restored.sum(), x)[0].tolist() == pytest.approx([0, 1, 0])
