"""MNIST, CIFAR and SVHN, in the files that their authors distribute."""

import gzip
import math
import re
import tarfile
import zlib
from collections.abc import Iterable
from itertools import islice, product, takewhile
from pathlib import Path, PurePosixPath

import numpy as np

from depthguard.data.archives import open_tar
from depthguard.data.folders import Strays, walk
from depthguard.data.parts import Part
from depthguard.errors import DepthguardError, first_line, warn

Arrays = dict[str, np.ndarray]  # the images as `x`, and the labels as `y` if there are any

_SPLITS = ("test", "train")
_MNIST = re.compile(r"(.*)images([-.])idx3-ubyte(\.gz)?", re.IGNORECASE)
_CIFAR = re.compile(r"(data_batch_\d|test_batch|train|test)\.bin")
_SVHN = re.compile(r"(train|test)_32x32\.mat")
_PICKLED_CIFAR = re.compile(r"(data_batch_\d|test_batch|cifar-100-python/(train|test))$")
_CIFAR_ENTRIES = 16  # at most, in its archive
_CIFAR_BYTES = 2**28  # likewise, in one of them
_TAR_SUFFIXES = (".tar.gz", ".tgz", ".tar")
_CIFAR_IMAGE_BYTES = 3 * 32 * 32


def read_published(path: Path) -> Part | None:
    """The images and labels, or None if the path is no such data set.

    A folder or archive with both splits gives its test images, unless ``/train`` is added to its path.
    """
    split = None
    if not path.exists() and path.name in _SPLITS:
        split = path.name
        path = path.parent

    try:
        contents = _read_all(path, split)
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        raise DepthguardError(f"cannot read {path}: {first_line(error)}; download it again") from error
    if not contents:
        return None

    x = np.concatenate([arrays["x"] for arrays in contents])
    if "y" not in contents[0]:
        return Part(x)

    return Part(x, np.concatenate([arrays["y"] for arrays in contents]))


def _read_all(path: Path, split: str | None) -> list[Arrays]:
    if path.is_dir():
        return _read_folder(path, split)
    if not path.is_file():
        return []
    if path.name.lower().endswith(_TAR_SUFFIXES):
        return _read_tar(path, split)

    is_known = path.suffix.lower() in (".bin", ".mat") or "-ubyte" in path.name.lower()
    return [_read_file(path)] if is_known and split is None else []


def _read_folder(folder: Path, split: str | None) -> list[Arrays]:
    names = [file.name for file in folder.iterdir() if _split_of(file.name)]
    if names and any(walk(folder, Strays(), is_trusted=True)):  # its image files must not go unseen
        return []

    return [_read_file(folder / name) for name in _choose_split(names, split, folder)]


def _read_tar(path: Path, split: str | None) -> list[Arrays]:
    contents = {}
    names = []
    with open_tar(path) as archive:
        for member in takewhile(lambda member: member.size < _CIFAR_BYTES, islice(archive, _CIFAR_ENTRIES)):
            name = PurePosixPath(member.name).name
            names.append(member.name)
            if member.isfile() and _CIFAR.fullmatch(name):
                file = archive.extractfile(member)
                assert file is not None
                contents[name] = file.read()

    if any(map(_PICKLED_CIFAR.search, names)):
        raise DepthguardError(
            f"{path} is the Python version of CIFAR, a pickle, which is never loaded: give the binary version"
        )
    if not contents:
        return []

    return [_parse_cifar(contents[name], path / name) for name in _choose_split(contents, split, path)]


def _split_of(name: str) -> str | None:
    """The split that a published file holds. None for any other file."""
    is_published = any(pattern.fullmatch(name) for pattern in (_MNIST, _CIFAR, _SVHN))
    if name.startswith(".") or not is_published:
        return None

    return "test" if "test" in name or "t10k" in name else "train"


def _choose_split(names: Iterable[str], split: str | None, path: Path) -> list[str]:
    # A folder often holds an idx file both packed and unpacked. The unpacked one is read.
    unique = {name.removesuffix(".gz"): name for name in sorted(names, reverse=True)}.values()

    splits_present = {_split_of(name) for name in unique}
    if split is None and len(splits_present) > 1:
        warn(f"using the test images of {path}: write {path / 'test'} or {path / 'train'} to choose")
        split = "test"

    return sorted(name for name in unique if split in (None, _split_of(name)))


def _read_file(path: Path) -> Arrays:
    if path.suffix.lower() == ".bin":
        return _parse_cifar(path.read_bytes(), path)
    if path.suffix.lower() == ".mat":
        return _read_svhn(path)

    return _read_mnist(path)


def _parse_cifar(content: bytes, path: Path) -> Arrays:
    """A record is one label byte (CIFAR-10) or a coarse and a fine one (CIFAR-100), then three planes."""
    # The name settles it where it can: a cut file could have the length of the other layout.
    if "batch" in path.name:
        possible = [1]
    elif _CIFAR.fullmatch(path.name):
        possible = [2]
    else:
        possible = [1, 2]

    fitting = [count for count in possible if len(content) % (count + _CIFAR_IMAGE_BYTES) == 0]
    if len(fitting) != 1:
        raise DepthguardError(
            f"{path} is truncated or is not a CIFAR binary file, as {len(content)} bytes are not whole "
            "records: download it again, and keep its name"
        )

    label_bytes = fitting[0]
    records = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + _CIFAR_IMAGE_BYTES)
    planes = records[:, label_bytes:].reshape(-1, 3, 32, 32)

    return {"x": planes.transpose(0, 2, 3, 1), "y": records[:, label_bytes - 1]}


def _read_mnist(path: Path) -> Arrays:
    x = _read_idx(path, 3, "images")[..., None]
    match = _MNIST.fullmatch(path.name)
    if not match:
        return {"x": x}

    for separator, suffix in product("-.", ("", ".gz")):
        labels_file = path.with_name(f"{match[1]}labels{separator}idx1-ubyte{suffix}")
        if labels_file.is_file():
            return {"x": x, "y": _read_idx(labels_file, 1, "labels")}

    return {"x": x}


def _read_idx(path: Path, n_axes: int, kind: str) -> np.ndarray:
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):  # browsers unpack a download and keep its name
        content = gzip.decompress(content)
    if content[:4] != bytes([0, 0, 8, n_axes]):
        raise DepthguardError(
            f"{path} is not an idx file of {kind}: name the images file, such as t10k-images-idx3-ubyte, "
            "and keep the labels file beside it"
        )

    header_length = 4 + 4 * n_axes
    shape = [int.from_bytes(content[start : start + 4]) for start in range(4, header_length, 4)]
    if len(content) != header_length + math.prod(shape):
        raise DepthguardError(f"{path} is truncated, or longer than its header says: download it again")

    return np.frombuffer(content, np.uint8, offset=header_length).reshape(shape)


def _read_svhn(path: Path) -> Arrays:
    from scipy.io import loadmat

    fix = "give a file of SVHN's cropped digits, such as test_32x32.mat"
    try:
        variables = loadmat(path, variable_names=("X", "y"))
    except Exception as error:
        raise DepthguardError(f"cannot read {path} as a MATLAB file ({first_line(error)}): {fix}") from error
    if "X" not in variables or "y" not in variables or variables["X"].ndim not in (3, 4):
        raise DepthguardError(f"{path} has no images 'X' and labels 'y': {fix}")

    x = variables["X"]
    x = x.reshape(*x.shape[:3], -1)  # MATLAB drops a last axis of length one
    y = variables["y"].ravel()

    return {"x": np.moveaxis(x, 3, 0), "y": np.where(y == 10, 0, y)}
