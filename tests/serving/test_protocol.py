"""The Open Inference Protocol, against NVIDIA's client and against bodies written out from the spec."""

import json
import struct

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException

from depthguard.errors import DepthguardError
from depthguard.models.preprocessing import Preprocessing
from depthguard.serving import protocol
from depthguard.serving.settings import Settings

INFER = "/v2/models/guard/infer"
OUTPUTS = ["label", "score", "p_value", "flagged", "disputed", "second_label"]


@pytest.fixture
def remote(client):
    with triton.InferenceServerClient(f"127.0.0.1:{client.base_url.port}") as remote:
        remote.register_plugin(lambda request: request.headers.update(Authorization="Bearer usual"))
        yield remote


def tensor(x, binary=True):
    datatype = "UINT8" if x.dtype == np.uint8 else "FP32"
    return [triton.InferInput("images", list(x.shape), datatype).set_data_from_numpy(x, binary)]


def as_floats(x):
    return x.transpose(0, 3, 1, 2).astype(np.float32) / 255


def test_tritonclient_reads_health_and_metadata(remote):
    assert remote.is_server_live() and remote.is_server_ready() and remote.is_model_ready("guard")
    assert not remote.is_model_ready("other")
    assert remote.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    metadata = remote.get_model_metadata("guard")
    assert metadata["inputs"] == [{"name": "images", "datatype": "FP32", "shape": [-1, 1, 28, 28]}]
    assert [output["name"] for output in metadata["outputs"]] == OUTPUTS


def test_metadata_and_config_name_the_guard(remote, digit_guard):
    facts = {"checksum": digit_guard.describe()["checksum"], "detector": "hamper:halfspaces=500", "fpr": 0.05}
    assert remote.get_model_metadata("guard")["parameters"] == facts

    config = remote.get_model_config("guard")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (256, [1, 28, 28])
    assert config["parameters"]["checksum"]["string_value"] == facts["checksum"]

    # Triton's own schema refuses a key or a type that it does not know.
    pytest.importorskip("grpc")
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    parsed = pytest.importorskip("google.protobuf.json_format").ParseDict(config, schema.ModelConfig())
    assert [output.name for output in parsed.output] == OUTPUTS


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("layout", [np.asarray, as_floats])
def test_tritonclient_gets_the_offline_verdicts(remote, images, agree, layout, binary):
    result = remote.infer("guard", tensor(layout(images[:9]), binary), request_id="é-42")
    agree({name: result.as_numpy(name) for name in OUTPUTS}, slice(9))
    assert result.get_response()["id"] == "é-42"
    declared = {o["name"]: o["datatype"] for o in remote.get_model_metadata("guard")["outputs"]}
    assert {name: result.get_output(name)["datatype"] for name in OUTPUTS} == declared


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_tritonclient_may_compress(remote, images, agree, algorithm):
    result = remote.infer("guard", tensor(images), request_compression_algorithm=algorithm, priority=1)
    agree({name: result.as_numpy(name) for name in OUTPUTS}, slice(None))


def test_outputs_come_as_asked(remote, images, expected):
    asked = [
        triton.InferRequestedOutput("flagged"),
        triton.InferRequestedOutput("p_value", binary_data=False),
        triton.InferRequestedOutput("label"),
    ]
    result = remote.infer("guard", tensor(images[:5]), outputs=asked)
    outputs = result.get_response()["outputs"]
    assert [(o["name"], "data" in o) for o in outputs] == [
        ("flagged", False),
        ("p_value", True),
        ("label", False),
    ]
    assert result.as_numpy("label").tolist() == expected.label[:5].tolist()


def test_tritonclient_shows_the_cause_of_a_refusal(remote, images):
    with pytest.raises(InferenceServerException, match="this server has 'guard'"):
        remote.infer("other", tensor(images))
    with pytest.raises(InferenceServerException, match="classification"):
        remote.infer("guard", tensor(images), outputs=[triton.InferRequestedOutput("label", class_count=2)])


def test_binary_bodies_byte_for_byte(client, images, expected):
    request = {
        "inputs": [
            {
                "name": "images",
                "shape": [2, 1, 28, 28],
                "datatype": "FP32",
                "parameters": {"binary_data_size": 6272},
            }
        ],
        "parameters": {"binary_data_output": True},
        "outputs": [
            {"name": "label"},
            {"name": "score", "parameters": {"binary_data": False}},
            {"name": "flagged"},
        ],
    }
    head = json.dumps(request).encode()
    body = head + struct.pack("<1568f", *images[:2].ravel() / 255)
    response = client.post(INFER, content=body, headers={"Inference-Header-Content-Length": str(len(head))})
    end = int(response.headers["Inference-Header-Content-Length"])
    assert response.content[end:] == struct.pack("<2q2?", *expected.label[:2], *expected.flagged[:2])
    assert json.loads(response.content[:end])["outputs"][1]["data"] == pytest.approx(
        expected.score[:2], abs=2e-3
    )


