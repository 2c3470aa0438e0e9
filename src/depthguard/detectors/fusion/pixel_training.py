"""Training the pixel network. It needs no pass through the model, so its examples never repeat.

Each tile is shown twice: as it is or after an honest edit, and after a random render at an attack's strength.
Of photographs, some tiles are cut from the files, and are changed before the encoder and the resize.
"""

import math
from dataclasses import dataclass
from statistics import median_low
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.data import corruptions
from depthguard.data.imageset import ImageSet
from depthguard.data.uploads import Encoder, are_photographs, open_files, resampled, working_side
from depthguard.detectors.base import FitContext
from depthguard.detectors.fusion.honest_edits import honest_edit
from depthguard.detectors.fusion.pixel_network import TILE, PixelNetwork, tile_grid
from depthguard.detectors.fusion.renders.render import draw_render, family_of
from depthguard.detectors.fusion.setup import Setup, draw_encoder
from depthguard.models.linear_resize import LinearResize
from depthguard.models.precision import has_bfloat16
from depthguard.numerics.norms import from_levels, to_8_bit
from depthguard.numerics.rng import Rng
from depthguard.progress import track

HONEST_KINDS = ("clean", "jpeg", "noise", "blur", "other")
KINDS = (*HONEST_KINDS, "pixels", "smooth", "colour", "flow", "patch")
FEWEST_TILES = 1000
STAGE = "Training the pixel network"

_MOST_TILES = 20_000
_FEWEST_PER_CLASS = 30
_RENDERS_PER_STEP = 6
_TILES_PER_RENDER = 8
_EPOCHS = 12
_MOST_STEPS = 1500
_MOST_STEPS_IF_LARGE = 1000  # where it does not learn the classes too
_CLASS_WEIGHT = 0.7
_FILE_SHARE = 0.5
_SIZES_SEEN = 15
_TILES_PER_FILE = 6


@dataclass(frozen=True)
class FileTiles:
    """Pieces of files, each as large as what the resize makes into one tile of the model's pixels."""

    tiles: Tensor  # uint8
    resize: LinearResize

    @classmethod
    def cut(cls, context: FitContext, images: ImageSet) -> Self:
        """At random places, and at the scale of a file that has the usual size."""
        preprocessing = context.classifier.preprocessing
        side = working_side(images.shape)
        sizes = [
            (file.shape[1], file.shape[2]) for file in open_files(images[:_SIZES_SEEN], preprocessing, side)
        ]
        resize = LinearResize.near(preprocessing, median_low(sizes)).central(TILE)

        height = resize.rows.shape[1]
        width = resize.columns.shape[1]
        rng = Rng((context.key, "file tiles"))

        tiles = []
        for file in open_files(images, preprocessing, side):
            large = resampled(file, (max(file.shape[1], height), max(file.shape[2], width)))
            for _ in range(_TILES_PER_FILE):
                top = rng.randint(0, large.shape[1] - height)
                left = rng.randint(0, large.shape[2] - width)
                tiles.append(
                    large[:, top : top + height, left : left + width].mul(255).round().to(torch.uint8)
                )

        return cls(torch.stack(tiles).to(context.classifier.device), resize)

    def uploaded(self, x: Tensor, encoder: Encoder) -> Tensor:
        """The tiles are saved as one strip, since most of the encoder's time goes on starting."""
        if encoder.quality is not None:
            strip = corruptions.jpeg(torch.cat(list(x), 1)[None], encoder.quality)
            x = torch.stack(strip[0].chunk(len(x), 1))

        return to_8_bit(self.resize(x))


def training_images(context: FitContext) -> ImageSet:
    """The reference alone, if it is enough, so that the fitting images are new to the network."""
    images = context.reference
    if not _reference_suffices(context):
        images = ImageSet.join([part for part in (context.clean, context.reference) if len(part)])

    return images[: math.ceil(_MOST_TILES / _tiles_in_image(context))]


def count_tiles(context: FitContext) -> int:
    return len(training_images(context)) * _tiles_in_image(context)


def training_steps(setup: Setup) -> int:
    steps = _EPOCHS * count_tiles(setup.context) / (_RENDERS_PER_STEP * _TILES_PER_RENDER)

    return math.ceil(
        setup.effort * min(steps, _MOST_STEPS_IF_LARGE if setup.has_large_images else _MOST_STEPS)
    )


