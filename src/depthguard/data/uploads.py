"""Images as files: at their own size, and on their way through an encoder and the resize to the model."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from depthguard.data.imageset import ImageSet
from depthguard.data.reading import read_one
from depthguard.errors import DepthguardError
from depthguard.models.classifier import Classifier
from depthguard.models.preprocessing import Preprocessing
from depthguard.models.resizing import Size, as_picture, as_pixels

_SAMPLED = 9
_MOST_SCALE = 3


@dataclass(frozen=True)
class Encoder:
    """How a file is saved: as JPEG of this quality, or without one as PNG."""

    quality: int | None = None

    def __str__(self) -> str:
        return "png" if self.quality is None else f"jpeg{self.quality}"

    def encode(self, image: Tensor) -> bytes:
        if len(image) not in ((1, 2, 3, 4) if self.quality is None else (1, 3)):
            raise DepthguardError(f"an image of {len(image)} channels cannot be saved as {self}")

        file = io.BytesIO()
        if self.quality is None:
            as_picture(image).save(file, "PNG")
        else:
            as_picture(image).save(file, "JPEG", quality=self.quality)

        return file.getvalue()

    def reopened(self, image: Tensor) -> Image.Image:
        """The picture that comes back from the saved file."""
        if self.quality is None and len(image) <= 4:
            return as_picture(image)

        return Image.open(io.BytesIO(self.encode(image)))


def uploaded(files: Sequence[Tensor] | Tensor, encoder: Encoder, preprocessing: Preprocessing) -> Tensor:
    """The model's pixels for these images, once they are saved and read again. On the CPU."""
    if not len(files):
        return torch.empty(0, *preprocessing.shape)

    return torch.stack([preprocessing.fit_picture(encoder.reopened(image)) for image in files])


def file_preprocessing(classifier: Classifier, images: ImageSet) -> Preprocessing:
    """What takes these images' files to the model."""
    return classifier.preprocessing.for_shape(images.shape)


def open_files(images: ImageSet, preprocessing: Preprocessing, side: int | None = None) -> Iterator[Tensor]:
    """Each image as C×H×W floats at its file's own size. An array stands for a file of the model's size.

    A file whose shorter side is over ``side`` is shrunk to that, as a sender is free to do.
    """
    as_it_is = Preprocessing(channels=preprocessing.file_channels, bits=preprocessing.bits)

    for index, row in enumerate(images.rows.tolist()):
        source = images.file(row)
        image = images[index : index + 1].load()[0] if source is None else read_one(source, as_it_is)

        _, height, width = image.shape
        if side is not None and min(height, width) > side:
            scale = side / min(height, width)
            image = resampled(image, (round(height * scale), round(width * scale)))

        yield image


def resampled(image: Tensor, size: Size) -> Tensor:
    if image.shape[1:] == size:
        return image

    return as_pixels(as_picture(image).resize(size[::-1], Image.Resampling.LANCZOS))


def working_side(shape: Sequence[int]) -> int:
    """Work on a camera's full files would take hours, and the model sees no more of them than of this."""
    return _MOST_SCALE * max(shape[1:])


def are_photographs(images: ImageSet, classifier: Classifier) -> bool:
    """Whether most of these are files that are larger than the model's input."""
    preprocessing = file_preprocessing(classifier, images)
    sample = images[:_SAMPLED]
    if preprocessing.resize is None or preprocessing.file_channels not in (1, 3):
        return False
    # An encoder would cut a sensor's deep values to 8 bits.
    if (preprocessing.bits or 8) > 8 or any(sample.file(row) is None for row in sample.rows.tolist()):
        return False

    _, height, width = images.shape
    larger = [file[0].numel() > height * width for file in open_files(sample, preprocessing)]

    return 2 * sum(larger) > len(larger)
