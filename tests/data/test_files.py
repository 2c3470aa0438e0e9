import io
import os
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from depthguard.data import files
from depthguard.data.arrays import as_batch, to_uint8
from depthguard.data.files import read_image
from depthguard.errors import DepthguardError
from depthguard.models.preprocessing import Preprocessing

RGB = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
GREY = np.arange(256, dtype=np.uint8).reshape(8, 32)
COLOUR = Preprocessing(channels=3)


def saved(picture, kind, **options):
    file = io.BytesIO()
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(file, kind, **options)
    return file


def pixels(file, preprocessing=COLOUR):
    return to_uint8(read_image(file, preprocessing)[None])[0]


def png(width, height, depth, colour_type, rows=b""):
    """Written from the specification, since Pillow cannot save 16-bit colour."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    body = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return io.BytesIO(b"\x89PNG\r\n\x1a\n" + body)


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "WEBP", "PPM"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_lossless_formats_give_the_same_pixels(kind, mode):
    assert np.array_equal(pixels(saved(Image.fromarray(RGB).convert(mode), kind, lossless=True)), RGB)


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "GIF"])
def test_a_palette_gives_its_colours(kind):
    picture, palette = Image.fromarray(GREY), np.random.default_rng(1).integers(0, 256, (256, 3), np.uint8)
    picture.putpalette(palette.tobytes())
    assert np.array_equal(pixels(saved(picture, kind)), palette[GREY])


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "P"])
@pytest.mark.parametrize("channels", [1, 3])
def test_grey_reads_the_same_in_every_mode(mode, channels):
    file = saved(Image.fromarray(GREY).convert(mode), "PNG")
    assert np.array_equal(pixels(file, Preprocessing(channels=channels)), np.dstack([GREY] * channels))


@pytest.mark.parametrize(
    ("kind", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("PPM", "<u2")]
)
@pytest.mark.parametrize("factor", [256, 257])
def test_16_bit_grey_is_scaled(kind, dtype, factor):
    deep = (GREY.astype(int) * factor).astype(dtype)
    assert np.array_equal(pixels(saved(deep, kind)), np.dstack([GREY] * 3))


def test_16_bit_colour_is_scaled():
    rows = b"".join(b"\0" + (row.astype(int) * 257).astype(">u2").tobytes() for row in RGB)
    assert np.array_equal(pixels(png(20, 12, 16, 2, rows)), RGB)


def test_float_pictures_need_a_known_range():
    assert np.array_equal(pixels(saved(GREY / np.float32(255), "TIFF"))[..., 0], GREY)
    for values in (GREY.astype(np.float32), GREY.astype(np.int32), np.full((2, 2), np.nan, np.float32)):
        with pytest.raises(DepthguardError, match="no fixed range"):
            pixels(saved(values, "TIFF"))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, RGB[:, ::-1]),
        (3, RGB[::-1, ::-1]),
        (5, RGB.swapaxes(0, 1)),
        (6, np.rot90(RGB)),
        (8, np.rot90(RGB, -1)),
    ],
)
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_exif_orientation_is_applied_once(kind, orientation, stored, mode, tmp_path):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(stored).convert(mode).save(tmp_path / "a", kind, exif=exif, lossless=True)
    assert np.array_equal(pixels(tmp_path / "a"), RGB)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_jpeg(mode):
    flat = Image.new("RGB", (16, 16), (200, 30, 90))
    assert np.abs(pixels(saved(flat.convert(mode), "JPEG", quality=95)) - np.array([200, 30, 90])).max() <= 2


@pytest.mark.parametrize("crop", [None, 1.0, 0.875])
@pytest.mark.parametrize("size", [(8, 8), (12, 20), (30, 24)])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_file_and_an_array_give_identical_floats(crop, size, channels):
    image = np.random.default_rng(2).integers(0, 256, (12, 20, channels), np.uint8)
    wanted = Preprocessing(
        channels=channels, size=size, resize_arrays=True, crop=crop, interpolation="bicubic"
    )
    from_file = read_image(saved(image.squeeze(), "PNG"), wanted)
    assert torch.equal(from_file, as_batch(image[None], wanted)[0])
    assert torch.equal(from_file, as_batch(image.transpose(2, 0, 1)[None] / 255, wanted)[0])


def test_the_models_own_size_is_not_cropped():
    assert np.array_equal(pixels(saved(RGB, "PNG"), Preprocessing(channels=3, size=(12, 20), crop=0.8)), RGB)


def test_a_wide_picture_keeps_its_centre():
    assert np.array_equal(pixels(saved(RGB, "PNG"), Preprocessing(channels=3, size=(12, 12))), RGB[:, 4:16])


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF"])
def test_half_a_file_is_refused(kind):
    content = saved(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), kind).getvalue()
    with pytest.raises(DepthguardError, match="truncated"):
        pixels(io.BytesIO(content[: len(content) // 2]))


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["PNG", "JPEG", "TIFF", "WEBP", "GIF"]), st.integers(0, 200), st.integers(0, 255))
def test_a_damaged_byte_gives_an_image_or_one_line(kind, at, value):
    content = bytearray(saved(RGB, kind).getvalue())
    content[at % len(content)] = value
    try:
        image = read_image(io.BytesIO(content), Preprocessing(channels=3, size=(8, 8)), max_pixels=10**5)
    except DepthguardError as error:
        assert "\n" not in str(error)
    else:
        assert image.shape == (3, 8, 8)


def test_limits_apply_before_decoding(tmp_path):
    with pytest.raises(DepthguardError, match="too large, at 30000×30000"):
        pixels(png(30_000, 30_000, 8, 0))
    with (tmp_path / "sparse.png").open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(DepthguardError, match=r"too large, at .* bytes"):
        pixels(tmp_path / "sparse.png")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_pillows_own_limit_is_neither_used_nor_changed(kind, monkeypatch):
    file = saved(RGB, kind)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert pixels(file).shape == RGB.shape
    assert Image.MAX_IMAGE_PIXELS == 10


def test_what_is_no_image_says_why(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("%!PS-Adobe-3.0 EPSF-3.0")
    os.mkfifo(tmp_path / "pipe")
    causes = {"empty": "is empty", "text": "not an image", "pipe": "not a file", "gone": "does not exist"}
    for name, cause in causes.items():
        with pytest.raises(DepthguardError, match=f"{name}: .*{cause}"):
            pixels(tmp_path / name)