def train_network(setup: Setup, steps: int) -> PixelNetwork:
    context = setup.context
    basis = setup.basis
    device = context.classifier.device
    images = training_images(context)

    # The class head reads whole images, and a tile of a file is a part of one.
    is_one_tile = _tiles_in_image(context) == 1
    has_files = not is_one_tile and context.has_photographs and are_photographs(images, context.classifier)
    has_enough = _reference_suffices(context) and len(images) >= _FEWEST_PER_CLASS * context.profile.n_classes

    tiles = torch.cat([_cut(chunk.load()) for chunk in images.chunks(64)]).to(device)
    file_tiles = FileTiles.cut(context, images) if has_files else None

    n_classes = context.profile.n_classes if is_one_tile and has_enough else 0
    drawn = PixelNetwork.draw(len(basis.filters), len(KINDS), n_classes, context.rng("pixel network"))
    network = PixelNetwork(
        [weight.to(device).requires_grad_() for weight in drawn.weights],
        [bias.to(device).requires_grad_() for bias in drawn.biases],
    )

    norms = network.batch_norms()
    parameters = [*network.weights, *network.biases, *torch.nn.ModuleList(norms).parameters()]
    optimiser = torch.optim.AdamW(parameters, weight_decay=0.05, fused=True)

    for step in track(range(steps), STAGE, steps):
        rng = Rng((context.key, "pixel network", step), device)
        x, kinds, rows = _batch(tiles, file_tiles, rng, context.withheld, device)

        coefficients = basis.analyse(x - 0.5)

        with torch.enable_grad():
            changes, classes = network(x, basis, coefficients, norms, in_bfloat16=has_bfloat16(device))
            loss = F.cross_entropy(changes[:, 0], kinds)
            if classes is not None:
                loss = loss + _CLASS_WEIGHT * F.cross_entropy(classes, images.y[rows].to(device))
            loss.backward()

        optimiser.param_groups[0]["lr"] = 0.008 * min((step + 1) / 50, 1 - step / steps)
        optimiser.step()
        optimiser.zero_grad()

    network.absorb(norms)
    return network


def _tiles_in_image(context: FitContext) -> int:
    return math.prod(tile_grid(*context.clean.shape[1:]))


def _reference_suffices(context: FitContext) -> bool:
    return len(context.reference) * _tiles_in_image(context) >= FEWEST_TILES


def _cut(x: Tensor) -> Tensor:
    """Every tile of each image, as bytes."""
    for axis, count in zip((2, 3), tile_grid(*x.shape[2:]), strict=True):
        side = TILE if count > 1 else x.shape[axis]
        x = x.unfold(axis, side, side)

    return x.movedim(1, 3).flatten(0, 2).mul(255).round().to(torch.uint8)


def _batch(
    tiles: Tensor, file_tiles: FileTiles | None, rng: Rng, withheld: frozenset[str], device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Changed tiles, the kind of each change, and the tile that each was made from."""
    images = []
    kinds = []
    rows = []
    for _ in range(_RENDERS_PER_STEP):
        files = file_tiles if file_tiles and rng.chance(_FILE_SHARE) else None
        bank = files.tiles if files else tiles

        chosen = torch.tensor(rng.choices(range(len(bank)), k=_TILES_PER_RENDER))
        x = from_levels(bank[chosen].to(device).float())
        if rng.chance(0.5):
            x = x.flip(3)

        for kind, changed in (_honest(x, rng), _suspect(x, rng, withheld)):
            images.append(files.uploaded(changed, draw_encoder(rng)) if files else changed)
            kinds += [KINDS.index(kind)] * len(x)
            rows.append(chosen)

    return torch.cat(images), torch.tensor(kinds, device=device), torch.cat(rows)


def _honest(x: Tensor, rng: Rng) -> tuple[str, Tensor]:
    if rng.chance(0.35):
        return "clean", x

    name, edited = honest_edit(x, rng)
    return (name if name in HONEST_KINDS else "other"), edited


def _suspect(x: Tensor, rng: Rng, withheld: frozenset[str]) -> tuple[str, Tensor]:
    """An optimiser drives most parameters to their bounds, so these are drawn to look like that."""
    for _ in range(20):
        render = draw_render(x, rng, lambda: rng.randn(*x.shape))
        if not render.resembles & withheld:
            break
    else:
        return "clean", x

    parameters = (rng.randn(len(x), *render.shape) * rng.log_uniform(0.7, 4)).clamp(-1, 1)
    strength = (0.2 + 0.8 * rng.rand(len(x), 1, 1, 1)) ** 1.5

    family = family_of(render.resembles).replace("sparse", "patch")
    return (family if family in KINDS else "pixels"), to_8_bit(render(x, parameters, strength))
