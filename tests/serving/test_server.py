"""`depthguard serve`, as a process."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPConnection
from subprocess import PIPE

import httpx
import pytest

import depthguard as dg
from tests.serving.test_log import lines_in


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_sigterm_finishes_what_was_accepted(digit_guard_file, digit_guard, images):
    command = [sys.executable, "-m", "depthguard", "serve", digit_guard_file, "--port", "0"]
    command += ["--name", "digits", "--labels-only", "--fpr", "0.5"]
    environment = os.environ | {"DEPTHGUARD_TOKEN": "sesame"}
    with ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, env=environment))
        stack.callback(server.kill)
        address, _, port = server.stdout.readline().decode().split()[-1].rpartition(":")
        assert address == "http://127.0.0.1"

        def connect():
            line = HTTPConnection("127.0.0.1", int(port), timeout=60)
            stack.callback(line.close)
            return line

        idle = connect()
        idle.request("GET", "/metrics")
        assert (refused := idle.getresponse()).status == 401 and refused.read()

        token, lines = {"Authorization": "Bearer sesame"}, []
        for x in images[:8]:
            tensor = {"name": "images", "datatype": "UINT8", "shape": [1, 28, 28, 1], "data": [x.tolist()]}
            body = json.dumps({"inputs": [tensor]}).encode()
            lines.append(connect())
            # All but the closing brace, so that the request is surely unfinished when the signal comes.
            headers = token | {"Content-Length": str(len(body))}
            lines[-1].request("POST", "/v2/models/digits/infer", body[:-1], headers)
        deadline, metrics = time.monotonic() + 60, b""
        while b"depthguard_queued_images 8.0" not in metrics:
            assert time.monotonic() < deadline
            idle.request("GET", "/metrics", headers=token)
            metrics = idle.getresponse().read()

        server.send_signal(signal.SIGTERM)
        while is_listening(int(port)):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        for line in lines:
            line.send(b"}")
        answers = [[o["data"][0] for o in json.load(line.getresponse())["outputs"]] for line in lines]
        verdicts = digit_guard.check(images[:8], fpr=0.5)
        assert answers == [
            list(row) for row in zip(verdicts.label, verdicts.flagged, verdicts.disputed, strict=True)
        ]
        assert server.wait(45) == 0


def test_a_client_that_never_finishes_does_not_hold_the_exit_up(serve, digit_guard, monkeypatch):
    monkeypatch.setattr("depthguard.serving.server._SHUTDOWN_SECONDS", 0.2)

    with socket.socket() as stalled:
        with serve(digit_guard, token=None) as client:
            stalled.connect(("127.0.0.1", client.base_url.port))
            stalled.sendall(b"POST /check HTTP/1.1\r\nHost: x\r\nContent-Length: 100\r\n\r\nx")
            while "depthguard_queued_images 1.0" not in client.get("/metrics").text:
                time.sleep(0.01)

        assert b" 408 " not in stalled.recv(4096)


LIVE = b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n"
CHUNKED = b"POST /check HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    ("start", "endless"),
    [
        (b"GET /", b"a"),
        (LIVE + b"Long: ", b"a"),
        (LIVE, b"A: b\r\n"),
        (CHUNKED + b"0\r\n", b"Trailer-A: b\r\n"),
        (b"", LIVE + b"\r\n"),
    ],
    ids=["address", "header", "headers", "trailers", "requests"],
)
def test_a_connection_that_would_fill_the_memory_is_closed_or_no_longer_read(
    serve, digit_guard, start, endless
):
    with serve(digit_guard, token=None) as client:
        with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=3) as line:
            line.sendall(start)
            with pytest.raises((ConnectionError, TimeoutError)):
                for _ in range(1000):
                    line.sendall(endless * (2**16 // len(endless)))

        assert client.get("/v2/health/live").status_code == 200


def test_the_limits_are_on_each_request_and_not_on_a_connection(serve, digit_guard):
    request = LIVE + b"Long: " + b"a" * 4000 + b"\r\n\r\n"

    with (
        serve(digit_guard, token=None) as client,
        socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30) as line,
    ):
        for _ in range(3):
            line.sendall(request * 40)
            answers = b""
            while answers.count(b'{"live":true}') < 40:
                answers += (received := line.recv(2**16))
                assert received


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_off_loopback_it_needs_a_token(cli, digit_guard_file, host):
    status, out, error = cli("serve", digit_guard_file, "--port", 0, "--host", host)
    assert (status, out) == (2, "") and "DEPTHGUARD_TOKEN" in error and "--allow-anyone" in error


def test_sigterm_during_a_reload_ends_cleanly(digits, tmp_path):
    code = f"""
import pathlib, time, torch

