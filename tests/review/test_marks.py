"""Marking images on the review's page, in a real browser."""

import io
import json
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

import depthguard as dg
from depthguard.data.marks_file import read_marks

HOSTILE = "=1+1,\"'</script><img src=x onerror=document.title=1>.png"


def png(pixels, kind="PNG"):
    Image.fromarray(pixels[..., 0]).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.fixture(scope="module")
def flagged(digit_guard):
    noise = np.random.default_rng(0).integers(0, 256, (400, 28, 28, 1), np.uint8)
    return noise[digit_guard.check(noise).flagged][:60]


@pytest.fixture
def review(browser, digit_guard, flagged, cli, tmp_path):
    """The open page of a log with 60 flagged files."""
    dg.LoggedGuard(digit_guard, tmp_path / "log").check(list(map(png, flagged)), HOSTILE, name=HOSTILE)
    assert cli("review", tmp_path / "log", "--out", tmp_path / "é, review")[0] == 0

    page = browser.new_page()
    page.goto((tmp_path / "é, review/index.html").as_uri())
    return page


def press(page, keys):
    for key in keys:
        page.keyboard.press(key)


def shown_marks(page):
    """One letter for each card, or a dot."""
    script = "cards => cards.map(card => card.querySelector('[aria-pressed=true]')?.value[0] ?? '.').join('')"
    return page.locator(".exhibit").evaluate_all(script).rstrip(".")


def saved(page, path):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(path)

    return read_marks(path)


def test_marks_name_the_files_that_were_shown_and_outlast_the_log(review, flagged, tmp_path):
    shutil.rmtree(tmp_path / "log")
    cards = review.locator(".exhibit")

    cards.nth(0).get_by_role("button", name="attack").click()
    press(review, ["ArrowRight", "h", "a"])
    assert HOSTILE in cards.nth(0).inner_text() and review.title() == "depthguard review: log"
    assert review.inner_text("#count") == "3 of 60 marked"

    marks = saved(review, tmp_path / "downloads/marks.csv")
    names = [card.get_attribute("data-file") for card in cards.all()[:3]]
    assert {mark.path.name: mark.is_attack for mark in marks} == dict(
        zip(names, [True, False, True], strict=True)
    )
    assert {mark.path.read_bytes() for mark in marks} <= set(map(png, flagged))


@pytest.mark.parametrize("pause", ["reload", "save"])
def test_marking_goes_on_where_it_stopped(review, tmp_path, pause):
    press(review, "h" * 20)
    review.reload() if pause == "reload" else saved(review, tmp_path / "marks.csv")
    press(review, "aa")

    assert shown_marks(review) == "h" * 20 + "aa"


def test_undo_takes_back_the_last_marks_and_a_held_key_marks_once(review):
    press(review, "hhaau")
    assert shown_marks(review) == "hha"

    press(review, ["ArrowLeft", "ArrowLeft", "a", "u"])
    assert shown_marks(review) == "hha"
    press(review, "u")
    assert shown_marks(review) == "h.a"

    for _ in range(15):
        review.keyboard.down("a")
    assert shown_marks(review) == "haa"


def test_a_key_marks_an_image_that_is_in_sight(review):
    press(review, "a")
    review.evaluate("scrollBy(0, 1500)")
    press(review, "h")

    card = review.locator(".exhibit").nth(shown_marks(review).index("h"))
    assert shown_marks(review).index("h") > 6 and -200 < card.bounding_box()["y"] < 720


def test_a_save_has_the_marks_of_other_tabs_and_earlier_pages_after_a_move(review, browser, cli, tmp_path):
    press(review, "aaa")
    other = browser.new_page()
    other.goto(review.url)
    press(other, "hh")
    review.wait_for_selector("#count:text('5 of 60')")

    assert cli("review", tmp_path / "log", "--out", tmp_path / "é, review", "--most", 2)[0] == 0
    (tmp_path / "é, review").rename(tmp_path / "moved")
    review.goto((tmp_path / "moved/index.html").as_uri())

    marks = saved(review, tmp_path / "marks.csv")
    assert review.inner_text("#count") == "2 of 2 marked, and 3 earlier"
    assert sum(mark.is_attack for mark in marks) == 3 and len(marks) == 5


