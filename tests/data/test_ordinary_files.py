"""Lists, names and formats as people and their programs leave them."""

import io
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import depthguard as dg
from depthguard.data.files import read_readings
from depthguard.data.loading import open_images
from depthguard.models.preprocessing import Preprocessing

COLOUR = Preprocessing(channels=3)
NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
FILES = ("a.png", "b c.png", "d,e.PNG")


@pytest.fixture
def table(digits, tmp_path):
    for name, x in zip(FILES, digits[0], strict=False):
        Image.fromarray(x[..., 0]).save(tmp_path / name)

    def write(text):
        (tmp_path / "list.txt").write_bytes(text.encode())
        return tmp_path / "list.txt"

    return write


@pytest.fixture(scope="module")
def named(lenet):
    return dg.Classifier(lenet.model, classes=NAMES)


@pytest.mark.parametrize(
    "text",
    [
        "a.png 4\nb c.png 0\nd,e.PNG 7\n",
        "\ufeffa.png\t4\r\n\r\nb c.png\t0\r\nd,e.PNG\t7",
        '"a.png","four"\n"b c.png", zero\n"d,e.PNG",seven\n,\n',
        'Title\n\nfile,label,note\na.png,4,"two\nlines, and a comma"\nb c.png,0,\n"d,e.PNG",7,15" wide\n',
    ],
)
def test_a_list_with_or_without_a_header(text, table, named):
    assert open_images(table(text), named).labels.tolist() == [4, 0, 7]


@pytest.mark.parametrize("end", ["ok", '17 inch"', "x" * 200_000], ids=["open", "closed later", "long"])
def test_a_quote_that_takes_in_rows_is_refused_with_its_line(end, table, digit_guard):
    with pytest.raises(dg.DepthguardError, match="line 3 opens a quote"):
        digit_guard.check(table(f'path,note\na.png,ok\na.png,"15 inch\nb c.png,ok\na.png,{end}\n'))


def test_no_name_keeps_an_image_from_a_check(digits, digit_guard, tmp_path):
    names = [".a.png", "._b.png", ".hidden/c.png", "__MACOSX/d.png", "e.ovr", "Thumbs.db", "DICOMDIR"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(digits[0][0, ..., 0]).save(tmp_path / name, "PNG")

    assert len(digit_guard.check(tmp_path)) == len(names)


@pytest.mark.parametrize("form", ["rows", "stream", "parquet"])
def test_a_data_sets_own_order_of_classes(form, named, digits, tmp_path):
    datasets = pytest.importorskip("datasets")

    def labels(names):
        features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=names)})
        rows = {"image": [Image.fromarray(x[..., 0]) for x in digits[0][:3]], "label": [0, 1, 2]}
        data = datasets.Dataset.from_dict(rows, features)
        data.to_parquet(tmp_path / "data.parquet")

        given = {"rows": data, "stream": data.to_iterable_dataset(), "parquet": tmp_path / "data.parquet"}
        return open_images(given[form], named).labels.tolist()

    assert labels(["Nine", "two", "five"]) == [9, 2, 5]
    assert labels(["n01", "n02", "n03"]) == labels(["zero", "uno", "two"]) == [0, 1, 2]
    with pytest.raises(dg.DepthguardError, match="'other' names no class"):
        labels(["nine", "other", "five"])


@pytest.mark.parametrize("tail", [b"", b"an editor's own data" * 99], ids=["cut", "replaced"])
def test_a_jpeg_whose_second_picture_is_gone(tail):
    first, second = (Image.effect_noise((24, 16), 60).convert("RGB") for _ in range(2))
    first.save(both := io.BytesIO(), "MPO", save_all=True, append_images=[second])
    file = io.BytesIO(both.getvalue()[: both.getvalue().rindex(b"\xff\xd8\xff")] + tail)

    (reading,) = read_readings(file, COLOUR)
    assert np.array_equal((255 * reading).round().permute(1, 2, 0), Image.open(file))


@pytest.mark.filterwarnings("ignore")
def test_pydicoms_own_samples_with_a_tiff_preamble():
    pydicom = pytest.importorskip("pydicom", "3.0.1")  # which first ships this sample
    path = Path(pydicom.__file__).parent / "data/test_files/examples_rgb_color.dcm"
    assert path.read_bytes().startswith(b"II*")

    (reading,) = read_readings(path, COLOUR)
    assert np.array_equal((255 * reading).round().permute(1, 2, 0), pydicom.dcmread(path).pixel_array)

    with pytest.raises(dg.DepthguardError, match=r"cannot decode this JPEG Extended.* 12 bits"):
        list(read_readings(path.with_name("JPGExtended.dcm"), COLOUR))


@pytest.mark.parametrize(
    ("options", "feature"),
    [
        ({"compression": "jpeg2000"}, "compression JPEG2000"),
        ({"photometric": "cfa"}, "colours CFA"),
        ({"volumetric": True, "photometric": "minisblack"}, "a volume"),
        ({"bigtiff": True, "byteorder": ">"}, None),
    ],
)
def test_a_sound_tiff_is_read_or_its_feature_is_named(options, feature):
    shape = (5, 16, 16) if "volumetric" in options else (16, 16)
    tifffile.imwrite(file := io.BytesIO(), np.full(shape, 51, np.uint8), **options)

    if feature is None:
        assert np.allclose(next(read_readings(file, COLOUR)), 0.2)
    else:
        with pytest.raises(dg.DepthguardError, match=f"TIFF with .*{feature}.* is not supported"):
            list(read_readings(file, COLOUR))
