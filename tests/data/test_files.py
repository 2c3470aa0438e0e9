import io
import os
import struct
import sys
import zlib

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from depthguard.data import files
from depthguard.data.arrays import as_batch, to_uint8
from depthguard.data.files import read_readings
from depthguard.errors import DepthguardError, DepthguardWarning
from depthguard.models.preprocessing import Preprocessing
from depthguard.models.resizing import BuiltIn

RGB = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
GREY = np.arange(256, dtype=np.uint8).reshape(8, 32)
CROP = BuiltIn("crop", "bilinear")
COLOUR = Preprocessing(channels=3)


def saved(picture, kind, **options):
    file = io.BytesIO()
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(file, kind, **options)
    return file


def read_image(file, preprocessing, **options):
    first, *_ = read_readings(file, preprocessing, **options)
    return first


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


@pytest.mark.parametrize("resize", ["crop", "stretch", "letterbox"])
@pytest.mark.parametrize("size", [(8, 8), (12, 20), (30, 24)])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_file_and_an_array_give_identical_floats(resize, size, channels):
    image = np.random.default_rng(2).integers(0, 256, (12, 20, channels), np.uint8)
    wanted = Preprocessing(channels=channels, size=size, resize=BuiltIn(resize, "bicubic"))
    from_file = read_image(saved(image.squeeze(), "PNG"), wanted)
    assert torch.equal(from_file, as_batch(image[None], wanted)[0])
    assert torch.equal(from_file, as_batch(image.transpose(2, 0, 1)[None] / 255, wanted)[0])


def test_a_wide_picture_keeps_its_centre():
    assert np.array_equal(
        pixels(saved(RGB, "PNG"), Preprocessing(channels=3, size=(12, 12), resize=CROP)), RGB[:, 4:16]
    )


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
        image = read_image(
            io.BytesIO(content), Preprocessing(channels=3, size=(8, 8), resize=CROP), max_pixels=10**5
        )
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


def readings(file, preprocessing=COLOUR):
    return [to_uint8(x[None])[0] for x in files.read_readings(file, preprocessing)]


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file


def values_of(file, **options):
    return read_image(file, Preprocessing(**options)).permute(1, 2, 0).numpy()


def deep_png(values):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return png(20, 12, 16, {1: 0, 3: 2}[values.shape[2]], rows)


def deep_pgm(values, white=65535):
    return io.BytesIO(b"P5 20 12 %d\n" % white + values.astype(">u2").tobytes())


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize(
    ("write", "channels"),
    [
        (deep_png, 1),
        (deep_png, 3),
        (deep_pgm, 1),
        (lambda values: tiff(values[..., 0], compression="lzw"), 1),
        (lambda values: tiff(values, byteorder=">", photometric="rgb"), 3),
    ],
)
def test_a_sensors_bits_in_a_16_bit_file(write, channels, bits):
    values = np.random.default_rng(0).integers(0, 2**bits, (12, 20, channels), np.uint16)
    assert np.allclose(values_of(write(values), channels=channels, bits=bits), values / (2**bits - 1))
    # Only grey values reach a model whole through Pillow's `convert`, so only they can hide a picture.
    objection = pytest.raises(DepthguardError) if channels == 1 else pytest.warns(DepthguardWarning)
    with objection as caught:
        values_of(write(values), channels=channels)
    assert "--bits" in str(caught.value if channels == 1 else caught[0].message)
    with pytest.raises(DepthguardError, match="does not fit in 9 bits"):
        values_of(write(values), channels=channels, bits=9)


def test_a_file_that_states_its_range_keeps_it():
    twelve_bits = RGB[..., :1].astype(np.uint16) * 16 + RGB[..., :1] // 16
    for bits in (None, 12):
        wanted = Preprocessing(channels=1, bits=bits)
        for file in (deep_pgm(twelve_bits, 4095), saved(RGB[..., 0], "PNG")):
            assert np.array_equal(pixels(file, wanted), RGB[..., :1])


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize(
    "values", [255 - GREY, 65535 - GREY.astype(np.uint16) * 257, 1 - GREY / np.float32(255)]
)
def test_white_is_zero(values, byteorder):
    assert np.array_equal(pixels(tiff(values, photometric="miniswhite", byteorder=byteorder))[..., 0], GREY)


