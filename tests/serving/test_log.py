import hashlib
import json
import os
import shutil
import threading
from datetime import UTC, datetime

import numpy as np
import pytest
from PIL import Image

from depthguard.data import log_files
from depthguard.errors import DepthguardError
from depthguard.pipeline.kept_files import Kept
from depthguard.pipeline.log import VerdictLog

MARKUP = "<img src=x onerror=alert(1)>&{{1+1}}"


def lines_in(folder):
    return [
        json.loads(line) for path in log_files.segments(folder) for line in path.read_bytes().splitlines()
    ]


def test_a_line_for_each_verdict_and_the_flagged_pixels(
    serve, digit_guard, infer, images, pngs, agree, tmp_path
):
    floats = images[:1].transpose(0, 3, 1, 2).astype(np.float32) / 256
    began = datetime.now(UTC).replace(microsecond=0)
    with serve(digit_guard, log=tmp_path, client_header="X-Client-Id") as client:
        infer(client, images[:8], {"id": "é\n"})
        sent = client.post("/check", files={"file": ("a.png", pngs[8])}, headers={"X-Client-Id": "shop"})
        infer(client, floats, datatype="FP32", headers={"X-Request-Id": "three"})
        infer(client, images[:1], datatype="BYTES")

    lines = lines_in(tmp_path)
    agree({key: [line[key] for line in lines[:9]] for key in lines[0]}, slice(9))
    assert [line["request_id"] for line in lines] == ["é\n"] * 8 + [sent.headers["X-Request-Id"], "three"]
    assert [line["client"] for line in lines[7:9]] == ["127.0.0.1", "shop"]
    assert [line["sha256"] for line in lines] == [
        hashlib.sha256(content).hexdigest() for content in (*images[:8], pngs[8], floats)
    ]
    assert {line["guard"] for line in lines} == {digit_guard.describe()["checksum"]}
    assert began <= datetime.fromisoformat(lines[0]["time"]) <= datetime.now(UTC)

    kept = {path.stem: path for path in (tmp_path / "images").iterdir() if path.suffix != ".json"}
    assert kept.keys() == {line["sha256"] for line in lines if line["flagged"] or line["disputed"]}
    np.testing.assert_array_equal(np.load(kept[lines[-1]["sha256"]]), floats)
    np.testing.assert_array_equal(Image.open(kept[lines[0]["sha256"]]), images[0, :, :, 0])
    assert kept[lines[0]["sha256"]].stat().st_mode & 0o077 == 0


def test_the_oldest_files_make_room(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/mine.png").write_text("not the service's")

    log = VerdictLog(tmp_path, log_mb=1, log_images_mb=1)
    log.open()
    log.start_flushing()
    for number in range(9000):
        log.add_line({"number": number, "text": "x" * 200})
    for number in range(100):
        log.add_image(
            Kept(f"{number:064}", "flagged", None),
            np.full((2, 8, 8), number / 1000, np.float32),
            may_be_png=True,
        )
    log.close()

    numbers = [line["number"] for line in lines_in(tmp_path)]
    assert numbers == list(range(numbers[0], 9000))
    assert 600_000 < sum(path.stat().st_size for path in log_files.segments(tmp_path)) <= 2**20

    assert (tmp_path / "images/mine.png").exists()
    kept = [int(path.stem) for path in (tmp_path / "images").glob("*.npy")]
    assert 99 in kept and 0 not in kept and 20 <= len(kept) <= 2**20 // 4096


def test_a_line_that_a_kill_tore_is_cut_at_the_next_start(tmp_path):
    torn = tmp_path / "verdicts-1.jsonl"
    torn.write_text('{"number": 1}\n{"num')
    os.utime(torn, (1, 1))

    log = VerdictLog(tmp_path, 1, 1)
    log.open()
    log.start_flushing()
    log.add_line({"number": 2})
    log.close()

    assert lines_in(tmp_path) == [{"number": 1}, {"number": 2}]


def test_a_full_disk_loses_lines_and_no_answer(start, infer, images, agree, tmp_path, eventually):
    resource = pytest.importorskip("resource")
    client = start(log=tmp_path)
    infer(client, images[1:2])
    eventually(lambda: lines_in(tmp_path))

    # The kernel cuts a write short at this size, as it does when the disk is full.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (log_files.segments(tmp_path)[0].stat().st_size + 100, limits[1])
    )
    try:
        agree(infer(client, images[1:4]).columns, slice(1, 4))
        eventually(lambda: 'log_dropped_total{kind="lines"} 3.0' in client.get("/metrics").text)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    infer(client, images[1:3])
    eventually(lambda: len(lines_in(tmp_path)) == 3)

    shutil.rmtree(tmp_path)
    infer(client, images[1:2])
    eventually(lambda: len(lines_in(tmp_path)) == 1)


def test_a_disk_that_hangs_delays_no_answer(start, infer, images, tmp_path, monkeypatch):
    moving = threading.Event()
    monkeypatch.setattr(VerdictLog, "_append", lambda *_: moving.wait(60))
    monkeypatch.setattr("depthguard.pipeline.log._MOST_LINES", 10)
    client = start(log=tmp_path)

    for _ in range(4):
        assert infer(client, images).status_code == 200
    assert 'log_dropped_total{kind="lines"} 0.0' not in client.get("/metrics").text
    moving.set()


def test_a_log_that_is_no_folder_is_refused(start, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DepthguardError, match="cannot log"):
        start(log=tmp_path / "file")


def test_the_review_of_a_log_in_a_browser(browser, serve, explained_guard, cli, images, pngs, tmp_path):
    with serve(explained_guard, log=tmp_path / "log", client_header="X-Client-Id") as client:
        files = [("file", (f"{row}{MARKUP}", png)) for row, png in enumerate(pngs)]
        client.post("/check", files=files, headers={"X-Client-Id": f"{MARKUP}!", "X-Request-Id": "x" * 300})
    with log_files.segments(tmp_path / "log")[0].open("a") as file:
        file.write('{"time": "20')

    verdicts = explained_guard.check(images)
    status, out, _ = cli("review", tmp_path / "log", "--out", tmp_path / "page")
    assert status == 0 and f"{verdicts.flagged.sum()} of 64" in out
    assert cli("review", tmp_path / "log", "--out", tmp_path / "page", "--since", "2999-01-01")[0] == 2

    address = (tmp_path / "page/index.html").as_uri()
    requested = []
    page = browser.new_page()
    page.on("request", lambda request: requested.append(request.url))
    page.goto(address)

    assert [url for url in requested if not url.startswith("data:")] == [address]
    assert page.get_by_alt_text("flagged image").count() == verdicts.flagged.sum()
    assert page.evaluate(
        "[...document.querySelectorAll('.open img')].every(image => image.naturalWidth == 28)"
    )
    assert page.locator("#timeline .plot i.over").first.bounding_box()["height"] > 100
    assert "1 more lines are damaged" in page.inner_text("article")

    caption = page.locator(".exhibit").first.inner_text()
    for expected in (f"<b>{verdicts.label[0]}</b>", f"0{MARKUP}", f"{MARKUP}!", "<i>bright", "1 in 301"):
        assert expected in caption

    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
