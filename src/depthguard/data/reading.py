"""Step 2: a part's images as the pixels that the model will see, float N×C×H×W in [0, 1]."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from depthguard.data.arrays import as_batch, check_layout
from depthguard.data.batch import Batch, Input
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

_SMALLEST_BATCH = 16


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


def read_batches(part: Part, classifier: Classifier) -> Iterator[Batch]:
    """For a check: every reading of each image in the part."""
    images = part.images
    if isinstance(images, Array | Stack | ImageSet) or not any(isinstance(one, Picture) for one in images):
        for image_set in read(part, classifier):
            yield from map(Batch.of, image_set.batches(classifier))
        return

    # Open pictures may share one file.
    threads = 1 if any(isinstance(one, Image.Image) for one in images) else THREADS

    yield from read_files(((image, _input_of(image)) for image in images), classifier, threads=threads)


def as_checked(images: ImageSet, classifier: Classifier, description: str | None = None) -> Iterator[Batch]:
    """A set holds each file's first reading. This gives them all, as a check of the same files does."""
    for chunk in images.chunks(classifier.profile(images.shape).batch_size, description):
        files = list(takewhile(lambda file: file is not None, map(chunk.file, chunk.rows.tolist())))

        yield from read_batches(Part(files if len(files) == len(chunk) else chunk), classifier)


def read_files(
    files: Iterable[tuple[Any, Input]],
    classifier: Classifier,
    *,
    threads: int = THREADS,
    fails_alone: bool = False,
) -> Iterator[Batch]:
    """Batches of whole files, in order. Threads decode the next batch while the caller checks this one.

    With ``fails_alone``, a file that cannot be read gets its error in the batch, and stops nothing.
    """
    preprocessing = classifier.preprocessing
    size = max(classifier.profile(preprocessing.shape).batch_size, _SMALLEST_BATCH)

    def decode(image: Any, one: Input, most: int | None) -> tuple[list[Tensor], Input]:
        try:
            name = "the file" if fails_alone else None
            readings = [] if one.error else list(islice(_readings_of(image, preprocessing, name), most))
        except DepthguardError as error:
            if not fails_alone:
                raise
            return [], replace(one, n_readings=0, error=str(error))

        return readings, replace(one, n_readings=len(readings))

    remaining = iter(files)
    pending: deque[tuple[Any, Future[tuple[list[Tensor], Input]]]] = deque()
    pixels: list[Tensor] = []
    inputs: list[Input] = []

    with ThreadPoolExecutor(threads) as pool:
        while True:
            for image, one in islice(remaining, 2 * size - len(pending)):
                pending.append((image, pool.submit(decode, image, one, READINGS_OF_A_FRAME + 1)))
            if inputs and (not pending or max(len(pixels), len(inputs)) >= size):
                yield Batch(torch.stack(pixels) if pixels else torch.empty(0, *preprocessing.shape), inputs)
                pixels, inputs = [], []
            if not pending:
                return

            # An animation is decoded in full only when its turn comes, so that few are held at once.
            image, decoding = pending.popleft()
            readings, one = decoding.result()
            if len(readings) > READINGS_OF_A_FRAME:
                readings, one = pool.submit(decode, image, one, None).result()

            pixels += readings
            inputs.append(one)


def _readings_of(image: Any, preprocessing: Preprocessing, name: str | None) -> Iterable[Tensor]:
    if isinstance(image, Image.Image):
        return picture_readings(image, preprocessing)
    if isinstance(image, str | os.PathLike | Encoded):
        return read_readings(image, preprocessing, name=name)

    return [read_one(image, preprocessing)]


def _input_of(image: Any) -> Input:
    if isinstance(image, str | os.PathLike):
        return Input(name=os.fspath(image), file=Path(image))

    return Input(file=image.content) if isinstance(image, Encoded) else Input()


def read_one(image: Any, preprocessing: Preprocessing, *, name: str | None = None) -> Tensor:
    """The first reading of a file, a PIL picture or an array, as C×H×W on the CPU. Not enough for a check."""
    if isinstance(image, Image.Image):
        return next(picture_readings(image, preprocessing))
    if isinstance(image, str | os.PathLike | Encoded):
        return read_first(image, preprocessing, name=name)

    batch = image[None] if isinstance(image, Array) else [image]
    return as_batch(batch, preprocessing)[0].cpu()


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