def test_json_in_gives_json_out_flat_or_nested(client, infer, images, agree):
    for data in (images[:3].ravel(), images[:3], images[:3].reshape(3, -1), images[:3].ravel() * 1.0):
        response = infer(client, images[:3], data=data.tolist())
        assert response.headers["content-type"] == "application/json"
        assert response.json().keys() == {"model_name", "outputs"}
        agree(response.columns, slice(3))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_request_saved_by_a_windows_editor(client, infer, images, encoding):
    plain = infer(client, images[:1])
    saved = (plain.request.content.decode() + "\r\n").encode(encoding)
    assert client.post(INFER, content=saved).json() == plain.json()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"name": "input"}, "'images'"),
        ({"datatype": "INT64"}, "datatype"),
        ({"shape": [28, 28, 1]}, "wrong shape"),
        ({"shape": [0, 28, 28, 1], "data": []}, "at least one image"),
        ({"shape": [-1, 28, 28, 1]}, "shape"),
        ({"shape": [2**31, 2**31, 2**31, 1]}, "make them agree"),
        ({"shape": [1, 14, 56, 1]}, "wrong size"),
        ({"shape": [1, 14, 28, 2]}, "channel"),
        ({"data": None}, "either"),
        ({"data": [1] * 783}, "make them agree"),
        ({"data": np.zeros((1, 1, 28, 28)).tolist()}, "make them agree"),
        ({"data": [256] * 784}, "0 to 255"),
        ({"data": [0.5] * 784}, "0 to 255"),
        ({"data": ["1"] * 784}, "numbers"),
        ({"data": [True] * 784}, "numbers"),
        ({"data": [10**400] * 784}, "numbers"),
        ({"data": [[1] * 783, [1]]}, "numbers"),
        ({"datatype": "FP32", "shape": [1, 1, 28, 28]}, "divide"),
        ({"datatype": "FP32", "shape": [1, 1, 28, 28], "data": [1e300] * 784}, "infinite"),
    ],
)
def test_a_bad_tensor_is_a_400_that_names_the_cause(client, infer, images, fields, cause):
    response = infer(client, images[:1], **fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]


def binary(size, raw):
    tensor = {"name": "images", "datatype": "UINT8", "shape": [1, 28, 28, 1]}
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": size}}]}).encode()
    return head + bytes(raw), {protocol.JSON_LENGTH: str(len(head))}


@pytest.mark.parametrize(
    ("body", "headers", "cause"),
    [
        (b"", {}, "not JSON"),
        (b"\x89PNG\r\n", {}, "/check"),
        (b"[" * 100_000, {}, "not JSON"),
        (b"[]", {}, "JSON object"),
        (b"{}", {}, "inputs"),
        (b'{"inputs": [], "inputs": []}', {}, "twice"),
        (b'{"id": "' + b"x" * 70_000 + b'"}', {}, "length"),
        (b"{}", {protocol.JSON_LENGTH: "3"}, "from 1 to 2"),
        (b"{}", {protocol.JSON_LENGTH: "two"}, "from 1 to 2"),
        (*binary(784, 700), "700 bytes follow"),
        (*binary(784, 800), "800 bytes follow"),
        (*binary(700, 700), "takes 784 bytes"),
        (binary(784, 784)[0], {}, protocol.JSON_LENGTH),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_a_400_that_names_the_cause(client, body, headers, cause):
    response = client.post(INFER, content=body, headers=headers)
    assert response.status_code == 400
    assert cause in response.json()["error"]


def test_unknown_routes_answer_in_the_protocols_form(client):
    for path, status in (("/v2/models/guard/versions/1", 404), ("/docs", 404), (INFER, 405)):
        response = client.get(path)
        assert (response.status_code, list(response.json())) == (status, ["error"])


def test_bytes_become_the_pixels_of_an_offline_check():
    x = np.arange(2 * 8 * 16 * 3).astype(np.uint8).reshape(2, 8, 16, 3)
    tensor = {"name": "images", "datatype": "UINT8", "shape": x.shape, "data": x.tolist()}
    body = json.dumps({"inputs": [tensor]}).encode()
    preprocessing = Preprocessing(channels=3, size=(8, 16))

    request = protocol.decode(None, OUTPUTS, body, preprocessing, Settings())
    assert np.array_equal(request.batch.pixels.numpy(), x.transpose(0, 3, 1, 2) / np.float32(255))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
)


@given(st.sampled_from(["name", "datatype", "shape", "data", "parameters"]), VALUES)
def test_any_value_in_any_field_is_read_or_refused_in_one_line(field, value):
    tensor = {"name": "images", "datatype": "UINT8", "shape": [1, 1, 1, 1], "data": [0]} | {field: value}
    body = json.dumps({"inputs": [tensor]}).encode()
    try:
        request = protocol.decode(None, OUTPUTS, body, Preprocessing(channels=1, size=(1, 1)), Settings())
    except DepthguardError as error:
        assert "\n" not in str(error)
    else:
        assert list(request.batch.pixels.numpy().shape) == tensor["shape"]


@given(
    st.recursive(st.integers(0, 9), lambda inner: st.lists(inner, max_size=3), max_leaves=8),
    st.integers(1, 3),
)
def test_any_nesting_keeps_the_order_of_its_values_or_is_refused(data, width):
    tensor = {"name": "images", "datatype": "UINT8", "shape": [1, 1, width, 1], "data": [data]}
    body = json.dumps({"inputs": [tensor]}).encode()
    written = [int(character) for character in json.dumps(data) if character.isdigit()]

    try:
        request = protocol.decode(None, OUTPUTS, body, Preprocessing(channels=1, size=(1, width)), Settings())
    except DepthguardError:
        assert data != written or len(written) != width
    else:
        assert (255 * request.batch.pixels.numpy()).ravel().round().tolist() == written
