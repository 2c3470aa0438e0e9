"""Marking images on the review's page, in a real browser."""

import io
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

import depthguard as dg
from depthguard.data.marks_file import read_marks

HOSTILE = '=1+1,"</script><img src=x onerror=document.title=1>.png'


def png(pixels):
    Image.fromarray(pixels[..., 0]).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def flagged(digit_guard):
    noise = np.random.default_rng(0).integers(0, 256, (40, 28, 28, 1), np.uint8)
    return noise[digit_guard.check(noise).flagged][:4]


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on the PATH")

    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=program, args=["--disable-background-networking"]
        ).new_page()


def saved(page, path):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(path)

    return read_marks(path)


def test_marks_by_mouse_and_keys_outlast_a_reload_and_the_log(page, digit_guard, flagged, cli, tmp_path):
    files = [png(image) for image in flagged]
    dg.LoggedGuard(digit_guard, tmp_path / "log").check(files, HOSTILE, name=HOSTILE)
    assert cli("review", tmp_path / "log", "--out", tmp_path / "é, review")[0] == 0
    shutil.rmtree(tmp_path / "log")

    address, requested = (tmp_path / "é, review/index.html").as_uri(), []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(address)
    exhibits = page.locator(".exhibit")

    exhibits.nth(0).get_by_role("button", name="attack").click()
    for key in ("ArrowRight", "h", "a", "a", "u"):
        page.keyboard.press(key)
    page.reload()

    assert page.inner_text("#count") == "3 of 4 marked"
    assert HOSTILE in exhibits.nth(0).inner_text() and page.title() == "depthguard review: log"
    assert {url for url in requested if not url.startswith("data:")} == {address}

    marks = saved(page, tmp_path / "downloads/marks.csv")
    assert [mark.is_attack for mark in marks] == [True, False, True]
    for mark, exhibit in zip(marks, exhibits.all(), strict=False):
        assert mark.path.read_bytes() in files and mark.path.stem[:12] in exhibit.inner_text()


def test_every_image_of_a_scan_can_be_marked(page, digit_guard, digit_guard_file, flagged, cli, tmp_path):
    inputs = [tmp_path / name for name in ("plain, é.png", 'back\\slash".png', "rows.npy", "some.zip")]
    inputs[0].write_bytes(png(flagged[0]))
    inputs[1].write_bytes(png(flagged[1]))
    np.save(inputs[2], flagged[2:3])
    with zipfile.ZipFile(inputs[3], "w") as archive:
        archive.writestr("inner.png", png(flagged[3]))

    cli("scan", digit_guard_file, *inputs, "--out", tmp_path / "rows.csv")
    assert cli("review", tmp_path / "rows.csv", "--out", tmp_path / "review")[0] == 0

    page.goto((tmp_path / "review/index.html").as_uri())
    for key in ("ArrowRight", *"aaaa"):
        page.keyboard.press(key)

    marks = saved(page, tmp_path / "marks.csv")
    scores = [digit_guard.check(mark.path).score[0] for mark in marks]
    assert inputs[0] in [mark.path for mark in marks]
    assert sorted(scores) == pytest.approx(sorted(digit_guard.check(flagged).score), rel=1e-4)
