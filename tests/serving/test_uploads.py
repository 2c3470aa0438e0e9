import csv
import shutil
import subprocess
from io import BytesIO

import numpy as np
import pytest
from PIL import Image


def encoded(picture, kind="PNG", **options):
    file = BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def form(*contents):
    return [("file", (f"{row}.png", content)) for row, content in enumerate(contents)]


@pytest.fixture(scope="module")
def png(images):
    return encoded(Image.fromarray(images[0, :, :, 0]))


@pytest.fixture
def client(cropping_client):
    return cropping_client


def test_uploads_get_the_rows_of_a_scan(client, cli, digit_guard_file, images, tmp_path):
    pictures = [Image.fromarray(x[:, :, 0]) for x in images[:4]]
    turned = Image.Exif()
    turned[0x0112] = 6
    files = {
        "plain.png": encoded(pictures[0]),
        "photo.jpg": encoded(pictures[1].resize((200, 150)).convert("RGB"), "JPEG", exif=turned),
        "<b>é 猫.webp": encoded(pictures[2].convert("RGBA"), "WEBP"),
        "palette.gif": encoded(pictures[3], "GIF"),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    paths = [tmp_path / name for name in files]
    cli("scan", digit_guard_file, *paths, "--resize", "crop", "--out", tmp_path / "rows.csv")
    rows = csv.DictReader((tmp_path / "rows.csv").read_text("utf-8-sig").splitlines())
    results = client.post("/check", files=[("file", item) for item in files.items()]).json()["results"]
    assert [result["input"] for result in results] == list(files)
    for result, row in zip(results, rows, strict=True):
        assert (result["label"], result["flagged"]) == (int(row["label"]), row["flagged"] == "true")
        assert result["score"] == pytest.approx(float(row["score"]), abs=2e-3)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl(client, png, tmp_path):
    (tmp_path / "0.png").write_bytes(png)

    def curl(field):
        command = [
            "curl",
            "-s",
            "--noproxy",
            "*",
            "-F",
            field,
            "--oauth2-bearer",
            "usual",
            str(client.base_url.join("/check")),
        ]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    assert curl("file=@0.png") == client.post("/check", files=form(png)).text
    assert "file=@cat.jpg" in curl("file=0.png")


@pytest.mark.parametrize("damage", [lambda png: b"", lambda png: b"text", lambda png: png[:100]])
def test_an_unreadable_file_is_named(client, png, damage):
    response = client.post("/check", files=form(png, damage(png)))
    assert response.status_code == 400
    assert "1.png" in response.json()["error"] and "BytesIO" not in response.text


def test_a_form_that_is_cut_short_gets_no_verdicts(client, png):
    whole = client.build_request("POST", "/check", files=form(png, png))
    headers = {"Content-Type": whole.headers["Content-Type"]}
    for end in (-20, -len(png) - 80, 10):
        assert client.post("/check", content=whole.read()[:end], headers=headers).status_code == 400


def test_a_body_that_is_not_a_form(client, png):
    assert client.post("/check", content=png).status_code == 415
    for kind in ("multipart/form-data", "multipart/form-data; boundary=x"):
        assert client.post("/check", content=png, headers={"Content-Type": kind}).status_code == 400


def test_limits_hold_before_any_file_is_decoded(start, png):
    client = start(max_images=3, max_pixels=3 * 784)
    assert client.post("/check", files=form(png, png, png)).status_code == 200
    png = png[:-40]  # only decoding would show that
    assert client.post("/check", files=form(png)).status_code == 400
    wide = encoded(Image.fromarray(np.zeros((28, 57), np.uint8)))
    for files, cause in (([png] * 4, "images"), ([png] * 50, "images"), ([png, wide], "pixels")):
        response = client.post("/check", files=form(*files))
        assert response.status_code == 413
        assert f"too many {cause}" in response.json()["error"]


def post_parts(client, *parts, before=b"", after=b""):
    """Each part is what follows its field's name: more of its headers, an empty line, and its content."""
    body = b"".join(b'--b\r\nContent-Disposition: form-data; name="field"' + part + b"\r\n" for part in parts)
    headers = {"Content-Type": "multipart/form-data; boundary=b"}

    return client.post("/check", content=before + body + b"--b--\r\n" + after, headers=headers)


def test_every_reading_of_a_file_is_checked(start, images, pngs, digit_guard, expected, tmp_path):
    calm, odd = images[expected.score.argsort()[[0, -1]], :, :, 0]
    frames = encoded(Image.fromarray(calm), save_all=True, append_images=[Image.fromarray(odd)])
    hidden = encoded(Image.fromarray(np.dstack([calm, 255 - odd])))
    client = start(max_images=3, max_queue=6)

    results = client.post("/check", files=form(frames, pngs[1], hidden)).json()["results"]

    assert results[0]["flagged"] and results[0]["label"] == expected.label[expected.score.argmin()]
    for result, content in zip(results, (frames, pngs[1], hidden), strict=True):
        (tmp_path / "a.png").write_bytes(content)
        assert result["score"] == pytest.approx(digit_guard.check(tmp_path / "a.png").score[0], abs=2e-3)

    pictures = [Image.fromarray(x[:, :, 0]) for x in images[:7]]
    long = encoded(pictures[0], save_all=True, append_images=pictures[1:])
    assert client.post("/check", files=form(long)).status_code == 413


def test_every_part_but_plain_text_is_checked(client, png):
    plain_pgm = b"P2 2 1 255 0 255 "
    texts = [b"\r\n\r\n" + text for text in (b"", b"BMW", "é\n猫".encode(), "é".encode("latin-1"))]
    named = b'; filename="a.png"\r\n\r\n' + png
    mislabelled = b"\r\nContent-Type: text/plain\r\n\r\n" + png

    response = post_parts(client, named, *texts, b"\r\n\r\n" + png, mislabelled, b"\r\n\r\n" + plain_pgm)

    results = response.json()["results"]
    assert [result["input"] for result in results] == ["a.png", "field", "field", "field"]
    assert results[1]["score"] == pytest.approx(results[0]["score"], abs=2e-3)


def test_what_would_go_unchecked_is_refused(client, png):
    named = b'; filename="a.png"\r\n\r\n' + png
    for response in (
        post_parts(client, named, b"\r\n\r\n\x00\x00\x00\x18ftypxxxx"),
        post_parts(client, named, b"\r\nContent-Type: image/svg+xml\r\n\r\n<svg/>"),
        post_parts(client, named, before=png + b"\r\n"),
        post_parts(client, named, after=b"--b\r\n\r\n" + png + b"\r\n--b--\r\n"),
    ):
        assert response.status_code == 400


def test_files_that_are_slow_to_decode_are_refused(client, png):
    jpeg = encoded(Image.new("L", (28, 28)), "JPEG")
    progressive = encoded(Image.new("L", (2000, 2000)), "JPEG", progressive=True)
    last_scan = progressive[progressive.rindex(b"\xff\xda") : -2]

    response = client.post("/check", files=form(encoded(Image.new("1", (1, 100_000)))))
    assert response.status_code == 413 and "on a side" in response.json()["error"]

    many_scans = progressive[:-2] + last_scan * 5000 + progressive[-2:]
    assert "slow to decode" in client.post("/check", files=form(many_scans)).json()["error"]

    text = b"P2 100 100 255 " + b"123 " * 10_000
    for content in (text, progressive, jpeg[:2] + b"\xff" * 2**21 + jpeg[2:], png + bytes(2**22)):
        assert client.post("/check", files=form(content)).status_code == 200
