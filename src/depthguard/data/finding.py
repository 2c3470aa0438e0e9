"""Step 1: which images and labels an input holds. Nothing here knows the model."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset

from depthguard.data import archives, datasets, folders, numpy_files, parquet, tables, tiny_imagenet
from depthguard.data.files import Encoded, is_upload, refuse_long_path
from depthguard.data.imageset import ImageSet
from depthguard.data.parts import Array, Part, Stack, no_images
from depthguard.data.rows import as_image, is_picture, is_row, label_column, split_row
from depthguard.errors import DepthguardError

_ROWS_IN_A_PART = 64  # of a Dataset that is read in order


def find(data: Any, *, streaming: bool) -> Iterable[Part]:
    """The parts of any input. With ``streaming``, big arrays stay on disk and labels may be left out."""
    if isinstance(data, Part):
        return [data]
    if isinstance(data, ImageSet):
        return [Part(data, data.labels)]
    if isinstance(data, str | os.PathLike):
        return _parts_at(Path(data), streaming=streaming)
    if isinstance(data, DataLoader):
        return _named(_loader_parts(data), data.dataset)
    if isinstance(data, IterableDataset) or _is_hugging_face(data, "IterableDataset"):
        return _named(_row_parts(data), data)
    if isinstance(data, Dataset) or _is_hugging_face(data, "Dataset") or _are_rows(data):
        rows = _indexed(data)
        return _row_parts(rows) if streaming else _named([_whole_dataset(rows)], data)
    if isinstance(data, Mapping):
        return [in_memory(*split_row(data))]
    if _is_pair(data):
        return [in_memory(*data)]

    return [in_memory(data)]


# Paths


def _parts_at(path: Path, *, streaming: bool) -> Iterable[Part]:
    refuse_long_path(path)
    if folders.holds_picture(path):
        return [Part([path])]
    if parquet.is_parquet(path):
        return parquet.stream_parquet(path) if streaming else [parquet.read_parquet(path)]

    array = _array_at(path, streaming=streaming)
    if array is not None:
        return [array]
    if archives.is_archive(path):
        return _archive_parts(path) if streaming else [archives.read_archive(path)]

    return [_files_at(path, labelled=not streaming)]


def _archive_parts(path: Path) -> Iterator[Part]:
    images = archives.iter_images(path, folders.Strays())
    while chunk := list(islice(images, _ROWS_IN_A_PART)):
        yield Part(chunk)


def _array_at(path: Path, *, streaming: bool) -> Part | None:
    """A NumPy file or a published data set. None for any other path."""
    if path.suffix.lower() not in numpy_files.SUFFIXES or not path.is_file():
        return datasets.read_published(path)
    if streaming:
        return Part(numpy_files.stream_arrays(path))

    arrays = numpy_files.read_arrays(path)
    return Part(arrays["x"], arrays.get("y"))


def _files_at(path: Path, *, labelled: bool) -> Part:
    """A folder, a table or one image."""
    _require_existing(path)

    if path.is_dir():
        part = tiny_imagenet.list_split(path) if labelled else None
        part = part or folders.list_folder(path, labelled=labelled)
    elif path.suffix.lower() in tables.SUFFIXES:
        part = tables.list_table(path, labelled=labelled)
    else:
        part = Part([path])

    if not len(part.images):
        raise DepthguardError(f"there are no images in {path}: give a folder or a table of image files")

    return part


def open_stack(path: Path) -> Stack | None:
    """For a scan, which takes one image at a time: the array at a path, or None if it holds files."""
    part = _array_at(path, streaming=True)
    if part is None:
        _require_existing(path)
        return None

    if isinstance(part.images, Stack):
        return part.images
    return Stack.of(np.asarray(part.images))


def iter_files(path: Path, strays: folders.Strays) -> Iterable[Path]:
    """For a scan: the files at a path, neither held in a list nor checked, so that each can fail alone."""
    if path.is_dir():
        return folders.walk(path, strays)
    if path.suffix.lower() in tables.SUFFIXES and not folders.holds_picture(path):
        return (entry.path for entry in tables.read_table(path))

    return [path]


def _require_existing(path: Path) -> None:
    if not path.exists():
        raise DepthguardError(f"{path} does not exist: check the path")


# Arrays and lists


def in_memory(images: Any, labels: Any = None) -> Part:
    """An array of images, one picture, or a list of pictures or of arrays."""
    if isinstance(images, Array):
        return Part(images, labels)
    if isinstance(images, Image.Image | Encoded) or is_upload(images):
        return Part([as_image(images)], None if labels is None else [labels])
    if isinstance(images, Sequence) and not isinstance(images, str):
        listed = list(map(as_image, images))
        return Part(listed, labels, read_at_once=not _are_pictures(listed))

    raise DepthguardError(
        f"cannot use a {type(images).__name__} as data: give images, (images, labels), a Dataset, "
        "a DataLoader, a path, bytes or an open file"
    )


def _are_pictures(values: Any) -> bool:
    return isinstance(values, list | tuple) and all(map(is_picture, values))


def _are_rows(values: Any) -> bool:
    """Whether this is a list of ``(image, label)`` pairs, or of dicts."""
    return isinstance(values, list | tuple) and len(values) > 0 and is_row(values[0])


def _is_pair(data: Any) -> bool:
    """Whether this is ``(images, labels)``, and not two images."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False

    images, labels = data
    if isinstance(images, Image.Image) or is_upload(images):
        return not is_picture(labels) and _count_axes(labels) <= 1
    if isinstance(images, Sequence) and not isinstance(images, str) and images and is_picture(images[0]):
        return True

    return labels is None or _count_axes(labels) <= 2 < _count_axes(images)


