"""Attacking the file, and not the model's pixels.

The attack is not changed. It is handed each file at its own size, and a model that first saves the file and
reads it through the real preprocessing. Gradients pass straight through the encoder, and come from a linear
resize that is near the real one.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from torch import Tensor

from depthguard.data.uploads import Encoder, uploaded
from depthguard.models.classifier import Classifier
from depthguard.models.gradients import with_gradient_of
from depthguard.models.linear_resize import LinearResize
from depthguard.models.preprocessing import Preprocessing
from depthguard.specs import Count, Reader

_USUAL_QUALITY = 90


def _encoder(text: str) -> Encoder:
    found = re.fullmatch(r"png|jpe?g(\d+)?", text.strip().lower())
    if found is None:
        raise ValueError(text)

    return Encoder() if found[0] == "png" else Encoder(int(found[1] or _USUAL_QUALITY))


Format = Annotated[
    Encoder,
    Reader(
        "png, jpeg, or jpeg with a quality from 1 to 100, such as jpeg75",
        _encoder,
        lambda encoder: encoder.quality is None or 1 <= encoder.quality <= 100,
    ),
]


@dataclass(frozen=True)
class Upload:
    """How the attacker saves a file, and the shorter side to which a larger one is first shrunk."""

    encoder: Encoder
    side: int | None


def upload_options(*, upload: Format, file_side: Count | None = None) -> Upload:
    """The options that the framework adds to every attack."""
    return Upload(upload, file_side)


@dataclass(frozen=True)
class Route:
    """The way from files of one size to the model's pixels."""

    encoder: Encoder
    preprocessing: Preprocessing
    linear: LinearResize

    def __call__(self, files: Tensor) -> Tensor:
        pixels = uploaded(files, self.encoder, self.preprocessing).to(files.device)

        return with_gradient_of(pixels, self.linear(files)) if files.requires_grad else pixels


@dataclass(frozen=True)
class UploadedModel:
    """A model's logits for files."""

    model: Callable[[Tensor], Tensor]
    classifier: Classifier  # the victim
    route: Route

    def __call__(self, files: Tensor) -> Tensor:
        return self.model(self.route(files))
