"""Uploads as they arrive, and files on which decoders disagree."""

import io
import tempfile

import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

import depthguard as dg
from depthguard.api.guard import fitted
from depthguard.data import files
from depthguard.data.files import read_readings
from depthguard.models.preprocessing import Preprocessing
from depthguard.models.resizing import BuiltIn, as_pixels


def encoded(picture, kind="PNG", orientation=None):
    exif = Image.Exif()
    if orientation:
        exif[274] = orientation

    file = io.BytesIO()
    picture.save(file, kind, exif=exif)
    return file.getvalue()


@pytest.fixture(scope="module")
def pictures(digits):
    return [Image.fromarray(x[..., 0]) for x in digits[0][1000:1200]]


@pytest.fixture(scope="module")
def flagged(digit_guard, lenet, digits):
    """An attack that the guard catches, as grey levels."""
    attacked = dg.attack(lenet, (digits[0][1200:1230], digits[1][1200:1230]), "pgd:eps=0.3")
    return attacked.x[attacked.success & digit_guard.check(attacked.x).flagged][0, ..., 0]


class Socket(io.RawIOBase):
    """Cannot seek, and gives a few bytes at a time."""

    def __init__(self, content):
        self.rest = io.BytesIO(content)

    def read(self, size=-1):
        return self.rest.read(7)


def test_every_form_of_an_upload_gets_the_verdict_of_its_file(cropping_guard, pictures, tmp_path):
    content = encoded(pictures[0].resize((60, 40)), "JPEG")
    (tmp_path / "a.jpg").write_bytes(content)
    expected = cropping_guard.check(tmp_path / "a.jpg").score[0]

    with (tmp_path / "a.jpg").open("rb") as file, tempfile.SpooledTemporaryFile() as spooled:
        spooled.write(content)
        forms = [content, bytearray(content), memoryview(content), io.BytesIO(content), file, spooled]

        assert [cropping_guard.check(form).score[0] for form in [*forms, Socket(content)]] == [expected] * 7
        assert cropping_guard.check(forms).score == pytest.approx([expected] * 6, abs=1e-4)
        assert len(cropping_guard.check((content, file))) == 2
        assert (file.tell(), spooled.tell()) == (0, len(content))


def test_a_guard_fits_on_bytes_with_labels(lenet, pictures, digits):
    labels = digits[1][1000:1200]
    from_bytes = dg.Guard(lenet, "softmax").fit(([encoded(picture) for picture in pictures], labels))

    assert from_bytes.describe() == dg.Guard(lenet, "softmax").fit((pictures, labels)).describe()


def test_a_bad_upload_is_named(digit_guard, pictures, monkeypatch):
    class Asynchronous:
        async def read(self):
            return b""

    closed = io.BytesIO()
    closed.close()
    content = encoded(pictures[0])

    for upload, cause in [
        (b"", "empty"),
        (b"photo.png", "not an image"),
        (content[:100], "truncated"),
        (io.StringIO("text"), "'rb'"),
        (Asynchronous(), "await"),
        (closed, "closed"),
    ]:
        with pytest.raises(dg.DepthguardError, match=cause):
            digit_guard.check(upload)

    monkeypatch.setattr(files, "MAX_BYTES", 50)
    for upload in (content, io.BytesIO(content), Socket(content)):
        with pytest.raises(dg.DepthguardError, match="too large"):
            digit_guard.check(upload)


def test_the_logits_are_the_models_own_for_the_first_reading(digit_guard, lenet, pictures):
    uploads = [encoded(pictures[0], orientation=6), encoded(pictures[1])]
    upright = [ImageOps.exif_transpose(Image.open(io.BytesIO(upload))) for upload in uploads]

    verdicts = digit_guard.check(uploads)

    assert np.allclose(verdicts.logits, lenet(torch.stack(list(map(as_pixels, upright)))), atol=1e-4)
    assert np.array_equal(verdicts.logits.argmax(1), verdicts.label)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF"])
def test_a_turned_file_is_read_as_opencv_reads_it_with_the_tag_and_without(kind, orientation):
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(10, 16), dtype=np.uint8))
    tagged = encoded(picture, kind, orientation)
    preprocessing = Preprocessing(channels=1, size=(8, 8), resize=BuiltIn("stretch", "bilinear"))

    expected = []
    for content in (tagged, encoded(picture, kind)):
        decoded = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_GRAYSCALE)
        expected.append(preprocessing.fit_picture(Image.fromarray(decoded)))

    readings = list(read_readings(io.BytesIO(tagged), preprocessing))
    assert torch.allclose(torch.stack(readings), torch.stack(expected), atol=1.5 / 255)


@pytest.mark.parametrize("orientation", [3, 6])
def test_an_attack_cannot_hide_behind_the_orientation(orientation, digit_guard, flagged):
    content = encoded(Image.fromarray(flagged), orientation=orientation)
    alone = digit_guard.check(flagged[None]).score[0]

    for upload in (content, Image.open(io.BytesIO(content))):
        assert digit_guard.check(upload).score[0] >= alone - 1e-4


def test_the_promise_holds_for_a_camera_that_stores_its_pictures_sideways(lenet, pictures):
    uploads = [encoded(picture.rotate(90), orientation=6) for picture in pictures]
    guard = dg.Guard(lenet, "softmax", fpr=0.1).fit(uploads)

    calibration = fitted(guard).record.calibration.numpy()
    assert np.abs(guard.check(uploads).score[:, None] - calibration).min(0).max() < 1e-4
    assert guard.check(uploads).flagged.mean() < 0.2


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize("bright_pixel", [False, True])
def test_an_attack_cannot_hide_in_the_low_values_of_sixteen_bits(kind, bright_pixel, digit_guard, flagged):
    values = flagged.astype(np.uint16)
    values[0, 0] = 65535 if bright_pixel else values[0, 0]
    file = io.BytesIO()
    Image.fromarray(values).save(file, kind)

    assert np.array_equal(np.asarray(Image.open(file).convert("L"))[1:], flagged[1:])
    for upload in (file.getvalue(), Image.open(file)):
        with pytest.raises(dg.DepthguardError, match=r"low values.*--bits"):
            digit_guard.check(upload)


def test_sixteen_bits_that_fill_their_range_are_read_as_eight(digit_guard, flagged):
    file = io.BytesIO()
    tifffile.imwrite(file, flagged.astype(np.uint16) * 257)

    assert digit_guard.check(file).score == digit_guard.check(flagged[None]).score