def _count_axes(value: Any) -> int:
    """``np.ndim``, without a copy, and for lists of images that differ in size."""
    if isinstance(value, list | tuple):
        return 1 + (_count_axes(value[0]) if value else 0)
    if isinstance(value, range):
        return 1

    return getattr(value, "ndim", 0)


# Datasets and loaders


def _is_hugging_face(data: Any, class_name: str) -> bool:
    """If the data is from that library, the user has imported it."""
    kind = getattr(sys.modules.get("datasets"), class_name, None)
    return isinstance(kind, type) and isinstance(data, kind)


def _named(parts: Iterable[Part], dataset: Any) -> Iterable[Part]:
    """A Hugging Face data set numbers its classes by its own list of names."""
    if not (_is_hugging_face(dataset, "Dataset") or _is_hugging_face(dataset, "IterableDataset")):
        return parts

    features = dataset.features or {}
    names = getattr(features.get(label_column(features)), "names", ())

    return (replace(part, names=names) for part in parts)


def _loader_parts(loader: DataLoader[Any]) -> Iterator[Part]:
    for batch in loader:
        if _are_rows(batch):  # from a loader that does not collate
            yield from _row_parts(batch)
            continue

        part = in_memory(batch) if _are_pictures(batch) else in_memory(*split_row(batch))
        yield replace(part, read_at_once=True)


def _row_parts(rows: Iterable[Any]) -> Iterator[Part]:
    remaining = iter(rows)
    while chunk := list(islice(remaining, _ROWS_IN_A_PART)):
        images, labels = zip(*map(split_row, chunk), strict=True)
        yield Part(images, None if labels[0] is None else labels, read_at_once=True)


def _whole_dataset(rows: "_Fetched") -> Part:
    if not len(rows):
        raise no_images()

    images = _Fetched(len(rows), lambda row: split_row(rows[row])[0])
    labels = _Fetched(len(rows), lambda row: split_row(rows[row])[1])

    return Part(images, None if labels[0] is None else labels)


def _indexed(dataset: Any) -> "_Fetched":
    if not hasattr(dataset, "__len__"):
        raise DepthguardError("the dataset has no length: give it __len__, or make it an IterableDataset")

    return _Fetched(len(dataset), dataset.__getitem__)


class _Fetched(Sequence[Any]):
    """A Dataset's rows, images or labels, fetched as they are asked for."""

    def __init__(self, length: int, fetch: Callable[[int], Any]) -> None:
        self._length = length
        self._fetch = fetch

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, row: Any) -> Any:
        return self._fetch(row)

    def __iter__(self) -> Iterator[Any]:
        # Sequence's own waits for an IndexError, which a Dataset need not raise.
        return map(self._fetch, range(self._length))
