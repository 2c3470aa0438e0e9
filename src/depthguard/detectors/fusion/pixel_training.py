"""Training the pixel network. It needs no pass through the model, so its examples never repeat.

Each tile is shown twice: as it is or after an honest edit, and after a random render at an attack's strength.
Of photographs, some tiles are cut from the files, and are changed before the encoder and the resize.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.data.imageset import ImageSet
from depthguard.data.uploads import are_photographs
from depthguard.detectors.base import FitContext
from depthguard.detectors.fusion.file_examples import FileTiles, draw_encoder
from depthguard.detectors.fusion.honest_edits import honest_edit
from depthguard.detectors.fusion.patches import PatchBasis
from depthguard.detectors.fusion.pixel_network import TILE, PixelNetwork, tile_grid
from depthguard.detectors.fusion.renders.render import draw_render, family_of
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
_CLASS_WEIGHT = 0.7
_FILE_SHARE = 0.5


@dataclass(frozen=True)
class Course:
    """What the network trains on, and for how long."""

    images: ImageSet
    tiles: int
    learns_classes: bool
    has_files: bool
    steps: int

    @classmethod
    def plan(cls, context: FitContext, effort: float = 1) -> "Course":
        """The reference alone, if it is enough, so that the fitting images are new to the network."""
        per_image = math.prod(tile_grid(*context.clean.shape[1:]))
        images = context.reference
        apart = len(images) * per_image >= FEWEST_TILES
        if not apart:
            images = ImageSet.join([part for part in (context.clean, context.reference) if len(part)])

        images = images[: math.ceil(_MOST_TILES / per_image)]
        tiles = len(images) * per_image
        learns_classes = apart and per_image == 1 and tiles >= _FEWEST_PER_CLASS * context.profile.n_classes
        steps = min(_EPOCHS * tiles / (_RENDERS_PER_STEP * _TILES_PER_RENDER), _MOST_STEPS)

        # The class head reads whole images, and a tile of a file is a part of one.
        has_files = context.has_photographs and per_image > 1 and are_photographs(images, context.classifier)

        return cls(images, tiles, learns_classes, has_files, math.ceil(effort * steps))


def train_network(context: FitContext, basis: PatchBasis, course: Course) -> PixelNetwork:
    device = context.classifier.device
    tiles = torch.cat([_cut(chunk.load()) for chunk in course.images.chunks(64)])
    file_tiles = FileTiles.cut(context, course.images) if course.has_files else None

    n_classes = context.profile.n_classes if course.learns_classes else 0
    drawn = PixelNetwork.draw(len(basis.filters), len(KINDS), n_classes, context.rng("pixel network"))
    network = PixelNetwork(
        [weight.to(device).requires_grad_() for weight in drawn.weights],
        [bias.to(device).requires_grad_() for bias in drawn.biases],
    )

    norms = network.batch_norms()
    parameters = [*network.weights, *network.biases, *torch.nn.ModuleList(norms).parameters()]
    optimiser = torch.optim.AdamW(parameters, weight_decay=0.05, fused=True)

    for step in track(range(course.steps), STAGE, course.steps):
        rng = Rng((context.key, "pixel network", step), device)
        x, kinds, rows = _batch(tiles, file_tiles, rng, context.withheld, device)

        with torch.enable_grad():
            changes, classes = network(x, basis, basis.analyse(x - 0.5), norms)
            loss = F.cross_entropy(changes[:, 0], kinds)
            if classes is not None:
                loss = loss + _CLASS_WEIGHT * F.cross_entropy(classes, course.images.y[rows].to(device))
            loss.backward()

        optimiser.param_groups[0]["lr"] = 0.008 * min((step + 1) / 50, 1 - step / course.steps)
        optimiser.step()
        optimiser.zero_grad()

    network.absorb(norms)
    return network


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
