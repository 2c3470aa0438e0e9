"""Step 2: a part's images as the pixels that the model will see, float N×C×H×W in [0, 1]."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, takewhile
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from depthguard.data.arrays import as_batch, check_layout
from depthguard.data.files import (
    READINGS_OF_A_FRAME,
    THREADS,
    Encoded,
    picture_readings,
    read_first,
    read_readings,
)
from depthguard.data.imageset import ImageSet
from depthguard.data.parts import Array, Part, Picture, Stack, no_images
from depthguard.errors import DepthguardError
from depthguard.models.classifier import Classifier
from depthguard.models.preprocessing import HOW_TO_RESIZE, Preprocessing


@dataclass(frozen=True)
class Readings:
    """A batch in which an image may have several rows, one after another, or go on in the next batch."""

    x: Tensor
    is_first: list[bool]  # whether each row starts another image


def reading_counts(is_first: Sequence[bool]) -> np.ndarray:
    """The number of readings of each image, from the ``is_first`` of all their batches."""
    return np.diff(np.flatnonzero([*is_first, True]))


def read(part: Part, classifier: Classifier) -> Iterator[ImageSet]:
    """One set for a part, whose pixels are read as they are used. A Stack gives one for each batch."""
    images = part.images

    if isinstance(images, Stack):
        preprocessing = _preprocessing_for(images, classifier)
        shape = check_layout(images.shape, images.dtype, preprocessing)
        if not len(images):
            raise no_images()
        for chunk in images.chunks(classifier.profile(shape).batch_size):
            yield _open_array(chunk, preprocessing)
    elif isinstance(images, Array):
        yield _open_array(images, _preprocessing_for(images, classifier))
    elif not len(images):
        raise no_images()
    elif isinstance(images, ImageSet):
        yield images
    elif part.read_at_once:
        yield _read_at_once(images, classifier)
    else:
        yield _open_sequence(images, classifier)


def read_every(part: Part, classifier: Classifier) -> Iterator[Readings]:
    """For a check: batches on the model's device, with every reading of each picture in the part."""
    images = part.images
    if isinstance(images, Array | Stack | ImageSet) or not any(isinstance(one, Picture) for one in images):
        for image_set in read(part, classifier):
            for x in image_set.batches(classifier):
                yield Readings(x, [True] * len(x))
        return

    preprocessing = classifier.preprocessing
    batch_size = classifier.profile(preprocessing.shape).batch_size

    rows = _reading_rows(images, preprocessing, max(batch_size, THREADS))
    while batch := list(islice(rows, batch_size)):
        x = torch.stack([reading for reading, _ in batch])
        yield Readings(x.to(classifier.device), [is_first for _, is_first in batch])


def as_checked(
    images: ImageSet, classifier: Classifier, description: str | None = None
) -> Iterator[Readings]:
    """A set holds each file's first reading. This gives them all, as a check of the same files does."""
    for chunk in images.chunks(classifier.profile(images.shape).batch_size, description):
        files = list(takewhile(lambda file: file is not None, map(chunk.file, chunk.rows.tolist())))

        yield from read_every(Part(files if len(files) == len(chunk) else chunk), classifier)


def readings_of(image: Any, preprocessing: Preprocessing, *, name: str | None = None) -> Iterable[Tensor]:
    """Every reading of one image, on the CPU: a list, or for a long file an iterator that decodes it."""
    if isinstance(image, Image.Image):
        return list(picture_readings(image, preprocessing))
    if not isinstance(image, str | os.PathLike | Encoded):
        return [read_one(image, preprocessing)]

    readings = list(islice(read_readings(image, preprocessing, name=name), READINGS_OF_A_FRAME + 1))
    if len(readings) <= READINGS_OF_A_FRAME:
        return readings

    # Afresh, so that no file stays open while it waits for its turn.
    return read_readings(image, preprocessing, name=name)


def read_one(image: Any, preprocessing: Preprocessing, *, name: str | None = None) -> Tensor:
    """The first reading of a file, a PIL picture or an array, as C×H×W on the CPU. Not enough for a check."""
    if isinstance(image, Image.Image):
        return next(picture_readings(image, preprocessing))
    if isinstance(image, str | os.PathLike | Encoded):
        return read_first(image, preprocessing, name=name)

    batch = image[None] if isinstance(image, Array) else [image]
    return as_batch(batch, preprocessing)[0].cpu()


def _reading_rows(
    images: Sequence[Any], preprocessing: Preprocessing, at_once: int
) -> Iterator[tuple[Tensor, bool]]:
    """Each reading, and whether it is its image's first."""
    read_image = partial(readings_of, preprocessing=preprocessing)

    for start in range(0, len(images), at_once):
        chosen = images[start : start + at_once]
        is_shared = any(isinstance(image, Image.Image) for image in chosen)  # pictures may share an open file
        with ThreadPoolExecutor(1 if is_shared else THREADS) as pool:
            decoded = list(pool.map(read_image, chosen))

        for readings in decoded:
            for index, reading in enumerate(readings):
                yield reading, index == 0


def _open_array(x: Array, preprocessing: Preprocessing) -> ImageSet:
    if x.ndim and not len(x):
        raise no_images()

    shape = check_layout(x.shape, x.dtype, preprocessing)
    as_batch(x[:1], preprocessing)  # a wrong range shows at once; the other rows are checked as they are read

    def read_rows(rows: Tensor) -> Tensor:
        chosen = x.index_select(0, rows.to(x.device)) if isinstance(x, Tensor) else x[rows.numpy()]
        return as_batch(chosen, preprocessing)

    return ImageSet(read_rows, torch.arange(len(x)), shape)


def _read_at_once(images: Sequence[Any], classifier: Classifier) -> ImageSet:
    preprocessing = _preprocessing_for(images[0], classifier)
    pixels = [read_one(image, preprocessing) for image in images]

    return ImageSet.of(_of_one_size(pixels, pixels[0].shape))


def _open_sequence(images: Sequence[Any], classifier: Classifier) -> ImageSet:
    """If the model's shape is not known, the first image settles it."""
    first = images[0]
    preprocessing = _preprocessing_for(first, classifier)
    channels, height, width = read_one(first, preprocessing).shape
    shape = (channels, height, width)
    read_image = partial(read_one, preprocessing=replace(preprocessing, channels=channels))

    def read_rows(rows: Tensor) -> Tensor:
        chosen = (images[row] for row in rows.tolist())
        if not isinstance(images, list | tuple):  # a Dataset's pictures may share one open file
            return _of_one_size(list(map(read_image, chosen)), shape)

        with ThreadPoolExecutor(THREADS) as pool:
            return _of_one_size(list(pool.map(read_image, chosen)), shape)

    def file(row: int) -> Any:
        image = images[row]
        return image if isinstance(image, Picture) else None

    return ImageSet(read_rows, torch.arange(len(images)), shape, file=file)


def _preprocessing_for(image: Any, classifier: Classifier) -> Preprocessing:
    """A picture can be read as grey or as colour, and an array may have its many bands at either end."""
    channels = classifier.input_channels
    has_many_bands = channels > 4 and channels in getattr(image, "shape", ())[-3::2]

    if isinstance(image, Picture) or has_many_bands:
        return replace(classifier.preprocessing, channels=channels)

    return classifier.preprocessing


def _of_one_size(pixels: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    if any(image.shape != tuple(shape) for image in pixels):
        raise DepthguardError(
            f"the images differ in size: give the model's size with --size (size=), and {HOW_TO_RESIZE}"
        )

    return torch.stack(list(pixels))
