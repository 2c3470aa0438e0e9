import gzip
import select
import socket
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from depthguard.errors import DepthguardError
from depthguard.serving.settings import TOKEN_VARIABLE, Settings

INFER = "/v2/models/guard/infer"
HEAD = f"POST {INFER} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer usual\r\n".encode()
HEAD += b"Content-Length: %d\r\n\r\n"


def status_after(client, length, sent=b""):
    """The status that comes while the rest of a body of ``length`` bytes is still unsent."""
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30) as line:
        line.sendall(HEAD % length + sent)
        return int(line.recv(4096).split()[1])


def test_the_token_guards_all_but_the_probes(start, infer, images):
    client = start(token="sesame")
    for header in (None, "Bearer wrong", "Bearer", "Basic sesame", "sesame", "Bearer sésame".encode()):
        response = infer(client, images[:1], headers=header and {"Authorization": header})
        assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert infer(client, images[:1], headers={"Authorization": "bearer sesame"}).status_code == 200
    assert client.post("/check").status_code == status_after(client, 1000) == 401
    for path in ("/v2", "/v2/models/guard", "/metrics"):
        assert client.get(path).status_code == 401
    for path in ("/v2/health/live", "/v2/health/ready", "/v2/models/guard/ready"):
        assert client.get(path).status_code == 200


def test_the_token_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "sesame\r\n")
    assert Settings().token == "sesame" and "sesame" not in repr(Settings())
    monkeypatch.setenv(TOKEN_VARIABLE, "")
    with pytest.raises(DepthguardError, match="empty"):
        Settings()


@pytest.mark.parametrize("options", [{"name": "a/b"}, {"name": ""}, {"max_queue": 0}, {"max_images": 1.5}])
def test_bad_settings_are_refused(options):
    with pytest.raises(DepthguardError, match=next(iter(options))):
        Settings(**options)


def test_a_large_body_is_refused_however_it_comes(start):
    client, large = start(max_body_mb=1), bytes(2**20 + 1)
    assert status_after(client, 10**12) == 413
    assert client.post(INFER, content=large).status_code == 413
    assert client.post("/check", content=iter([large[:9], large[9:]])).status_code == 413
    zipped = {"Content-Encoding": "gzip"}
    assert client.post(INFER, content=gzip.compress(large * 20), headers=zipped).status_code == 413
    assert client.post(INFER, content=large[1:]).status_code == 400


def test_bad_compression(client):
    for body, encoding, status in (
        (b"{}", "br", 415),
        (b"{}", "gzip", 400),
        (gzip.compress(b"{}")[:-4], "gzip", 400),
    ):
        response = client.post(INFER, content=body, headers={"Content-Encoding": encoding})
        assert response.status_code == status and encoding in response.json()["error"]


def test_limits_on_tensors(start, infer, images):
    client = start(max_images=3, max_pixels=4000)
    assert infer(client, images[:3]).status_code == 200
    assert infer(client, images[:4]).status_code == 413
    assert "too many pixels" in infer(client, np.zeros((1, 64, 64, 1), np.uint8)).json()["error"]
    # Retrying would never help this one, so it is not a 503.
    assert infer(start(max_queue=2), images[:3]).status_code == 413


def test_a_stalled_upload_gives_its_place_back(start, infer, images, monkeypatch):
    client = start(max_queue=1)
    with monkeypatch.context() as patch:
        patch.setattr("depthguard.serving.admission._BODY_SECONDS", 0.1)
        assert status_after(client, 1000, b"{") == 408
    assert infer(client, images[:1]).status_code == 200


def test_large_stalled_uploads_hold_neither_the_queue_nor_all_the_memory(start, infer, images):
    client = start(max_queue=2, max_body_mb=1)
    head = HEAD % 2**20

    with ExitStack() as stack:
        lines = []
        for size in [2**20 - 1] * 12:
            lines.append(stack.enter_context(socket.create_connection(("127.0.0.1", client.base_url.port))))
            with suppress(ConnectionError):
                lines[-1].sendall(head + bytes(size))

        assert infer(client, images[:2]).status_code == 200

        answered, _, _ = select.select(lines, [], [], 30)
        assert answered and len(answered) < len(lines)


def test_nested_json_in_gzip_is_refused(client):
    head = b'{"inputs":[{"name":"images","datatype":"UINT8","shape":[1,28,28,1],"data":['
    body = gzip.compress(head + b"[0]," * 20_000 + b"[0]]}]}", 1)

    response = client.post(INFER, content=body, headers={"Content-Encoding": "gzip"})
    assert response.status_code == 400 and "shape" in response.json()["error"]
