"""Folders and tables of image files."""

import numpy as np
import pytest
from PIL import Image

from depthguard.data.arrays import to_uint8
from depthguard.data.loading import open_images, stream_batches
from depthguard.errors import DepthguardError, DepthguardWarning
from depthguard.models.classifier import for_shape

TABLE = "file,label\nimages/b é.PNG,2\nimages/a.png,0\n"


def put(folder, *names, side=6):
    """Flat images whose grey level is their position in ``names``."""
    for level, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (side, side), (level,) * 3).save(folder / name, "PNG")


def contents(images):
    return to_uint8(images.load())[:, 0, 0, 0].tolist(), None if images.labels is None else images.y.tolist()


def test_a_flat_folder_is_sorted_and_strays_are_counted(tmp_path, small):
    put(tmp_path, "b.PNG", "a é.png", "c.JPEG", "__MACOSX/a.png")
    for name in ("._a.png", "Thumbs.db", ".DS_Store"):
        (tmp_path / name).write_bytes(b"\0\x05\x16\x07" + bytes(200))

    with pytest.warns(DepthguardWarning, match="4 stray files"):
        assert contents(open_images(tmp_path, small())) == ([1, 0, 2], None)


def test_class_folders_by_index_and_by_name(tmp_path, small):
    put(tmp_path, "10/a.png", "2/deeper/a.png", "Cat/a.png")
    classifier = small(11, classes=["cat", *"bcdefghijk"])
    assert contents(open_images(tmp_path, classifier)) == ([0, 1, 2], [10, 2, 0])


def test_links_are_followed_but_not_in_circles(tmp_path, small):
    put(tmp_path, "elsewhere/a.png", "data/0/a.png")
    (tmp_path / "data/1").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/0/up").symlink_to(tmp_path / "data")
    assert contents(open_images(tmp_path / "data", small())) == ([1, 0], [0, 1])


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([f"{i}/a.png" for i in range(1, 11)], "folder '10' .* 0 to 9"),
        (["cat/a.png"], "folder 'cat' .*--classes"),
        (["0/a.png", "7.png"], "7.png is beside the class folders"),
        ([], "no images"),
    ],
)
def test_a_mismatch_is_an_error(tmp_path, small, names, cause):
    put(tmp_path, *names)
    with pytest.raises(DepthguardError, match=cause):
        open_images(tmp_path, small())


def test_checking_a_folder_ignores_what_its_subfolders_are_called(tmp_path, small):
    put(tmp_path, "monday/a.png", "loose.png")
    classifier = for_shape(small(resize="stretch", size=8), (3, 8, 8))
    assert sum(map(len, stream_batches(tmp_path, classifier))) == 2


def test_mixed_sizes(tmp_path, small):
    put(tmp_path, "a.png")
    put(tmp_path, "b.png", side=20)
    assert open_images(tmp_path, small(size=8, resize="crop")).load().shape == (2, 3, 8, 8)
    with pytest.raises(DepthguardError, match="--size"):
        open_images(tmp_path, small()).load()


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE.strip(),
        "\ufeff" + TABLE.replace("\n", "\r\n").replace(",", ";"),
        TABLE.replace("\n", "\r"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", " , "),
        TABLE.replace("/", "\\"),
        TABLE.replace("\n", ",,\n\n,,,\n"),
        TABLE.replace("file,label", "File Name,CLASS"),
        TABLE.replace(",2", ",2E+00").replace(",0", ",0E+00"),
        TABLE.replace("é", "e\u0301"),
        TABLE.replace(",2", ",2.0").replace(",0", ",ZERO"),
        "sep=;\n" + TABLE.replace(",", ";"),
        'Photos; "March", by file\nExported,labels.xlsx\n\n' + TABLE,
        ',note,"Label","file"\n0,"a, b\nc",2,images/b é.PNG\n1,,0,images/a.png\n',
    ],
)
def test_tables_as_people_save_them(tmp_path, small, text):
    put(tmp_path, "images/a.png", "images/b é.PNG")
    (tmp_path / "labels.CSV").write_bytes(text.encode())
    classifier = small(3, classes=["zero", "one", "two"])
    assert contents(open_images(tmp_path / "labels.CSV", classifier)) == ([1, 0], [2, 0])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TABLE.encode("utf-16"), "not UTF-8"),
        (TABLE.encode("cp1252"), "not UTF-8"),
        (b"PK\x03\x04\x14\0", "is a spreadsheet"),
        (b"", "no header"),
        (b"shirt,0\n", "no header"),
        (b"file,label\n", "no images"),
        (b"file,label,label\nimages/a.png,0,1\n", "two columns"),
        (b"title\nfile,label\n\nimages/z.png,0\n", "line 4: .*z.png does not exist"),
        (b"file,label\nimages/a.png\n", "line 2 has no label"),
        (b"file,label\n,3\n", "line 2 names no file"),
        (b"file,label\nimages/a.png,1,000\n", "line 2 has more cells"),
        (b"file,label\nimages/a.png,10\n", "line 2: the label '10' is out of range"),
        (b"file,label\nimages/a.png,1\nimages/a.png,2\n", "lines 2 and 3"),
    ],
)
def test_a_bad_table_names_the_cause(tmp_path, small, content, cause):
    put(tmp_path, "images/a.png", "images/b é.PNG")
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(DepthguardError, match=cause):
        open_images(tmp_path / "labels.csv", small())


