"""The fitting images as a sender holds them: files, which go through an encoder and the resize."""

import math
from dataclasses import dataclass
from statistics import median_low
from typing import Self

import torch
from torch import Tensor

from depthguard.attacks.upload import Route
from depthguard.data import corruptions
from depthguard.data.imageset import ImageSet
from depthguard.data.uploads import Encoder, file_preprocessing, open_files, resampled, uploaded, working_side
from depthguard.detectors.base import FitContext
from depthguard.detectors.fusion.honest_edits import honest_edit
from depthguard.detectors.fusion.pixel_network import TILE
from depthguard.models.linear_resize import LinearResize
from depthguard.numerics.norms import to_8_bit
from depthguard.numerics.rng import Rng

CANDIDATES = 3  # images that are opened for each one in a batch

_SIZES_SEEN = 15
_TILES_PER_FILE = 6


def draw_encoder(rng: Rng) -> Encoder:
    """Attacks and honest edits draw from the same encoders, so the encoder tells nothing."""
    return Encoder() if rng.chance(0.25) else Encoder(rng.randint(70, 95))


def edited_files(context: FitContext, images: ImageSet, rng: Rng) -> Tensor:
    """The model's pixels, after an honest edit to each file or none, and after it is saved again."""
    preprocessing = file_preprocessing(context.classifier, images)

    edited = []
    for file in open_files(images, preprocessing, working_side(images.shape)):
        changed = honest_edit(file[None], rng)[1] if rng.chance(0.8) else file[None]
        edited.append(uploaded(changed, draw_encoder(rng), preprocessing))

    return torch.cat(edited)


def files_of_one_size(context: FitContext, candidates: ImageSet, rng: Rng) -> tuple[ImageSet, Tensor, Route]:
    """The images whose proportions are nearest the first one's, their files at its size, and a way in."""
    preprocessing = file_preprocessing(context.classifier, candidates)
    files = list(open_files(candidates, preprocessing, working_side(candidates.shape)))
    _, height, width = files[0].shape

    def distortion(row: int) -> float:
        return abs(math.log(files[row].shape[1] / files[row].shape[2] * width / height))

    rows = sorted(range(len(files)), key=distortion)[: math.ceil(len(files) / CANDIDATES)]
    x = to_8_bit(torch.stack([resampled(files[row], (height, width)) for row in rows]))

    return candidates[torch.tensor(rows)], x, Route(draw_encoder(rng), preprocessing, (height, width))


@dataclass(frozen=True)
class FileTiles:
    """Pieces of files, each as large as what the resize makes into one tile of the model's pixels."""

    tiles: Tensor  # uint8
    resize: LinearResize

    @classmethod
    def cut(cls, context: FitContext, images: ImageSet) -> Self:
        """At random places, and at the scale of a file that has the usual size."""
        preprocessing = file_preprocessing(context.classifier, images)
        side = working_side(images.shape)
        sizes = [
            (file.shape[1], file.shape[2]) for file in open_files(images[:_SIZES_SEEN], preprocessing, side)
        ]
        resize = LinearResize.near(preprocessing, median_low(sizes)).central(TILE)

        height = resize.rows.shape[1]
        width = resize.columns.shape[1]
        rng = Rng((context.key, "file tiles"), torch.device("cpu"))

        tiles = []
        for file in open_files(images, preprocessing, side):
            large = resampled(file, (max(file.shape[1], height), max(file.shape[2], width)))
            for _ in range(_TILES_PER_FILE):
                top = rng.randint(0, large.shape[1] - height)
                left = rng.randint(0, large.shape[2] - width)
                tiles.append(
                    large[:, top : top + height, left : left + width].mul(255).round().to(torch.uint8)
                )

        return cls(torch.stack(tiles), resize)

    def uploaded(self, x: Tensor, encoder: Encoder) -> Tensor:
        saved = x if encoder.quality is None else corruptions.jpeg(x, encoder.quality)

        return to_8_bit(self.resize(saved))
