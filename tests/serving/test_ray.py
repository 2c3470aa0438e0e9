"""Scans and the Serve deployment, on one real Ray instance on loopback.

Ray is imported inside the tests only: it reads the setting that keeps it on loopback at its first import.
"""

import csv
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image

import depthguard as dg
from depthguard.api.guard import fitted
from depthguard.scan.cluster import scan_rows
from depthguard.scan.listing import list_inputs
from depthguard.scan.ray_connection import private_instance
from depthguard.scan.scoring import scan_items
from depthguard.serving.deployment import ray_deployment

pytestmark = [
    pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:ray"),
]


@pytest.fixture(scope="module", autouse=True)
def ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        # On a busy machine Serve would give up on a proxy that is still importing.
        patch.setenv("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "120")
        with private_instance(num_cpus=2, num_gpus=0, object_store_memory=200 * 2**20):
            yield sys.modules["ray"]


@pytest.fixture(scope="module")
def inputs(digits, tmp_path_factory):
    """Files, one of them unreadable, and an array that fills several tasks."""
    folder = tmp_path_factory.mktemp("inputs")
    for row in range(6):
        Image.fromarray(digits[0][600 + row, :, :, 0]).save(folder / f"{row}é.png")
    (folder / "3é.png").write_text("not an image")
    np.save(array := tmp_path_factory.mktemp("array") / "digits.npy", digits[0][700:1500])
    return folder, array


@pytest.fixture(scope="module")
def port(ray):
    """Of Serve's proxy, which is slow to start."""
    from ray import serve

    with socket.create_server(("127.0.0.1", 0)) as free:
        number = free.getsockname()[1]

    serve.start(http_options={"host": "127.0.0.1", "port": number})
    yield number
    serve.shutdown()


def assert_same(rows, plain):
    """Equal, but for the float rounding of scores in batches of another size."""
    for row, other in zip(rows, plain, strict=True):
        for key, tolerance in (("score", 2e-3), ("p_value", 0.02)):
            assert float(row.pop(key) or 0) == pytest.approx(float(other.pop(key) or 0), abs=tolerance)
        assert row == other


def test_the_instance_is_private(ray):
    import psutil  # Ray brings its own
    from ray._common.usage import usage_lib

    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert not usage_lib.usage_stats_enabled()
    # The process that would ask the clouds' metadata addresses finds the file that stops it.
    [reporter] = ray._private.worker._global_node.all_processes["dashboard"]
    home = psutil.Process(reporter.process.pid).environ()["HOME"]
    assert Path(home, "ray_bootstrap_config.yaml").read_text() == "{}"
    assert ray.get(ray.remote(lambda: os.environ["HOME"]).remote()) == os.environ["HOME"]


def test_a_worker_killed_midway_changes_no_row(digit_guard, digit_guard_file, inputs, tmp_path):
    def load_guard():
        guard = dg.Guard.load(digit_guard_file)
        with (tmp_path / "loads").open("a") as log:
            print(os.getpid(), file=log)
        scoring = import_module("depthguard.scan.scoring")  # the worker's own
        check = scoring.check

        def check_or_die(*arguments, **options):
            with (tmp_path / "checks").open("a") as log:
                print("checked", file=log)
            if len((tmp_path / "checks").read_text().split()) >= 3 and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return check(*arguments, **options)

        scoring.check = check_or_die
        return guard

    items = list_inputs(inputs, fitted(digit_guard).classifier.preprocessing)
    rows = list(scan_rows(load_guard, iter(items), None))
    assert (tmp_path / "killed").exists() and len(rows) == 806 and rows[3].error
    assert_same(map(vars, rows), map(vars, scan_items(digit_guard, items)))
    loads = (tmp_path / "loads").read_text().split()
    assert 2 <= len(loads) == len(set(loads)) <= 4


def test_the_command_on_an_address(ray, cli, digit_guard_file, inputs, probes, tmp_path):
    arguments = ["scan", digit_guard_file, *inputs, tmp_path / "probes.npy", "--fpr", "0.2", "--monitor"]
    np.save(tmp_path / "probes.npy", probes)
    address = ray.get_runtime_context().gcs_address
    command = [sys.executable, "-m", "depthguard", *arguments, "--ray", address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    status, out, error = cli(*arguments)
    assert done.returncode == status == 1 and done.stderr.endswith(error)
    assert_same(csv.DictReader(done.stdout.splitlines()), csv.DictReader(out.splitlines()))
    assert ",true,links," in done.stdout


def test_a_guard_that_the_workers_cannot_load(digit_guard, inputs, tmp_path):
    items = list_inputs(inputs[:1], fitted(digit_guard).classifier.preprocessing)
    with pytest.raises(dg.DepthguardError, match=r"worker cannot load .*elsewhere"):
        list(scan_rows(partial(dg.Guard.load, tmp_path / "elsewhere"), items, None))


def test_what_cannot_run_is_refused_at_once(digit_guard, inputs):
    items = list_inputs(inputs[:1], fitted(digit_guard).classifier.preprocessing)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{deaf.getsockname()[1]}"
        for address, cause in (
            (closed, "cannot join"),
            (f"ray://{closed}", "HOST:PORT"),
            (":x", "HOST:PORT"),
        ):
            with pytest.raises(dg.DepthguardError, match=cause):
                list(scan_rows(None, items, address))
    with pytest.raises(dg.DepthguardError, match="no GPU"):
        list(scan_rows(None, items, None, gpu=True))
    assert list(scan_rows(None, [], None)) == []
    with pytest.raises(dg.DepthguardError, match="function that returns"):
        ray_deployment(digit_guard)


def test_the_serve_deployment(port, digit_guard_file, infer, images, agree, monkeypatch, tmp_path):
    import tritonclient.http as triton
    from ray import serve

    monkeypatch.setenv("DEPTHGUARD_TOKEN", "sesame")
    token = {"Authorization": "Bearer sesame"}
    deployment = ray_deployment(partial(dg.Guard.load, digit_guard_file), max_images=32, log=tmp_path / "log")
    try:
        serve.run(deployment.options(num_replicas=1).bind())
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client:
            assert infer(client, images[:1]).status_code == 401
            client.headers.update(token)
            assert infer(client, images[:33]).status_code == 413
            with ThreadPoolExecutor(16) as pool:
                for row, response in enumerate(pool.map(partial(infer, client), images[:, None])):
                    agree(response.columns, slice(row, row + 1))
            Image.fromarray(images[5, :, :, 0]).save(tmp_path / "5.png")
            [result] = client.post("/check", files={"file": (tmp_path / "5.png").read_bytes()}).json()[
                "results"
            ]
            agree({key: [value] for key, value in result.items()}, slice(5, 6))
            assert "depthguard_images_total 65.0" in client.get("/metrics").text

            assert client.get("/v2/health/ready").status_code == 200
            assert client.get("/v2/models/guard/config").json()["max_batch_size"] == 32
            assert infer(client, images[:1], data=[[0]] * 100_000).status_code == 400
            assert client.post("/check?fpr=1e-9").status_code == 400
        with triton.InferenceServerClient(f"127.0.0.1:{port}") as remote:
            tensor = triton.InferInput("images", [9, 28, 28, 1], "UINT8").set_data_from_numpy(images[:9])
            answer = remote.infer("guard", [tensor], headers=token)
            agree({name: answer.as_numpy(name) for name in result.keys() - {"input", "confidence"}}, slice(9))
    finally:
        serve.delete("default")

    [segment] = (tmp_path / "log").glob("*.jsonl")
    lines = [json.loads(line) for line in segment.read_bytes().splitlines()]
    assert len(lines) == 74 and {line["client"] for line in lines} == {"127.0.0.1"}
    agree({key: [line[key] for line in lines[-9:]] for key in lines[0]}, slice(9))


def test_two_replicas_share_a_history_and_outlive_its_store(
    ray, port, digit_guard, digit_guard_file, infer, images, probes, tmp_path, monkeypatch
):
    from ray import serve

    monkeypatch.setenv("DEPTHGUARD_TOKEN", "sesame")
    headers = {"Authorization": "Bearer sesame", "X-Forwarded-For": "203.0.113.9"}

    def load_guard():
        from depthguard.serving.shared_store import SharedStore

        SharedStore.patience = 5  # for a busy machine
        return dg.Guard.load(digit_guard_file)

    def store():
        [name] = [actor for actor in ray.util.list_named_actors(True) if actor["namespace"] == "depthguard"]
        return ray.get_actor(**name)

    def monitored(client, x):
        """A store that is slow still sees the query, and a repeat counts once."""
        deadline = time.monotonic() + 120
        while not (columns := infer(client, x).columns)["monitored"][0]:
            assert time.monotonic() < deadline
            time.sleep(0.2)
        return columns["probing"][0]

    deployment = ray_deployment(load_guard, monitor=True, log=tmp_path)
    try:
        serve.run(deployment.options(num_replicas=2).bind())
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False, timeout=60
        ) as client:
            marks = [monitored(client, x) for x in probes[:-1, None]]
            assert marks == dg.Monitor(digit_guard).check(probes[:-1]).probing.tolist()

            pid = ray.get(store().__ray_call__.remote(lambda self: self.save() or os.getpid()))
            os.kill(pid, signal.SIGSTOP)
            try:
                columns = infer(client, images[:1]).columns
            finally:
                os.kill(pid, signal.SIGKILL)
            assert (columns["monitored"], columns["flagged"]) == ([False], [True])

            assert all(monitored(client, probes[-1:]) for _ in range(10))
            (tmp_path / "history.safetensors").unlink()
    finally:
        serve.delete("default")

    ray.kill(store())
    assert dg.Monitor.load(tmp_path / "history.safetensors", digit_guard).check(probes[:1]).probing[0]

    # Each replica writes a file of its own.
    segments = [path.read_text() for path in tmp_path.glob("*.jsonl")]
    assert len(segments) == 2 and all('"probing": true' in segment for segment in segments)
    assert "203.0.113.9" not in "".join(segments)