def test_a_table_without_labels_says_so(tmp_path, small):
    put(tmp_path, "a.png")
    (tmp_path / "list.csv").write_text("file,author\na.png,unknown\n")
    with pytest.warns(DepthguardWarning, match="no 'label' column"):
        assert contents(open_images(tmp_path / "list.csv", small())) == ([0], None)


def test_the_photos_table(data_folder, small):
    table = data_folder / "photos/labels.csv"
    images = open_images(table, small(1000, size=32, resize="crop"))
    assert images.y.tolist() == np.loadtxt(table, int, delimiter=",", skiprows=1, usecols=1).tolist()
    with pytest.warns(DepthguardWarning), pytest.raises(DepthguardError, match=r"give .*labels\.csv"):
        open_images(table.parent, small(1000, size=32, resize="crop"))


def test_tiny_imagenet(tmp_path, small):
    put(
        tmp_path,
        "train/n03000003/images/n03000003_0.JPEG",
        "train/n01000001/images/n01000001_0.JPEG",
        "val/images/val_0.JPEG",
        "val/images/val_1.JPEG",
        "test/images/test_0.JPEG",
    )
    (tmp_path / "wnids.txt").write_text("n03000003\nn01000001\nn02000002\n")
    (tmp_path / "train/n01000001/n01000001_boxes.txt").write_text("n01000001_0.JPEG\t0\t10\t63\t58\n")
    annotations = "val_0.JPEG\tn02000002\t0\t32\t44\t62\nval_1.JPEG\tn01000001\t52\t55\t57\t59\n"
    (tmp_path / "val/val_annotations.txt").write_text(annotations)
    assert contents(open_images(tmp_path / "train", small(3))) == ([1, 0], [0, 2])
    assert contents(open_images(tmp_path / "val", small(3))) == ([2, 3], [1, 0])
    assert contents(open_images(tmp_path / "test", small(3))) == ([4], None)
    in_file_order = small(3, classes=["n03000003", "n01000001", "n02000002"])
    with pytest.warns(DepthguardWarning, match="validation"):
        assert contents(open_images(tmp_path, in_file_order)) == ([2, 3], [2, 1])
    with pytest.raises(DepthguardError, match="3 WordNet ids"):
        open_images(tmp_path / "val", small(10))


def test_links_list_no_file_twice(tmp_path, small):
    put(tmp_path, "data/0/a.png", "data/1/a.png", "elsewhere/a.png", "beside.png")
    links = {"0/next": "data/1", "1/back": "data/0", "1/top": ".", "2": "elsewhere", "3": "elsewhere"}
    for name, target in links.items():
        (tmp_path / "data" / name).symlink_to(tmp_path / target)
    assert contents(open_images(tmp_path / "data", small())) == ([0, 1, 2], [0, 1, 2])


@pytest.mark.filterwarnings("error")
def test_an_image_is_no_stray_whatever_its_name(tmp_path, small):
    put(tmp_path, "IM0001", "b.dat")
    assert contents(open_images(tmp_path, small())) == ([0, 1], None)
    (tmp_path / "c.NEF").write_bytes(b"a camera's own")
    with pytest.raises(DepthguardError, match=r"c\.NEF: it is not an image in a known format"):
        open_images(tmp_path, small()).load()


def test_a_spreadsheet_is_called_one(tmp_path, small):
    (tmp_path / "labels.xlsx").write_bytes(b"PK\x03\x04")
    with pytest.raises(DepthguardError, match=r"is a spreadsheet.*CSV"):
        open_images(tmp_path / "labels.xlsx", small())
