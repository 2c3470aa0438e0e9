import base64
import re
from io import BytesIO

import numpy as np
import pytest
from PIL import Image


@pytest.fixture(scope="module")
def images(digits):
    x = digits[0][1000:1120].copy()
    x[100:] = 255 - x[100:]
    return x


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_the_gallery_holds_the_flagged_images(cli, digit_guard, digit_guard_file, images, tmp_path, suffix):
    if suffix == ".parquet":
        pytest.importorskip("pyarrow")
    np.save(tmp_path / "rows.npy", images[:-1])
    Image.fromarray(images[-1, :, :, 0]).save(tmp_path / "last.png")
    (tmp_path / "broken.png").write_text("text")
    inputs = [tmp_path / name for name in ("rows.npy", "last.png", "broken.png")]
    cli("scan", digit_guard_file, *inputs, "--out", tmp_path / f"scan{suffix}")

    status, out, _ = cli("review", tmp_path / f"scan{suffix}", "--out", tmp_path / "page", "--fpr", 0.05)

    flagged = digit_guard.check(images).flagged
    assert status == 0 and flagged[-1] and f"{flagged.sum()} of 120" in out
    page = (tmp_path / "page/index.html").read_text("utf-8")
    assert "1 more rows have no verdict" in page and "more than the promise" in page
    assert f"From row 51: {flagged[50:100].sum()} of 50" in page

    uris = re.findall('base64,([^"]+)" alt="flagged', page)
    shown = [Image.open(BytesIO(base64.b64decode(uri))) for uri in uris]
    expected = [x.tobytes() for x in images[flagged]]
    assert sorted(picture.convert("L").tobytes() for picture in shown) == sorted(expected)


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("absent.csv", None, [], "does not exist"),
        (".", None, [], "holds no verdicts-"),
        ("a.txt", b"", [], "scan --out"),
        ("a.csv", b"x,y\n1,2\n", [], "columns"),
        ("a.csv", b"\xff\xfe\x00", [], "cannot review"),
        ("a.jsonl", b"[]\n", [], "columns"),
        ("a.csv", b"input,label,score,p_value,flagged,error\n", [], "no verdicts"),
        ("a.csv", b"", ["--since", "2026-01-01"], "no times"),
        (".", None, ["--since", "yesterday"], "is no time"),
        (".", None, ["--fpr", "0.1"], "leave --fpr out"),
    ],
)
def test_what_cannot_be_reviewed(cli, tmp_path, name, content, options, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)

    status, _, error = cli("review", tmp_path / name, "--out", tmp_path / "page", *options)

    assert status == 2 and cause in error and error.count("\n") == 1
    assert not (tmp_path / "page").exists()
