"""The images among a form's parts."""

from collections.abc import Sequence
from contextlib import closing
from itertools import islice

import torch
from starlette.exceptions import HTTPException
from torch import Tensor

from depthguard.data.batch import Batch, Input
from depthguard.data.files import Encoded, frame_sizes, read_readings
from depthguard.errors import DepthguardError
from depthguard.models.preprocessing import Preprocessing
from depthguard.pipeline.recorder import with_digests
from depthguard.serving import forms
from depthguard.serving.admission import check_images, check_pixels, check_sides
from depthguard.serving.settings import Settings


def decode(boundary: bytes, body: bytes, preprocessing: Preprocessing, settings: Settings) -> Batch:
    """The readings that a scan of the form's files would check. Sizes are summed before any is decoded."""
    parts = forms.parse(body, boundary, settings.request_images)
    parts = [part for part in parts if _is_a_file(part, preprocessing)]
    if not parts:
        raise forms.unreadable("it holds no file")

    files = [Encoded(part.content, repr(part.name)) for part in parts]
    _check_sizes(files, preprocessing, settings)

    readings: list[Tensor] = []
    inputs = []
    for part, file in zip(parts, files, strict=True):
        room = settings.request_readings - len(readings)
        with closing(read_readings(file, preprocessing, max_pixels=settings.max_pixels)) as of_the_file:
            found = list(islice(of_the_file, room + 1))
        if len(found) > room:
            raise HTTPException(413, "too many images, with each frame counted: send fewer in a request")

        readings += found
        inputs.append(Input(len(found), part.name, file=file.content if settings.log else None))

    batch = Batch(torch.stack(readings), inputs)

    return with_digests(batch) if settings.log else batch


def _is_a_file(part: forms.FormPart, preprocessing: Preprocessing) -> bool:
    """Every part is one, except a field of plain text that is no image."""
    if part.is_declared_a_file or not forms.is_text(part.content):
        return True

    try:
        frame_sizes(Encoded(part.content), preprocessing)
    except DepthguardError:
        return False

    return True


def _check_sizes(files: Sequence[Encoded], preprocessing: Preprocessing, settings: Settings) -> None:
    check_images(len(files), settings)

    sizes = [size for file in files for size in frame_sizes(file, preprocessing)]
    for width, height in sizes:
        check_sides(width, height)

    check_pixels(sum(width * height for width, height in sizes), settings)
