"""A guard inside an application: the log from Python, and the example that uses it."""

import hashlib
import io
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image

import depthguard as dg
from depthguard.data import log_files

NOISE = np.random.default_rng(0).integers(0, 256, (40, 28, 28, 1), np.uint8)


def png(pixels, scale=1):
    Image.fromarray(pixels[..., 0].repeat(scale, 0).repeat(scale, 1)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def lines(folder):
    return [
        json.loads(line) for path in log_files.segments(folder) for line in path.read_bytes().splitlines()
    ]


@pytest.fixture(scope="module")
def flagged(digit_guard):
    return NOISE[digit_guard.check(NOISE).flagged]


def test_the_verdicts_are_the_guards_and_the_log_keeps_the_flagged_file(
    cropping_guard, digits, flagged, tmp_path
):
    files = [png(image, 3) for image in (*digits[0][700:704], *flagged[:4])]
    expected = cropping_guard.check(files)
    names = [f"../{number}.PNG" for number in range(8)]

    verdicts = dg.LoggedGuard(cropping_guard, tmp_path).check(files, 7, name=names, request_id="first")

    assert expected.flagged.any() and not expected.flagged.all() and not verdicts.probing.any()
    assert np.allclose(verdicts.score, expected.score) and np.array_equal(verdicts.logits, expected.logits)
    assert [
        (line["input"], line["client"], line["request_id"], line["flagged"]) for line in lines(tmp_path)
    ] == [(name, "7", "first", flag) for name, flag in zip(names, expected.flagged, strict=True)]

    kept = {path.name: path.read_bytes() for path in (tmp_path / "uploads").iterdir()}
    assert kept == {
        f"{hashlib.sha256(file).hexdigest()}.png": file
        for file, flag in zip(files, expected.flagged, strict=True)
        if flag
    }
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


def test_arrays_paths_and_open_files_are_logged_too(digit_guard, flagged, tmp_path):
    (tmp_path / "one.png").write_bytes(png(flagged[0]))
    logged = dg.LoggedGuard(digit_guard, tmp_path / "log")

    for images in (flagged[:1], tmp_path / "one.png", io.BytesIO(png(flagged[0]))):
        assert logged.check(images).flagged.tolist() == [True]

    assert len(lines(tmp_path / "log")) == 3
    assert [path.read_bytes() for path in (tmp_path / "log/uploads").glob("*.png")] == [png(flagged[0])]


def test_one_senders_padded_files_push_out_neither_others_nor_the_applications_own(
    digit_guard, flagged, tmp_path
):
    (tmp_path / "uploads").mkdir()
    (own := tmp_path / f"uploads/{'a' * 64}.jpg").write_bytes(bytes(2**20))

    logged = dg.LoggedGuard(digit_guard, tmp_path, log_images_mb=1)
    logged.check(png(flagged[1]), "alice")
    earlier = [*tmp_path.glob("images/*"), *tmp_path.glob("uploads/*")]
    for number in range(30):
        logged.check(png(flagged[0]) + bytes(40_000 + number), "mallory")
    logged.check(png(flagged[0]) + bytes(200_000), "mallory")

    sizes = [path.stat().st_size for path in tmp_path.glob("uploads/*") if path != own]
    assert all(path.exists() for path in earlier)
    assert 150_000 < sum(sizes) <= 0.3 * 2**20 and max(sizes) < 100_000


def test_originals_can_be_left_out(digit_guard, flagged, tmp_path):
    dg.LoggedGuard(digit_guard, tmp_path, log_originals=False).check(png(flagged[0]), name=tmp_path / "a.png")

    assert len(list(tmp_path.glob("images/*.png"))) == 1 and not list(tmp_path.glob("uploads/*"))


def test_an_idle_worker_learns_of_an_old_probe(digit_guard, probes, tmp_path):
    busy, idle = (dg.LoggedGuard(digit_guard, tmp_path, monitor=True) for _ in range(2))
    assert busy.check(probes[:40]).probing[-1]
    for path in tmp_path.rglob("*.safetensors"):
        os.utime(path, (1, 1))
    busy.close()

    with idle:
        assert idle.check(probes[40:41]).probing[0]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_worker_that_is_forked_after_a_load_answers(digit_guard_file):
    program = f"""
import os, signal, torch, depthguard as dg
torch.set_num_threads(2)
guard = dg.Guard.load({str(digit_guard_file)!r})
guard.check(torch.rand(200, 1, 28, 28))
if not os.fork():
    signal.alarm(60)
    guard.check(torch.rand(200, 1, 28, 28))
    os._exit(0)
raise SystemExit(bool(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_threads_lose_no_line_and_a_mark_reaches_another_process(digit_guard, digits, probes, cli, tmp_path):
    with dg.LoggedGuard(digit_guard, tmp_path, monitor=True) as first:
        second = dg.LoggedGuard(digit_guard, tmp_path, monitor=True)
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(lambda image: first.check(png(image)), digits[0][700:760]))

        assert [answer.label[0] for answer in answers] == digit_guard.check(digits[0][700:760]).label.tolist()
        assert first.check(probes[:40]).probing[-1] and second.check(probes[40:41]).probing[0]
        second.close()

    assert len(lines(tmp_path)) == 101
    status, out, _ = cli("review", tmp_path, "--out", tmp_path / "review")
    assert status == 0 and "of 101 images" in out and "taken for probes" in out


def test_a_log_that_cannot_be_written_fails_no_check(digit_guard, flagged, tmp_path, caplog):
    logged = dg.LoggedGuard(digit_guard, tmp_path / "log")
    (tmp_path / "log").rename(tmp_path / "moved")
    (tmp_path / "log").write_text("in the way")

    assert logged.check(flagged[:2]).flagged.all()
    assert "cannot write to the log" in caplog.text


def test_a_logs_images_are_never_taken_for_attacks(digit_guard, lenet, digits, flagged, tmp_path):
    dg.LoggedGuard(digit_guard, tmp_path).check([png(image) for image in flagged[:3]])

    for path in (tmp_path, tmp_path / "images", tmp_path / "uploads", next((tmp_path / "uploads").iterdir())):
        with pytest.raises(dg.DepthguardError, match="--feedback"):
            dg.Guard(lenet, "nss").fit(digits[0][:100], adversarial=path)


def test_the_example_serves_uploads_from_two_workers(
    digit_guard, digit_guard_file, digits, flagged, tmp_path
):
    pytest.importorskip("fastapi")
    pytest.importorskip("uvicorn", "0.37")  # for the timeout of its workers' health check
    examples = Path(__file__).parents[2] / "examples"
    environment = os.environ | {"GUARD": str(digit_guard_file), "GUARD_LOG": str(tmp_path), "BLOCK": "1"}
    images = np.concatenate([digits[0][700:720], flagged[:4]])
    expected = digit_guard.check(images)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/uploads"
        options = ["--app-dir", examples, "--workers", "2", "--fd", str(listener.fileno())]
        options += ["--timeout-worker-healthcheck", "120"]
        command = [sys.executable, "-m", "uvicorn", "upload_service:app", *options]
        server = subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()])

        def send(content):
            return httpx.post(url, files={"file": ("a.png", content)}, timeout=120, trust_env=False)

        try:
            with ThreadPoolExecutor(4) as pool:
                *answers, broken = pool.map(send, [*map(png, images), b"no image"])
        finally:
            server.terminate()
            server.wait(60)

    assert broken.status_code == 400
    classes = np.where(expected.flagged | expected.disputed, None, expected.label)
    assert [answer.json().get("class") for answer in answers] == classes.tolist()
    assert sorted(line["flagged"] for line in lines(tmp_path)) == sorted(expected.flagged)
    assert len(log_files.uploads(tmp_path)) == sum(
        line["flagged"] or line["disputed"] or line["sampled"] for line in lines(tmp_path)
    )
