"""Models behind a real MLServer, which `make test` installs into an environment of its own."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch

import depthguard as dg

MLSERVER = Path(__file__).parents[2] / ".venv-mlserver/bin/mlserver"
WEIGHTS = np.random.default_rng(0).normal(size=(48, 5)).astype(np.float32)

RUNTIME = """
import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.errors import InferenceError
from mlserver.types import InferenceResponse

class Linear(MLModel):
    async def predict(self, request):
        x = NumpyCodec.decode_input(request.inputs[0])
        if self.name == "last":
            x = x.transpose(0, 3, 1, 2)
        if x.shape[1:] != (3, 4, 4) or (self.name == "limited" and len(x) > 3):
            raise InferenceError("wrong shape")

        scores = x.reshape(len(x), -1) @ np.load("weights.npy")
        scores = scores.astype("f2" if self.name == "half" else "f4")
        outputs = [NumpyCodec.encode_output("label", scores.argmax(1))]
        outputs.append(NumpyCodec.encode_output("scores", scores))
        return InferenceResponse(model_name=self.name, outputs=outputs)
"""
DECLARED = {
    "inputs": [{"name": "images", "datatype": "FP32", "shape": [-1, 3, 4, 4]}],
    "outputs": [{"name": "scores", "datatype": "FP16", "shape": [-1, 5]}],
}
MODELS = {"silent": {}, "last": {}, "limited": {}, "half": DECLARED}


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    if not MLSERVER.exists() and not os.environ.get("CI"):
        pytest.skip("needs .venv-mlserver")

    folder = tmp_path_factory.mktemp("mlserver")
    np.save(folder / "weights.npy", WEIGHTS)
    for name, metadata in MODELS.items():
        (folder / name).mkdir()
        (folder / name / "runtime.py").write_text(RUNTIME)
        settings = {"name": name, "implementation": "runtime.Linear"} | metadata
        (folder / name / "model-settings.json").write_text(json.dumps(settings))

    with ExitStack() as held:
        free = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(2)]
    settings = {"host": "127.0.0.1", "http_port": free[0], "grpc_port": free[1], "metrics_endpoint": None}
    (folder / "settings.json").write_text(json.dumps(settings | {"parallel_workers": 0, "debug": False}))

    url = f"http://127.0.0.1:{free[0]}/v2/models"
    with subprocess.Popen([MLSERVER, "start", "."], cwd=folder) as server:
        try:
            while not all(is_ready(f"{url}/{name}") for name in MODELS):
                assert server.poll() is None
                time.sleep(0.2)
            yield url
        finally:
            server.kill()


def is_ready(model):
    with suppress(httpx.TransportError):
        return httpx.get(f"{model}/ready", trust_env=False).status_code == 200


@pytest.mark.filterwarnings("ignore::depthguard.DepthguardWarning")
@pytest.mark.parametrize("name", MODELS)
def test_a_guard_gets_the_models_logits(address, name):
    x = torch.rand(60, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    guard = dg.Guard(dg.load_classifier(f"{address}/{name}"), "softmax").fit(x)

    assert np.allclose(guard.check(x).logits, x.flatten(1).numpy() @ WEIGHTS, atol=0.01)