def test_on_a_phone_the_gallery_comes_first_and_buttons_suit_a_thumb(review):
    review.set_viewport_size({"width": 375, "height": 667})
    honest, attack = (one.bounding_box() for one in review.locator(".exhibit .marks button").all()[:2])

    assert honest["y"] < 667 and min(honest["height"], attack["height"]) >= 44
    assert attack["x"] - honest["x"] - honest["width"] >= 8
    assert review.evaluate("document.documentElement.scrollWidth") <= 375

    review.locator("button.open").first.click()
    assert {button.bounding_box()["height"] for button in review.locator("#viewer button").all()} == {44}


@pytest.fixture
def traffic(digits, lenet, tmp_path, monkeypatch):
    """A log of large TIFF files from two clients, with every kind of verdict."""
    monkeypatch.setattr("depthguard.pipeline.recorder._SAMPLED", 1)
    classifier = dg.Classifier(lenet.model, size=28, resize="stretch")
    guard = dg.Guard(classifier, "attackdist:steps=2").fit((digits[0][:400], digits[1][:400]))

    images = digits[0][1000:1200].repeat(4, 1).repeat(4, 2)
    files = [png(image, "TIFF") for image in images]
    logged = dg.LoggedGuard(guard, tmp_path / "log")
    verdicts = logged.check(files, "ann")

    twice = files[verdicts.score.argmax()]
    logged.check([twice, twice], "bob")
    return verdicts


def test_cards_explain_filter_and_open_the_original(browser, traffic, cli, tmp_path):
    assert cli("review", tmp_path / "log", "--out", tmp_path / "review", "--most", 40)[0] == 0
    page = browser.new_page()
    page.goto((tmp_path / "review/index.html").as_uri())
    visible = page.locator(".exhibit:visible")

    for verdict, count in (
        ("flagged", traffic.flagged.sum()),
        ("disputed", traffic.disputed.sum()),
        ("passed", 10),
    ):
        page.select_option("#verdict", verdict)
        assert visible.count() == count > 0

    page.select_option("#verdict", "")
    page.select_option("#client", "bob")
    text = visible.inner_text().replace("\xa0", " ")
    assert "bob ×2, ann ×1" in text and "honest images looks so like an attack" in text
    assert (
        f"The model's answer: class {traffic.label[traffic.score.argmax()]}" in text
        and "Second label" in text
    )

    visible.locator("img").click()
    page.wait_for_selector("#zoom-text:text('100%')")
    assert page.locator("#original").bounding_box()["width"] == 112
    assert page.locator("#seen").evaluate("async image => (await image.decode(), image.naturalWidth)") == 28
    page.locator("#zoom").fill("2")
    assert page.locator("#original").bounding_box()["width"] == 448

    press(page, ["a", "Escape"])
    page.check("#unmarked")
    assert visible.count() == 0

    page.select_option("#client", "")
    page.select_option("#class", "class 3")
    assert {card.get_attribute("data-class") for card in visible.all()} == {"class 3"}


def test_saved_marks_train_the_next_guard(review, digits, digit_guard_file, cli, tmp_path):
    press(review, "aaaahh")
    saved(review, tmp_path / "marks.csv")
    np.savez(tmp_path / "data.npz", x=digits[0][:100], y=digits[1][:100])

    status, _, error = cli(
        *("fit", "--like", digit_guard_file, "--detector", "fusion:effort=quick,signals=confidence"),
        *("--data", tmp_path / "data.npz", "--feedback", tmp_path / "marks.csv", "--out", tmp_path / "guard"),
    )

    assert status == 0, error
    assert json.loads(cli("inspect", tmp_path / "guard", "--json")[1])["images"]["feedback"] == 6


def test_every_image_of_a_scan_can_be_marked(browser, digit_guard, digit_guard_file, flagged, cli, tmp_path):
    inputs = [tmp_path / name for name in ("plain, é.png", 'back\\slash".png', "rows.npy", "some.zip")]
    inputs[0].write_bytes(png(flagged[0]))
    inputs[1].write_bytes(png(flagged[1]))
    np.save(inputs[2], flagged[2:3])
    with zipfile.ZipFile(inputs[3], "w") as archive:
        archive.writestr("inner.png", png(flagged[3]))

    cli("scan", digit_guard_file, *inputs, "--out", tmp_path / "rows.csv")
    assert cli("review", tmp_path / "rows.csv", "--out", tmp_path / "review")[0] == 0

    page = browser.new_page()
    page.goto((tmp_path / "review/index.html").as_uri())
    press(page, "aaaa")

    scores = [digit_guard.check(mark.path).score[0] for mark in saved(page, tmp_path / "marks.csv")]
    assert sorted(scores) == pytest.approx(sorted(digit_guard.check(flagged[:4]).score), rel=1e-4)
