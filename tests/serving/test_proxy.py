"""The shipped configuration in a real nginx, in front of a real service."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

SHIPPED = Path(__file__).parents[2] / "deploy/nginx.conf"
NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
UPLOAD = b"POST /check HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture
def behind(start, tmp_path):
    """A client of the service, and one of the proxy. Only the ports and the patience are changed."""
    if NGINX is None and not os.environ.get("CI"):
        pytest.skip("needs nginx")

    direct = start(
        log=tmp_path / "log", client_header="X-Client-Id", monitor=True, tenant_header="X-Tenant-Id"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    site = SHIPPED.read_text("utf-8").replace(":8000;", f":{direct.base_url.port};")
    site = site.replace("listen 8080", f"listen 127.0.0.1:{port}").replace("timeout 10s", "timeout 3s")
    folders = "".join(
        f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    main = (
        f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {folders}\n{site} }}"
    )
    (tmp_path / "nginx.conf").write_text(main, "utf-8")

    with ExitStack() as stack:
        nginx = stack.enter_context(
            subprocess.Popen([NGINX, "-p", tmp_path, "-c", "nginx.conf", "-e", "errors"])
        )
        stack.callback(nginx.kill)
        proxied = httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers=direct.headers, trust_env=False, timeout=60
        )
        stack.enter_context(proxied)

        while nginx.poll() is None:
            with suppress(httpx.ConnectError):
                proxied.get("/v2/health/live")
                break
        assert nginx.poll() is None, (tmp_path / "errors").read_text()

        yield direct, proxied


@pytest.fixture
def connect(behind):
    with ExitStack() as lines:

        def open_line(sent):
            line = lines.enter_context(socket.create_connection(("127.0.0.1", behind[1].base_url.port), 30))
            with suppress(ConnectionError):
                line.sendall(sent)
            return line

        yield open_line


def test_verdicts_pass_and_a_sender_cannot_name_itself(behind, infer, images, pngs, agree, tmp_path):
    _, proxied = behind
    forged = {"X-Client-Id": "someone else", "X-Tenant-Id": "theirs"}

    agree(infer(proxied, images[:4], headers=forged).columns, slice(4))
    assert proxied.post("/check", files={"file": pngs[0] + bytes(2**21)}).status_code == 200
    assert proxied.get("/metrics").status_code == proxied.get("/v2/%2e%2e/metrics").status_code == 404

    deadline = time.monotonic() + 30
    while not (
        lines := [line for log in tmp_path.glob("log/*.jsonl") for line in log.read_text().splitlines()]
    ):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert (json.loads(lines[0])["client"], json.loads(lines[0])["tenant"]) == ("127.0.0.1", None)


def test_senders_that_stall_never_reach_the_service_and_are_dropped(behind, connect, infer, images):
    direct, proxied = behind
    stalled = [connect(sent) for sent in (b"", UPLOAD[:20], UPLOAD % 1000 + b"x")]

    assert infer(proxied, images[:1]).status_code == 200
    assert "depthguard_queued_images 0.0" in direct.get("/metrics").text
    assert [line.recv(4096) for line in stalled] == [b""] * 3


def test_senders_that_take_too_much_are_refused(connect):
    assert b" 413 " in connect(UPLOAD % 2**30).recv(4096)
    assert b" 400 " in connect(b"GET /v2 HTTP/1.1\r\nLong: " + b"x" * 20_000).recv(4096)

    *_, last = [connect(UPLOAD % 1000) for _ in range(40)]
    assert b" 429 " in last.recv(4096)
