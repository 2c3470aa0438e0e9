"""Honest edits: what people and pipelines do to images with no wish to fool a model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from depthguard.data import corruptions
from depthguard.data.batch import Batch, Input
from depthguard.data.imageset import ImageSet
from depthguard.data.uploads import Encoder, open_files, uploaded, working_side
from depthguard.models.preprocessing import Preprocessing

_AT_ONCE = 16


@dataclass(frozen=True)
class Edit:
    kind: str  # as `Detector.trained_edits` names it
    function: Callable[..., Tensor]
    strength: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x, self.strength)

    def applied_to(self, images: ImageSet) -> ImageSet:
        return replace(images, read=lambda rows: self(images.read(rows)))

    def applied_to_files(self, images: ImageSet, preprocessing: Preprocessing) -> ImageSet:
        """As a sender makes it: on the file, before the resize."""

        def read(rows: Tensor) -> Tensor:
            files = open_files(replace(images, rows=rows), preprocessing, working_side(images.shape))
            return uploaded([self(file[None])[0] for file in files], Encoder(), preprocessing)

        return replace(images, read=read)


def as_a_phone_stores_them(images: ImageSet, preprocessing: Preprocessing) -> Iterator[Batch]:
    """On their side, with a tag that sets them upright. A check reads such a file both ways."""
    for chunk in images.chunks(_AT_ONCE):
        upright = chunk.load()
        if preprocessing.resize is not None and chunk.file(int(chunk.rows[0])) is not None:
            files = open_files(chunk, preprocessing, working_side(images.shape))
            stored = uploaded([file.rot90(1, (1, 2)) for file in files], Encoder(), preprocessing)
        else:
            stored = upright.rot90(1 if images.shape[1] == images.shape[2] else 2, (2, 3))

        yield Batch(torch.stack([upright.cpu(), stored.cpu()], 1).flatten(0, 1), [Input(2)] * len(chunk))


# By their names in the results.
PHONE = "phone orientation"
BENIGN = {
    "JPEG quality 75": Edit("jpeg", corruptions.jpeg, 75),
    "noise σ 4/255": Edit("noise", corruptions.noise, 4 / 255),
    "blur σ 0.5 px": Edit("blur", corruptions.blur, 0.5),
    "brightness +10%": Edit("brightness", corruptions.brightness, 1.1),
    "sharpening +50%": Edit("sharpen", corruptions.sharpen, 0.5),
    "contrast +30%": Edit("contrast", corruptions.contrast, 1.3),
    "black borders": Edit("borders", corruptions.borders, 1 / 16),
    "a caption": Edit("caption", corruptions.caption, 1 / 6),
    "palette of 64 colours": Edit("palette", corruptions.palette, 64),
    "rescaled to 75% and back": Edit("rescale", corruptions.rescale, 0.75),
    "WebP quality 75": Edit("webp", corruptions.webp, 75),
}
