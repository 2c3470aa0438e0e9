"""Building the data folder, from small files in the formats of the public downloads."""

import gzip
import io
import struct
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import common
from benchmarks.__main__ import main
from benchmarks.common import data
from depthguard.models.zoo import CifarResNet

PHOTOS = "nips-2017-adversarial-learning-development-set.zip"


@pytest.fixture
def build(tmp_path, capsys):
    """The downloads lie in `tmp_path`, and the data folder is its `data`."""

    def build():
        main(["data", str(tmp_path), f"--to={tmp_path / 'data'}"])
        return capsys.readouterr().out

    return build


def pixels(*shape):
    return np.random.randint(256, size=shape, dtype=np.uint8)


def cifar_records(x, *labels):
    return np.column_stack([*labels, x.transpose(0, 3, 1, 2).reshape(len(x), -1)]).astype(np.uint8).tobytes()


def write_tar(path, folder, files):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{folder}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def labelled(x, y):
    return sorted((image.tobytes(), int(label)) for image, label in zip(x, y, strict=True))


def test_cifar10_and_its_checkpoint_become_a_folder_that_the_benchmarks_load(build, tmp_path, monkeypatch):
    x, y = pixels(60, 32, 32, 3), np.arange(60) % 10
    files = {f"data_batch_{n + 1}.bin": cifar_records(x[n::6], y[n::6]) for n in range(5)}
    files |= {
        "test_batch.bin": cifar_records(x[5::6], y[5::6]),
        "batches.meta.txt": b"airplane\nautomobile\n\n",
    }
    write_tar(tmp_path / "cifar-10-binary.tar.gz", "cifar-10-batches-bin", files)

    network = CifarResNet(3).eval()
    state = {f"module.{key}": value for key, value in network.state_dict().items() if "tracked" not in key}
    checkpoint = {"state_dict": state, "best_prec1": 91.7}
    torch.save(checkpoint, tmp_path / "resnet20-12fca82f.th", _use_new_zipfile_serialization=False)

    build()
    monkeypatch.setattr(data, "DATA", tmp_path / "data")
    bench = common.load("cifar10")

    training = np.arange(60) % 6 != 5
    assert labelled(*bench.holdout) == labelled(x[5::6], y[5::6])
    assert labelled(*bench.reference) == labelled(x[training], y[training])
    assert bench.holdout[1].dtype == np.int64
    assert (tmp_path / "data/cifar10/classes.txt").read_text() == "airplane\nautomobile\n"
    torch.testing.assert_close(bench.classifier.model.state_dict(), network.state_dict())


def test_cifar100_keeps_a_balanced_and_shuffled_part_under_its_fine_labels(build, tmp_path):
    x, fine = pixels(190, 32, 32, 3), np.repeat([7, 42], [100, 90])
    records = cifar_records(x, np.full(190, 3), fine)
    files = {"train.bin": records, "test.bin": records, "fine_label_names.txt": b"apple\n"}
    write_tar(tmp_path / "cifar-100-binary.tar.gz", "cifar-100-binary", files)

    build()

    for name, count in (("train", 80), ("test", 60)):
        kept = np.r_[:count, 100 : 100 + count]
        with np.load(tmp_path / f"data/cifar100/{name}.npz") as file:
            assert labelled(file["x"], file["y"]) == labelled(x[kept], fine[kept])
            assert set(file["y"][:20]) == {7, 42}


def test_mnist_keeps_its_order_and_is_not_built_twice(build, tmp_path):
    splits = {"train": ("train", pixels(7, 28, 28)), "test": ("t10k", pixels(5, 28, 28))}
    for prefix, x in splits.values():
        images = struct.pack(">4I", 2051, *x.shape) + x.tobytes()
        labels = struct.pack(">2I", 2049, len(x)) + bytes(range(len(x)))
        (tmp_path / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (tmp_path / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))

    assert "mnist/test.npz: built" in build()
    assert "mnist/test.npz: already there" in build()

    for name, (_, x) in splits.items():
        with np.load(tmp_path / f"data/mnist/{name}.npz") as file:
            np.testing.assert_array_equal(file["x"], x[..., None])
            assert file["y"].tolist() == list(range(len(x)))


def test_photos_are_resized_credited_and_labelled_from_zero(build, tmp_path, monkeypatch):
    photo = io.BytesIO()
    Image.new("RGB", (299, 299), "red").save(photo, "PNG")
    listing = (
        "ImageId,URL,x1,y1,x2,y2,TrueLabel,TargetClass,OriginalLandingURL,License,Author,AuthorProfileURL\n"
        '0c7a,url,0,0,1,1,306,779,landing,CC BY 2.0,"Núñez, A.",profile\n'
    )
    with zipfile.ZipFile(tmp_path / PHOTOS, "w") as archive:
        archive.writestr("images.csv", listing)
        archive.writestr("images/0c7a.png", photo.getvalue())

    build()
    monkeypatch.setattr(data, "DATA", tmp_path / "data")
    ((path, label),) = common.photos()

    assert label == 305
    with Image.open(path) as made:
        assert (made.format, made.size) == ("JPEG", (256, 256))
    credits = (tmp_path / "data/photos/credits.csv").read_text("utf-8")
    assert 'images/0c7a.jpg,"Núñez, A.",landing,CC BY 2.0' in credits


def test_a_missing_download_is_named_with_its_origin(build, tmp_path):
    assert "needs cifar-10-binary.tar.gz, from https://www.cs.toronto.edu" in build()
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize("name", [PHOTOS, "cifar-10-binary.tar.gz", "resnet20-12fca82f.th"])
def test_a_damaged_download_is_one_line(build, tmp_path, name):
    (tmp_path / name).write_bytes(b"<html>Sign in</html>")

    with pytest.raises(SystemExit, match=f"error: .*{name}"):
        build()


def test_tiny_imagenet_has_its_classes_in_the_order_of_their_ids(build, tmp_path):
    root = tmp_path / "tiny-imagenet-200"
    shades = {"n02": 200, "n01": 50}
    for name, shade in shades.items():
        for folder in (root / "train" / name / "images", root / "val/images"):
            folder.mkdir(parents=True, exist_ok=True)
            Image.new("L", (64, 64), shade).save(folder / f"{shade}.JPEG")
    (root / "wnids.txt").write_text("n02\nn01\n")
    (root / "val/val_annotations.txt").write_text("200.JPEG\tn02\t0\t0\t9\t9\n50.JPEG\tn01\t0\t0\t9\t9\n")

    assert "tiny-imagenet/test.npz: built" in build()
    for split in ("train", "test"):
        with np.load(tmp_path / f"data/tiny-imagenet/{split}.npz") as file:
            assert file["x"].shape == (2, 64, 64, 3)
            assert dict(zip(file["y"], file["x"][:, 0, 0, 0], strict=True)) == {0: 50, 1: 200}
