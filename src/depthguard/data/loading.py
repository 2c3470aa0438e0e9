"""The input pipeline: find, read, label, batch."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from depthguard.data import numpy_files
from depthguard.data.batch import Batch
from depthguard.data.finding import find, in_memory
from depthguard.data.imageset import ImageSet
from depthguard.data.labels import label
from depthguard.data.log_files import is_in_a_log
from depthguard.data.marks_file import holds_marks
from depthguard.data.parts import Part, no_images
from depthguard.data.reading import read, read_batches
from depthguard.data.spool import decoded_once, spool_images
from depthguard.errors import DepthguardError
from depthguard.models.classifier import Classifier, require_head
from depthguard.numerics.noise import image_ids


def stream_batches(data: Any, classifier: Classifier) -> Iterator[Batch]:
    """For a check: every reading of each image. Only a batch is held, and labels are not looked at."""
    for part in _parts(data, streaming=True):
        yield from read_batches(part, classifier)


def open_images(data: Any, classifier: Classifier) -> ImageSet:
    """Images, an ``(images, labels)`` pair, a Dataset, a DataLoader or a path, to be read in any order."""
    require_head(classifier)

    sets = _labelled_sets(data, classifier)
    first_two = list(islice(sets, 2))

    return decoded_once(first_two[0]) if len(first_two) == 1 else spool_images(chain(first_two, sets))


def _parts(data: Any, *, streaming: bool) -> Iterator[Part]:
    is_empty = True
    for part in find(data, streaming=streaming):
        is_empty = False
        yield part

    if is_empty:
        raise no_images()


def _labelled_sets(data: Any, classifier: Classifier) -> Iterator[ImageSet]:
    for part in _parts(data, streaming=False):
        for images in read(part, classifier):
            yield label(images, part.labels, classifier, part.names)


def unpack_attacks(data: Any) -> Any:
    """An attack's output, or the ``.npz`` file of one, as its arrays by name. Other data is left as it is."""
    if isinstance(data, str | os.PathLike) and Path(data).suffix.lower() == ".npz":
        return numpy_files.read_arrays(Path(data))

    return vars(data) if hasattr(data, "success") else data


def open_adversarial(data: Any, classifier: Classifier) -> ImageSet:
    """The successful rows of an attack's output, which may be none. Any other data counts whole."""
    data = unpack_attacks(data)
    if isinstance(data, str | os.PathLike):
        _refuse_flags(Path(data))
    if not isinstance(data, Mapping):
        return open_images(data, classifier)

    if "x" not in data:
        raise DepthguardError("the adversarial data has no 'x': give its images under that name")
    images = open_images(in_memory(data["x"], data.get("y")), classifier)

    for key in ("success", "source"):
        if key in data and np.shape(data[key]) != (len(images),):
            raise DepthguardError(f"'{key}' has shape {np.shape(data[key])}: give one value for each image")
    if "source" in data:
        images = replace(images, sources=torch.from_numpy(np.array(data["source"], np.int64)))
    if "success" in data:
        images = images[torch.from_numpy(np.array(data["success"], bool))]

    return images


def _refuse_flags(path: Path) -> None:
    """Many flagged images are honest."""
    if is_in_a_log(path) or holds_marks(path):
        raise DepthguardError(
            f"{path} holds flagged images, and not only attacks: mark them with `depthguard review`, "
            "and give the marks to fit --feedback"
        )


def with_ids(images: ImageSet) -> ImageSet:
    """Clean images, each marked as its own source."""
    if images.sources is not None:
        return images

    ids = [image_ids(chunk.load()) for chunk in images.chunks(64)]
    return replace(images, sources=torch.cat(ids))


def with_labels(images: ImageSet, classifier: Classifier) -> ImageSet:
    """Where labels are missing, the model's predictions stand in."""
    if images.labels is not None:
        return images

    return replace(images, labels=predictions(images, classifier))


def predictions(images: ImageSet, classifier: Classifier) -> Tensor:
    return images.map(lambda x: classifier(x).argmax(1), classifier, "Classifying").cpu()
