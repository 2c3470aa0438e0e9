"""Zip and tar archives give what their unpacked folders give."""

import csv
import gzip
import io
import os
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image

import depthguard as dg
from depthguard.data.loading import open_images


@pytest.fixture
def folder(digits, tmp_path):
    for row, (x, y) in enumerate(zip(digits[0][:12], digits[1][:12], strict=True)):
        (tmp_path / f"all/digits/{y}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(x[..., 0]).save(tmp_path / f"all/digits/{y}/{'.' * (row == 3)}{row}.png")

    (tmp_path / "all/__MACOSX").mkdir()
    (tmp_path / "all/__MACOSX/._0.png").write_bytes(b"\0\x05\x16\x07" + bytes(200))
    (tmp_path / "all/README").write_text("digits")
    return tmp_path / "all/digits"


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_is_read_as_its_folder(kind, folder, lenet, cli, digit_guard, digit_guard_file, tmp_path):
    archive = shutil.make_archive(tmp_path / "images", kind, folder.parent)

    with pytest.warns(dg.DepthguardWarning, match="passed over 2 stray files"):
        packed = open_images(archive, lenet)
    unpacked = open_images(folder, lenet)
    assert len(packed) == 12 and packed.load().equal(unpacked.load()) and packed.labels.equal(unpacked.labels)

    expected = digit_guard.check(folder).score
    assert np.allclose(np.sort(digit_guard.check(archive).score), np.sort(expected), atol=1e-3)

    assert cli("scan", digit_guard_file, archive, "--fpr", 0.99, "--out", tmp_path / "rows.csv")[0] == 0
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    names = {f"{archive}/{path.relative_to(folder.parent)}" for path in folder.rglob("*.png")}
    assert {row["input"] for row in rows} == names

    assert cli("review", tmp_path / "rows.csv", "--out", tmp_path / "review")[0] == 0
    flagged = sum(row["flagged"] == "true" for row in rows)
    assert (tmp_path / "review/index.html").read_text().count("data:image/png") >= flagged > 0


def test_what_unpacks_to_too_much_is_refused_unread(digit_guard, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.png", b"x")
        archive.filelist[0].file_size = 2**29

    header = tarfile.TarInfo("a.png")
    header.size = 2**40
    (tmp_path / "a.tar").write_bytes(header.tobuf(tarfile.GNU_FORMAT) + bytes(2048))

    for name in ("a.zip", "a.tar"):
        with pytest.raises(dg.DepthguardError, match="unpacks to too much"):
            digit_guard.check(tmp_path / name)


def test_a_damaged_archive_loses_no_image_in_silence(folder, digit_guard, tmp_path):
    path = tmp_path / "images.tar"
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(folder, "digits")
    with tarfile.open(path) as archive:
        last = archive.getmembers()[-1].offset

    whole = path.read_bytes()
    for content in (
        whole[:last] + b"?" * 512 + whole[last + 512 :],
        whole[: last + 600],
        whole[:last],
        whole + whole,
    ):
        path.write_bytes(content)
        with pytest.raises(dg.DepthguardError, match="cannot read"):
            digit_guard.check(path)


def test_a_name_in_an_archive_reaches_no_file(folder, digit_guard, tmp_path):
    content = next(folder.rglob("*.png")).read_bytes()
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        escaping = tarfile.TarInfo("../escaped.png")
        escaping.size = len(content)
        archive.addfile(escaping, io.BytesIO(content))

        link = tarfile.TarInfo("link.png")
        link.type, link.linkname = tarfile.SYMTYPE, os.fspath(next(folder.rglob("*.png")))
        archive.addfile(link)

    assert len(digit_guard.check(tmp_path / "a.tar")) == 1
    assert not (tmp_path.parent / "escaped.png").exists()


def test_a_name_that_unpacks_to_too_much_is_refused_unread(digit_guard, tmp_path):
    name = tarfile.TarInfo("././@LongLink")
    name.type, name.size = tarfile.GNUTYPE_LONGNAME, 2**32
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(name.tobuf(tarfile.GNU_FORMAT) + bytes(9999)))

    with pytest.raises(dg.DepthguardError, match="has a name of"):
        digit_guard.check(tmp_path / "a.tar.gz")


def test_a_damaged_zip_fails_alone_and_names_stay_text(folder, digit_guard_file, cli, tmp_path):
    with zipfile.ZipFile(tmp_path / "good.zip", "w") as archive:
        archive.writestr("XX.png", next(folder.rglob("*.png")).read_bytes())
        archive.writestr("x\x1b[2J.doc", b"x")

    # In UTF-8 without the flag for it, as macOS writes names.
    content = bytearray((tmp_path / "good.zip").read_bytes().replace(b"XX.png", "é.png".encode()))
    (tmp_path / "good.zip").write_bytes(content)
    content[content.index(b"PK\1\2") + 6] = 255
    (tmp_path / "bad.zip").write_bytes(content)

    status, out, error = cli("scan", digit_guard_file, tmp_path / "good.zip", tmp_path / "bad.zip")
    good, bad = csv.DictReader(out.splitlines())

    assert status == 1 and good["input"].endswith("é.png") and "cannot read" in bad["error"]
    assert "2J.doc" in error and "\x1b" not in error
