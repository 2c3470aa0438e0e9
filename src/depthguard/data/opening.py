"""Anything that a user calls data, to an ImageSet."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from depthguard.data import archives, files
from depthguard.data.arrays import as_batch, as_labels
from depthguard.data.imageset import ImageSet
from depthguard.errors import DepthguardError
from depthguard.models.classifier import Classifier
from depthguard.models.preprocessing import Preprocessing
from depthguard.numerics.noise import image_ids

_NO_IMAGES = "there are no images in the data: give at least one"


def open_images(data: Any, classifier: Classifier, preprocessing: Preprocessing | None = None) -> ImageSet:
    """Images, an ``(images, labels)`` pair, a Dataset, a DataLoader or a path."""
    preprocessing = preprocessing or classifier.preprocessing
    if isinstance(data, ImageSet):
        images = data
    elif isinstance(data, str | os.PathLike):
        images = _from_path(Path(data), classifier, preprocessing)
    elif isinstance(data, DataLoader | IterableDataset):
        parts = [_from_arrays(*_split(batch), preprocessing) for batch in _loader_batches(data)]
        if len({part.shape for part in parts}) != 1:
            raise DepthguardError("the images differ in size: set the model's size" if parts else _NO_IMAGES)
        images = ImageSet.join(parts)
    elif isinstance(data, Dataset):
        images = _from_dataset(data, preprocessing)
    else:
        x, y = data if _is_pair(data) else (data, None)
        images = _from_arrays(x, y, preprocessing)
    if not len(images):
        raise DepthguardError(_NO_IMAGES)
    n_classes = classifier.profile(images.shape).n_classes
    if images.labels is not None and (top := int(images.labels.max())) >= n_classes:
        raise DepthguardError(
            f"the data has the label {top} but the model has {n_classes} classes: use 0 to {n_classes - 1}"
        )
    return images


def stream_images(data: Any, classifier: Classifier, preprocessing: Preprocessing) -> Iterator[Tensor]:
    """Batches on the model's device. Nothing is held beyond one batch, and labels are not looked at."""
    if isinstance(data, Dataset | DataLoader):
        parts = (_split(batch)[0] for batch in _loader_batches(data))
    else:
        parts = (part for part in [data[0] if _is_pair(data) else data])
    empty = True
    for part in parts:
        empty = False
        yield from open_images(part, classifier, preprocessing).batches(classifier)
    if empty:
        raise DepthguardError(_NO_IMAGES)


def open_adversarial(data: Any, classifier: Classifier, preprocessing: Preprocessing) -> ImageSet:
    """The successful rows of an attack's output, which may be none. Any other data counts whole."""
    if isinstance(data, str | os.PathLike) and Path(data).suffix.lower() == ".npz":
        data = archives.read_archive(Path(data))
    elif hasattr(data, "success"):
        data = vars(data)
    if not isinstance(data, Mapping):
        return open_images(data, classifier, preprocessing)
    images = open_images(_from_arrays(data["x"], data.get("y"), preprocessing), classifier)
    for key in ("success", "source"):
        if key in data and np.shape(data[key]) != (len(images),):
            raise DepthguardError(f"'{key}' has shape {np.shape(data[key])}: give one value for each image")
    if "source" in data:
        images = replace(images, sources=torch.from_numpy(np.array(data["source"], np.int64)))
    return images[torch.from_numpy(np.array(data["success"], bool))] if "success" in data else images


def with_ids(images: ImageSet) -> ImageSet:
    """Clean images, each marked as its own source."""
    if images.sources is not None:
        return images
    return replace(images, sources=torch.cat([image_ids(c.load()) for c in images.chunks(64)]))


def predictions(images: ImageSet, classifier: Classifier) -> Tensor:
    return images.map(lambda x: classifier(x).argmax(1), classifier, "Classifying").cpu()