def build():
    mark = pathlib.Path({str(tmp_path)!r}, "loads")
    end = time.monotonic() + (2 if mark.exists() else 0)
    while time.monotonic() < end:
        mark.write_text("again")
        torch.rand(300, 300).inverse()
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10))
"""
    (tmp_path / "net.py").write_text(code)
    source = f"{tmp_path / 'net.py'}:build"
    dg.Guard(dg.load_classifier(source), "softmax").fit(digits[0][:60]).save(tmp_path / "guard")

    command = [
        sys.executable,
        "-m",
        "depthguard",
        "serve",
        tmp_path / "guard",
        "--model",
        source,
        "--port",
        "0",
    ]
    with subprocess.Popen(command, stdout=PIPE) as server:
        server.stdout.readline()
        (tmp_path / "loads").touch()
        server.send_signal(signal.SIGHUP)
        while not (tmp_path / "loads").read_text() and server.poll() is None:
            time.sleep(0.01)

        server.terminate()
        assert server.wait(60) == 0


def test_a_port_in_use(cli, digit_guard_file):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, error = cli("serve", digit_guard_file, "--port", taken.getsockname()[1])
    assert status == 2 and "--port" in error and error.count("\n") == 1


@pytest.mark.parametrize(
    ("options", "cause"), [(["--fpr", "1e-6"], "too few calibration images"), (["--name", "a b"], "URL")]
)
def test_a_service_that_could_not_answer_does_not_start(cli, digit_guard_file, options, cause):
    status, out, error = cli("serve", digit_guard_file, "--port", 0, *options)
    assert (status, out) == (2, "") and cause in error


def test_without_the_extra(cli, digit_guard_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    status, _, error = cli("serve", digit_guard_file, "--port", 0)
    assert status == 2 and "'serve' extra" in error


def test_sighup_changes_the_guard_and_loses_no_request(
    digit_guard, lenet, digits, infer, images, probes, tmp_path, monkeypatch, eventually
):
    path = tmp_path / "guard"
    other = dg.Guard(lenet, "softmax", fpr=0.2).fit(digits[0][:200])
    scores = {guard.describe()["checksum"]: guard.check(images).score for guard in (digit_guard, other)}
    old, new = scores
    digit_guard.save(path)

    command = [sys.executable, "-m", "depthguard", "serve", path, "--port", "0", "--log", tmp_path / "log"]
    command += ["--monitor"]
    monkeypatch.setenv("DEPTHGUARD_TOKEN", "sesame")
    with ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True))
        stack.callback(server.kill)
        url = server.stdout.readline().split()[-1]
        client = stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60))
        client.headers["Authorization"] = "Bearer sesame"
        done = threading.Event()

        def keep_asking(row):
            statuses = []
            while not done.wait(0.05):
                statuses.append(infer(client, images[row : row + 1], {"id": str(row)}).status_code)
            return statuses

        def reload(said, checksum, failed):
            server.send_signal(signal.SIGHUP)
            assert said in server.stderr.readline()
            assert infer(client, images[:1], {"id": "0"}).columns["score"] == pytest.approx(
                scores[checksum][:1], abs=2e-3
            )
            assert client.get("/v2/models/guard").json()["parameters"]["checksum"] == checksum
            assert f"depthguard_reload_failed {failed}" in client.get("/metrics").text

        infer(client, probes[:-1], {"id": "probe"})
        with ThreadPoolExecutor(3) as pool:
            asking = [pool.submit(keep_asking, row) for row in range(3)]
            try:
                path.write_bytes(path.read_bytes()[:-100])
                reload("the old one goes on", old, failed=1)
                other.save(path)
                reload(new, new, failed=0)
            finally:
                done.set()
        assert {status for future in asking for status in future.result()} == {200}
        assert infer(client, probes[-1:], {"id": "probe"}).columns["probing"] == [True]

        [segment] = (tmp_path / "log").glob("*.jsonl")
        count = 2 + len(probes) + sum(len(future.result()) for future in asking)
        eventually(lambda: segment.read_bytes().count(b"\n") >= count)

    # The server was killed. Each line is whole, and names the guard that gave its score.
    lines = [json.loads(line) for line in segment.read_bytes().splitlines()]
    assert len(lines) == count and {line["guard"] for line in lines} == {old, new}
    for line in lines:
        if line["request_id"] == "probe":
            continue
        assert line["score"] == pytest.approx(scores[line["guard"]][int(line["request_id"])], abs=2e-3)


def test_an_offer_of_http2_is_passed_over_and_a_trailer_names_no_client(serve, digit_guard, pngs, tmp_path):
    form = (
        b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n%s\r\n--b--\r\n'
        % pngs[0]
    )
    request = (
        b"POST /check HTTP/1.1\r\nHost: test\r\nContent-Type: multipart/form-data; boundary=b\r\n"
        b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQAoAAAAAIAAAAA\r\n"
        b"X-Id: header\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\nX-Id: trailer\r\n\r\n"
    ) % (len(form), form)

    with (
        serve(digit_guard, token=None, log=tmp_path, client_header="X-Id") as client,
        socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30) as line,
    ):
        line.sendall(request)
        assert line.recv(99).split()[1] == b"200"

    assert [line["client"] for line in lines_in(tmp_path)] == ["header"]
