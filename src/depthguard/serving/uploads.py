"""The images among a form's parts."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from itertools import islice

import torch
from starlette.exceptions import HTTPException
from torch import Tensor

from depthguard.data.files import Encoded, frame_sizes, read_readings
from depthguard.errors import DepthguardError
from depthguard.models.preprocessing import Preprocessing
from depthguard.serving import forms
from depthguard.serving.admission import check_images, check_pixels, check_sides
from depthguard.serving.settings import Settings
from depthguard.serving.submissions import Submission


def decode(boundary: bytes, body: bytes, preprocessing: Preprocessing, settings: Settings) -> Submission:
    """The readings that a scan of the form's files would check. Sizes are summed before any is decoded."""
    parts = forms.parse(body, boundary, settings.request_images)
    parts = [part for part in parts if _is_a_file(part, preprocessing)]
    if not parts:
        raise forms.unreadable("it holds no file")

    files = [Encoded(part.content, repr(part.name)) for part in parts]
    _check_sizes(files, preprocessing, settings)

    readings: list[Tensor] = []
    counts = []
    for file in files:
        room = settings.request_readings - len(readings)
        with closing(read_readings(file, preprocessing, max_pixels=settings.max_pixels)) as of_the_file:
            found = list(islice(of_the_file, room + 1))
        if len(found) > room:
            raise HTTPException(413, "too many images, with each frame counted: send fewer in a request")

        readings += found
        counts.append(len(found))

    contents = [file.content for file in files] if settings.log else []
    digests = [hashlib.sha256(content).hexdigest() for content in contents]

    return Submission(torch.stack(readings).numpy(), counts, digests, [part.name for part in parts], contents)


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