def test_white_is_zero_in_an_open_picture():
    picture = Image.open(tiff(65535 - GREY.astype(np.uint16) * 257, photometric="miniswhite"))
    (image,) = files.picture_readings(picture, COLOUR)
    assert np.array_equal(to_uint8(image[None])[0, ..., 0], GREY)


@pytest.mark.parametrize("bands", [2, 4, 5, 13])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_any_number_of_bands(bands, dtype):
    levels = np.random.default_rng(0).integers(0, 256, (16, 20, bands), np.uint8)
    values = levels.astype(dtype) * (np.iinfo(dtype).max // 255)
    planes = values.transpose(2, 0, 1)
    layouts = [
        tiff(values),
        tiff(values, photometric="minisblack", planarconfig="contig", compression="zlib", tile=(16, 16)),
        tiff(planes, photometric="minisblack", planarconfig="separate"),
        tiff(planes, photometric="minisblack", metadata=None),
        tiff(planes, imagej=True, metadata={"axes": "CYX"}),
    ]
    for file in layouts:
        assert np.array_equal(pixels(file, Preprocessing(channels=bands)), levels)

    resized = Preprocessing(channels=bands, size=(8, 8), resize=CROP)
    assert torch.equal(read_image(layouts[1], resized), as_batch(levels[None], resized)[0])
    for channels in (3, 6):
        with pytest.raises(DepthguardError, match=f"{bands} band.* takes {channels}"):
            pixels(layouts[1], Preprocessing(channels=channels))


def test_a_missing_band_is_not_made_up_silently():
    with pytest.raises(DepthguardError, match="3 band"):
        pixels(saved(RGB, "TIFF"), Preprocessing(channels=4))
    with pytest.warns(DepthguardWarning, match="filled as opaque"):
        pixels(saved(RGB, "PNG"), Preprocessing(channels=4))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_pillow_turns_a_plain_one(orientation):
    tags = [(274, "H", 1, orientation)]
    assert np.array_equal(
        pixels(tiff(RGB.astype(np.uint16) * 257, extratags=tags)), pixels(tiff(RGB, extratags=tags))
    )


def dicom(values, photometric, bits, syntax=None):
    pydicom = pytest.importorskip("pydicom")
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(values, photometric, bits)
    if syntax:
        dataset.file_meta.TransferSyntaxUID = getattr(pydicom.uid, syntax)

    file = io.BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    return file


def test_dicom():
    twelve_bits = GREY.astype(np.uint16) * 16
    assert np.array_equal(pixels(dicom(twelve_bits, "MONOCHROME2", 12))[..., 0], GREY)
    assert np.array_equal(pixels(dicom(4095 - twelve_bits, "MONOCHROME1", 12))[..., 0], GREY)
    assert np.array_equal(readings(dicom(np.stack([RGB, 255 - RGB]), "RGB", 8)), [RGB, 255 - RGB])

    assert files.frame_sizes(dicom(RGB, "RGB", 8), COLOUR) == [(20, 12)]

    faults = {
        "no fixed range": dicom(GREY.astype(np.int16) - 100, "MONOCHROME2", 16),
        "deflated": dicom(RGB, "RGB", 8, "DeflatedExplicitVRLittleEndian"),
    }
    for cause, file in faults.items():
        with pytest.raises(DepthguardError, match=cause):
            pixels(file)


def test_heic():
    heif = pytest.importorskip("pillow_heif")
    pictures = heif.from_pillow(Image.new("RGB", (64, 64), (200, 30, 90)))
    pictures.add_from_pillow(Image.new("RGB", (64, 64), (0, 90, 250)))
    file = io.BytesIO()
    pictures.save(file, quality=95, primary_index=1)

    colours = [reading[0, 0] for reading in readings(file)]
    assert np.allclose(colours, [(0, 90, 250), (200, 30, 90)], atol=4)
    assert "HEIF" not in Image.OPEN


@pytest.mark.parametrize(
    ("module", "extra", "content"),
    [("pydicom", "dicom", bytes(128) + b"DICM"), ("pillow_heif", "heic", b"\0\0\0\x18ftypheic" + bytes(12))],
)
def test_a_missing_extra_is_named(module, extra, content, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DepthguardError, match=f"'{extra}' extra"):
        pixels(io.BytesIO(content))


def test_transparency_is_dropped_and_flattened():
    rgba = np.dstack([RGB, RGB[::-1, :, 0]])
    palette = Image.fromarray(GREY).convert("P")
    transparent = [
        saved(rgba, "PNG"),
        saved(rgba, "TIFF"),
        saved(rgba, "WEBP", lossless=True, exact=True),
        saved(rgba[..., 2:], "PNG"),
        saved(RGB, "PNG", transparency=tuple(RGB[0, 0].tolist())),
        saved(palette, "PNG", transparency=bytes(range(256))),
        saved(palette, "GIF", transparency=9),
        tiff(rgba.astype(np.uint16) * 257),
    ]
    for file in transparent:
        file.seek(0)
        colour, opacity = np.split(np.asarray(Image.open(file).convert("RGBA"), float), [3], 2)
        flattened = [colour * opacity / 255 + level * (1 - opacity / 255) for level in (255, 0)]
        assert np.allclose(readings(file), [colour, *flattened], atol=1)
        assert np.array_equal(to_uint8(files.read_first(file, COLOUR)[None])[0], colour)

    assert len(readings(saved(GREY.astype(np.uint16) * 257, "PNG", transparency=9 * 257))) == 3


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "GIF"])
def test_every_frame_is_read(kind):
    frames = [np.dstack([np.roll(GREY, shift)] * 3) for shift in range(5)]
    file = saved(
        frames[0], kind, save_all=True, append_images=list(map(Image.fromarray, frames[1:])), lossless=True
    )
    assert np.array_equal(readings(file), frames)
    assert files.frame_sizes(file, COLOUR) == [GREY.shape[::-1]] * 5
    with pytest.raises(DepthguardError, match="in 5 frames"):
        next(files.read_readings(file, COLOUR, max_pixels=4 * GREY.size))

    file.seek(0)
    with pytest.warns(DepthguardWarning, match="only the current frame"):
        assert len(list(files.picture_readings(Image.open(file), COLOUR))) == 1