def with_labels(images: ImageSet, classifier: Classifier) -> ImageSet:
    """Where labels are missing, the model's predictions stand in."""
    return images if images.labels is not None else replace(images, labels=predictions(images, classifier))


def _is_pair(data: Any) -> bool:
    return (
        isinstance(data, tuple | list)
        and len(data) == 2
        and (data[1] is None or np.ndim(data[1]) <= 2 < np.ndim(data[0]))
    )


def _split(item: Any) -> tuple[Any, Any]:
    """What a Dataset or DataLoader yields, as pixels and labels."""
    return (item[0], item[1] if len(item) > 1 else None) if isinstance(item, tuple | list) else (item, None)


def _loader_batches(data: Dataset[Any] | DataLoader[Any]) -> Iterator[Any]:
    if isinstance(data, DataLoader):
        return iter(data)
    return iter(DataLoader(data, 64, collate_fn=_collate, generator=torch.Generator()))


def _collate(items: Sequence[Any]) -> tuple[Any, Any]:
    pixels, labels = zip(*map(_split, items), strict=True)
    arrays = [x.detach().cpu().numpy() if torch.is_tensor(x) else np.atleast_3d(x) for x in pixels]
    if len({array.shape for array in arrays}) > 1:
        raise DepthguardError("the dataset's images differ in size: resize them in its transform")
    return np.stack(arrays), None if labels[0] is None else np.array([np.asarray(y) for y in labels])


def _from_arrays(x: Any, y: Any, preprocessing: Preprocessing) -> ImageSet:
    if isinstance(x, list | tuple) and x:
        x = _collate(x)[0]
    if not isinstance(x, np.ndarray | Tensor | list | tuple):
        raise DepthguardError(
            f"cannot use a {type(x).__name__} as data: give images, (images, labels), a Dataset, "
            "a DataLoader or a path"
        )
    if np.ndim(x) and not len(x):
        raise DepthguardError(_NO_IMAGES)
    # A look at the first image settles the shape. The values are checked as they are read.
    _, channels, height, width = as_batch(x[:1] if np.ndim(x) == 4 else x, preprocessing).shape

    def read(rows: Tensor) -> Tensor:
        return as_batch(x[rows.numpy()], preprocessing)

    labels = None if y is None else as_labels(y, len(x))
    return ImageSet(read, torch.arange(len(x)), (channels, height, width), labels)


def _from_dataset(dataset: Any, preprocessing: Preprocessing) -> ImageSet:
    if not len(dataset):
        raise DepthguardError(_NO_IMAGES)

    def read(rows: Tensor) -> Tensor:
        return as_batch(_collate([dataset[row] for row in rows.tolist()])[0], preprocessing)

    _, channels, height, width = read(torch.tensor([0])).shape
    labels = None
    if _split(dataset[0])[1] is not None:
        labels = as_labels(np.concatenate([y for _, y in _loader_batches(dataset)]), len(dataset))
    return ImageSet(read, torch.arange(len(dataset)), (channels, height, width), labels)


def _from_path(path: Path, classifier: Classifier, preprocessing: Preprocessing) -> ImageSet:
    if not path.exists():
        raise DepthguardError(f"{path} does not exist: check the path")
    if path.suffix.lower() in archives.SUFFIXES:
        arrays = archives.read_archive(path)
        return _from_arrays(arrays["x"], arrays.get("y"), preprocessing)
    paths, labels = files.list_folder(path, classifier.classes) if path.is_dir() else ([path], None)
    if not paths:
        raise DepthguardError(f"there are no images in {path}: give a folder of image files")
    preprocessing = replace(preprocessing, channels=preprocessing.channels or classifier.input_channels)
    channels, height, width = files.read_image(paths[0], preprocessing).shape
    settled = replace(preprocessing, size=(height, width))

    def read(rows: Tensor) -> Tensor:
        return torch.stack([files.read_image(paths[row], settled) for row in rows.tolist()])

    return ImageSet(read, torch.arange(len(paths)), (channels, height, width), labels)
