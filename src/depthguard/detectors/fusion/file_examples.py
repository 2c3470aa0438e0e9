"""The fitting images as a sender holds them: files, which reach the model through an encoder and the resize."""

import math

import torch
from torch import Tensor

from depthguard.attacks.upload import Route
from depthguard.data.imageset import ImageSet
from depthguard.data.uploads import Encoder, file_preprocessing, open_files, resampled, uploaded, working_side
from depthguard.detectors.base import FitContext
from depthguard.detectors.fusion.honest_edits import honest_edit
from depthguard.detectors.fusion.renders.draws import Draws
from depthguard.numerics.norms import to_8_bit

CANDIDATES = 3  # images that are opened for each one in a batch


def draw_encoder(draws: Draws) -> Encoder:
    """Attacks and honest edits draw from the same encoders, so the encoder tells nothing."""
    return Encoder() if draws.chance(0.25) else Encoder(draws.randint(70, 95))


def edited_files(context: FitContext, images: ImageSet, draws: Draws) -> Tensor:
    """The model's pixels, after an honest edit to each file or none, and after it is saved again."""
    preprocessing = file_preprocessing(context.classifier, images)

    edited = []
    for file in open_files(images, preprocessing, working_side(images.shape)):
        changed = honest_edit(file[None], draws)[1] if draws.chance(0.8) else file[None]
        edited.append(uploaded(changed, draw_encoder(draws), preprocessing))

    return torch.cat(edited)


def files_of_one_size(
    context: FitContext, candidates: ImageSet, draws: Draws
) -> tuple[ImageSet, Tensor, Route]:
    """The images whose proportions are nearest the first one's, their files at its size, and a way in."""
    preprocessing = file_preprocessing(context.classifier, candidates)
    files = list(open_files(candidates, preprocessing, working_side(candidates.shape)))
    _, height, width = files[0].shape

    def distortion(row: int) -> float:
        return abs(math.log(files[row].shape[1] / files[row].shape[2] * width / height))

    rows = sorted(range(len(files)), key=distortion)[: math.ceil(len(files) / CANDIDATES)]
    x = to_8_bit(torch.stack([resampled(files[row], (height, width)) for row in rows]))

    return candidates[torch.tensor(rows)], x, Route(draw_encoder(draws), preprocessing, (height, width))
