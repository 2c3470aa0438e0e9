"""A model behind the Open Inference Protocol, on a server that each test starts on loopback."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch

import depthguard as dg
from depthguard.models import endpoints

SECRET = "hunter2"
MODEL = "/v2/models/digits"


class Server(ThreadingHTTPServer):
    def __init__(self, model):
        super().__init__(("127.0.0.1", 0), Handler)
        self.model = model
        self.address = f"http://127.0.0.1:{self.server_port}{MODEL}"
        self.input = {"name": "pixels", "datatype": "FP32", "shape": [-1, 1, 28, 28]}
        self.scores = {"name": "scores", "datatype": "FP32", "shape": [-1, 10]}
        self.extensions = []
        self.most_images = 1000
        self.token = None
        self.faults = []  # what happens to the next requests
        self.requests = []
        self.is_over = threading.Event()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body, missing=0, raw=b""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body + raw) + missing))
        if raw:
            self.send_header("Inference-Header-Content-Length", str(len(body)))
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(body + raw)

    def respond(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests.append((self.path, self.headers))

        fault = server.faults.pop(0) if server.faults else None
        if fault == "hang":
            server.is_over.wait()
        elif fault == "trickle":
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\nSlow: ")
                while not server.is_over.wait(0.005):
                    self.wfile.write(b"x")
        elif fault is not None:
            self.answer(*fault)
        elif self.headers.get("Authorization") != server.token:
            self.answer(401, {"error": f"{self.headers['Authorization']} is wrong"})
        else:
            self.answer(*self.route(body))

    do_GET = do_POST = respond

    def route(self, body):
        server = self.server
        outputs = [
            {"name": "label", "datatype": "BYTES", "shape": [-1]},
            {"name": "maps", "datatype": "FP32", "shape": [-1, 6, 14, 14]},
            server.scores,
        ]
        pages = {
            "/v2": {"extensions": server.extensions},
            MODEL: {"inputs": [server.input], "outputs": outputs},
            f"{MODEL}/config": {"max_batch_size": server.most_images},
        }
        if self.path == f"{MODEL}/infer":
            return self.infer(body)

        return (200, pages[self.path]) if self.path in pages else (404, {"error": "unknown model"})

    def infer(self, body):
        declared = self.server.input
        length = int(self.headers.get("Inference-Header-Content-Length", len(body)))
        request = json.loads(body[:length])
        (tensor,) = request["inputs"]

        dtype = {"FP32": "<f4", "UINT8": "u1"}[declared["datatype"]]
        x = np.array(tensor["data"], dtype) if "data" in tensor else np.frombuffer(body[length:], dtype)
        fits = all(a in (-1, b) for a, b in zip(declared["shape"], tensor["shape"], strict=True))
        x = torch.tensor(x).reshape(-1, 1, 28, 28) / (255 if dtype == "u1" else 1)
        asked = [output["name"] for output in request["outputs"]]
        if not fits or len(x) > self.server.most_images or asked != ["scores"]:
            return 400, {"error": "bad request"}

        y = self.server.model(x)
        y = y[0] if len(declared["shape"]) == 3 and declared["shape"][0] != -1 else y
        y = y.reshape(-1, *self.server.scores["shape"][1:]) if y.ndim == 2 else y
        output = self.server.scores | {"shape": y.shape}
        if request["outputs"][0].get("parameters", {}).get("binary_data"):
            raw = y.numpy(force=True).astype({"FP32": "<f4", "FP16": "<f2"}[output["datatype"]]).tobytes()
            return 200, {"outputs": [output | {"parameters": {"binary_data_size": len(raw)}}]}, 0, raw
        if output["datatype"] == "FP16":  # as Triton answers
            return 400, {"error": "sending FP16 data via JSON is not supported"}

        return 200, {"outputs": [output | {"data": y.flatten().tolist()}]}


@pytest.fixture
def server(lenet, monkeypatch):
    monkeypatch.setattr(endpoints, "PAUSES", (0, 0, 0))
    monkeypatch.delenv(endpoints.AUTHORIZATION, raising=False)
    monkeypatch.delenv(endpoints.TIMEOUT, raising=False)

    with Server(lenet.model) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.is_over.set()
        server.shutdown()


@pytest.fixture
def x(digits):
    return torch.from_numpy(digits[0][:5]).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize("extensions", [[], ["binary_tensor_data"]])
@pytest.mark.parametrize(
    ("datatype", "shape"),
    [
        ("FP32", [-1, 1, 28, 28]),
        ("UINT8", [-1, 28, 28, 1]),
        ("FP32", [2, 1, 28, 28]),
        ("FP32", [-1, 28, 28]),
        ("FP32", [28, 28, 1]),
        ("FP32", [-1, 1, 1, 28, 28]),
    ],
)
def test_the_metadata_says_how_to_ask(server, datatype, shape, extensions, lenet, x):
    server.input |= {"datatype": datatype, "shape": shape}
    server.extensions = extensions
    classifier = dg.load_classifier(server.address)

    assert classifier.preprocessing.shape == (1, 28, 28)
    assert torch.allclose(classifier(x), lenet(x), atol=1e-4)
    assert ("Inference-Header-Content-Length" in server.requests[-1][1]) == bool(extensions)


def test_tritons_largest_batch_is_kept_to(server, lenet, x):
    server.extensions = ["model_configuration"]
    server.most_images = 2

    assert torch.allclose(dg.load_classifier(f"{server.address}/infer")(x), lenet(x), atol=1e-4)


def test_a_batch_limit_that_a_gateway_hides_is_found_once(server, lenet, x):
    server.most_images = 3
    classifier = dg.load_classifier(server.address)
    assert torch.allclose(classifier(x), lenet(x), atol=1e-4)

    server.requests.clear()
    classifier(x)
    assert len(server.requests) == 3

    server.most_images = 0
    with pytest.raises(dg.DepthguardError, match="status 400, bad request"):
        classifier(x)


@pytest.mark.parametrize("scores", [{"datatype": "FP16"}, {"shape": [-1, 1, 10]}], ids=str)
def test_scores_in_half_precision_or_with_a_spare_axis(server, scores, lenet, x):
    server.extensions = ["binary_tensor_data"]
    server.scores |= scores

    assert torch.allclose(dg.load_classifier(server.address)(x), lenet(x), rtol=1e-3, atol=1e-3)


def test_passing_faults_are_retried_a_few_times(server, lenet, x):
    classifier = dg.load_classifier(server.address)
    expected = classifier(x)

    server.faults = [(503, b""), (200, b"{", 100), (429, b"")]
    assert torch.equal(classifier(x), expected)

    server.faults = [(503, {"error": "busy"})] * 5
    with pytest.raises(endpoints.Unavailable, match=r"failed 4 times \(status 503, busy\)"):
        classifier(x)
    assert len(server.faults) == 1


def test_a_server_that_hangs_or_is_gone(server, monkeypatch):
    monkeypatch.setenv(endpoints.TIMEOUT, "0.02")
    for fault in ("hang", "trickle"):
        server.faults = [fault] * 4
        with pytest.raises(dg.DepthguardError, match=r"no answer within 0\.02 s"):
            dg.load_classifier(server.address)

    monkeypatch.delenv(endpoints.TIMEOUT)
    server.is_over.set()
    server.shutdown()
    server.server_close()
    with pytest.raises(dg.DepthguardError, match="check that the server is up"):
        dg.load_classifier(server.address)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ((404, {"error": "too\nlarge"}), "status 404, too ?large"),
        ((307, b""), "status 307"),
        ((200, b"<html>"), "not answer in JSON"),
        ((200, {"outputs": []}), "does not follow"),
        ((200, {"outputs": [{"name": "scores", "shape": [5, 10], "data": [1]}]}), "does not follow"),
        ((200, {"outputs": [{"name": "scores", "shape": [1, 10], "data": [1] * 10}]}), "not logits"),
        ((200, {"outputs": [{"name": "scores", "shape": [5, 2], "data": [1] * 10}]}), "2 classes.*10"),
    ],
)
def test_other_faults_are_not_retried(server, fault, cause, x):
    classifier = dg.load_classifier(server.address)
    classifier(x)
    server.requests.clear()

    server.faults = [fault]
    with pytest.raises(dg.DepthguardError, match=cause):
        classifier(x)
    assert len(server.requests) == 1


def test_credentials_go_in_a_header_and_nowhere_else(server, cli, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=digits[0][:60])
    fit = ["fit", "--data", "data.npz", "--detector", "softmax", "--out", "guard"]

    addresses = [server.address.replace("//", f"//me:{SECRET}@"), f"{server.address}?key={SECRET}"]
    for address in [*addresses, addresses[0].replace("http", "grpc"), addresses[0][7:]]:
        status, printed, error = cli(*fit, "--model", address)
        assert status == 2 and endpoints.AUTHORIZATION in error and SECRET not in printed + error
    assert not server.requests

    monkeypatch.setenv(endpoints.AUTHORIZATION, f"Bearer {SECRET}")
    status, _, error = cli(*fit, "--model", server.address)
    assert status == 2 and "status 401" in error and SECRET not in error

    server.token = f"Bearer {SECRET}"
    assert cli(*fit, "--model", server.address)[0] == 0
    assert SECRET.encode() not in (tmp_path / "guard").read_bytes()


@pytest.mark.parametrize("role", ["model", "witness"])
def test_a_guard_file_alone_never_connects(role, server, cli, lenet_weights, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=digits[0][:100])
    named = [f"--{role}", server.address]
    local = [] if role == "model" else ["--model", "zoo:lenet5", "--weights", lenet_weights]
    detector = ["--detector", "fusion-clean:signals=confidence+witness"]
    assert cli("fit", *local, *named, *detector, "--data", "data.npz", "--out", "guard")[0] == 0
    server.requests.clear()

    commands = [
        ["scan", "guard", "data.npz"],
        ["calibrate", "guard", "--data", "data.npz"],
        ["evaluate", "guard", "--data", "data.npz", "--out", "report"],
        ["attack", "--against", "guard", "--data", "data.npz", "--attack", "square", "--out", "a.npz"],
        ["fit", "--like", "guard", "--data", "data.npz", "--out", "second"],
    ]
    for command in commands:
        status, _, error = cli(*command)
        assert status == 2 and f"never connects to: name it with --{role}" in error
    with pytest.raises(dg.DepthguardError, match="never connects"):
        dg.Guard.load("guard")
    assert cli("inspect", "guard")[0] == 0
    assert not server.requests

    assert cli("scan", "guard", "data.npz", *named, "--out", "verdicts.csv")[0] == 0

    server.model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10))
    assert "other outputs" in cli("scan", "guard", "data.npz", *named)[2]