def test_a_jpegs_further_pictures_are_read_but_not_its_gain_map():
    pytest.importorskip("PIL", minversion="11.3")  # earlier ones write a broken file of three pictures
    further = [Image.fromarray(GREY), Image.fromarray(255 - RGB)]
    found = readings(saved(RGB, "MPO", save_all=True, append_images=further))
    assert [reading.shape for reading in found] == [RGB.shape] * 2


def test_small_files_that_are_slow_are_refused():
    progressive = saved(RGB, "JPEG", progressive=True).getvalue()
    last_scan = progressive[progressive.rindex(b"\xff\xda") : -2]
    frames = [Image.new("L", (1, 1), 255 * (index % 2)) for index in range(files.MAX_FRAMES + 1)]
    animation = saved(frames[0], "GIF", save_all=True, append_images=frames[1:])
    slow = {
        "on a side": png(1, 50_000_000, 8, 0),
        "JPEG scans": io.BytesIO(progressive[:-2] + 500 * last_scan + progressive[-2:]),
        "slow to decode": io.BytesIO(b"P2 9000 9000 255 0"),
        "too many to check": animation,
    }
    for cause, file in slow.items():
        with pytest.raises(DepthguardError, match=cause):
            readings(file)

    assert files.read_first(animation, COLOUR).shape == (3, 1, 1)
