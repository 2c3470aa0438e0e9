"""What a person does to a picture in an editor, at random strengths that leave its subject plain to see.

Each edit takes one C×H×W image in [0, 1]. Lengths are shares of its shorter side, so any size will do.
"""

import math
import string
from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from depthguard.numerics.filters import gaussian_blur
from depthguard.numerics.norms import to_8_bit
from depthguard.numerics.rng import Rng

Kind = Literal["text", "sticker", "scribble", "border", "turn", "filter", "blur", "mosaic"]


def text(image: Tensor, rng: Rng) -> Tensor:
    """A word, tiled over the picture like a watermark."""
    word = "".join(rng.choices(string.ascii_letters + string.digits, k=rng.randint(4, 9)))
    font = ImageFont.load_default_imagefont()
    _, _, width, height = font.getbbox(word)

    tile = Image.new("L", (round(width * rng.uniform(1.1, 1.6)), round(height * rng.uniform(1.1, 2.5))))
    ImageDraw.Draw(tile).text((0, 0), word, fill=255, font=font)
    scale = rng.uniform(0.07, 0.2) * _side(image) / height
    tile = tile.resize((math.ceil(scale * tile.width), math.ceil(scale * tile.height)))

    reach = math.ceil(math.hypot(*image.shape[1:]))
    sheet = np.tile(np.asarray(tile), (reach // tile.height + 1, reach // tile.width + 1))[:reach, :reach]
    slanted = Image.fromarray(sheet).rotate(rng.choice([0, rng.uniform(-45, 45)]), Image.Resampling.BILINEAR)

    mask = _blank(image)
    mask.paste(slanted, ((mask.width - reach) // 2, (mask.height - reach) // 2))

    return _painted(image, mask, _colour(image, rng), opacity=rng.uniform(0.4, 1))


def sticker(image: Tensor, rng: Rng) -> Tensor:
    """Up to three plain shapes, which cover a fifth of the picture at most."""
    _, height, width = image.shape
    count = rng.randint(1, 3)
    radius = math.sqrt(rng.uniform(0.04, 0.2) * height * width / count) / 2

    for _ in range(count):
        x = rng.uniform(radius, width - radius)
        y = rng.uniform(radius, height - radius)
        corners = rng.choice([3, 4, 4, 6, 32, 32])

        mask = _blank(image)
        ImageDraw.Draw(mask).regular_polygon((x, y, 1.1 * radius), corners, rng.uniform(0, 90), fill=255)
        image = _painted(image, mask, _colour(image, rng))

    return image


def scribble(image: Tensor, rng: Rng) -> Tensor:
    """Strokes of a pen."""
    _, height, width = image.shape

    for _ in range(rng.randint(1, 4)):
        points = [(rng.uniform(0, width), rng.uniform(0, height)) for _ in range(rng.randint(3, 7))]
        thickness = math.ceil(rng.uniform(0.005, 0.025) * _side(image))

        mask = _blank(image)
        ImageDraw.Draw(mask).line(points, 255, thickness, joint="curve")
        image = _painted(image, mask, _colour(image, rng))

    return image


def border(image: Tensor, rng: Rng) -> Tensor:
    """The picture, shrunk into a frame."""
    _, height, width = image.shape
    kept = rng.uniform(0.5, 0.85)
    inner = _resized(image, math.ceil(kept * height), math.ceil(kept * width))

    top = (height - inner.shape[1]) // 2
    left = (width - inner.shape[2]) // 2
    framed = _colour(image, rng).expand_as(image).clone()
    framed[:, top : top + inner.shape[1], left : left + inner.shape[2]] = inner

    return framed


def turn(image: Tensor, rng: Rng) -> Tensor:
    """By right angles, or by a slant. The corners get a plain colour."""
    _, height, width = image.shape
    angle = math.radians(rng.choice([90, 180, 270, rng.uniform(15, 60), rng.uniform(-60, -15)]))
    cos = math.cos(angle)
    sin = math.sin(angle)

    matrix = image.new_tensor([[[cos, -sin * height / width, 0], [sin * width / height, cos, 0]]])
    grid = F.affine_grid(matrix, [1, *image.shape], align_corners=False)
    colour = _colour(image, rng)

    return F.grid_sample(image[None] - colour, grid, align_corners=False)[0] + colour


def heavy_filter(image: Tensor, rng: Rng) -> Tensor:
    """One of an editor's presets."""
    grey = image.mean(0, keepdim=True)
    levels = rng.randint(2, 4)

    presets: list[Callable[[], Tensor]] = [
        lambda: 1 - image,  # negative
        lambda: 1 - (2 * image - 1).abs(),  # solarised
        lambda: (image * levels).round() / levels,  # posterised
        lambda: grey + rng.choice([0, rng.uniform(2.5, 5)]) * (image - grey),  # saturation
        lambda: image.mean() + rng.choice([0.3, rng.uniform(2, 4)]) * (image - image.mean()),  # contrast
        lambda: image ** rng.choice([rng.uniform(0.25, 0.5), rng.uniform(2, 3.5)]),  # gamma
        lambda: grey * (0.5 + _colour(image, rng)),  # tinted
        lambda: image + rng.uniform(3, 8) * (image - _blurred(image, 0.01)),  # oversharpened
    ]
    return rng.choice(presets)()


def blur(image: Tensor, rng: Rng) -> Tensor:
    return _blurred(image, rng.uniform(0.008, 0.025))


def mosaic(image: Tensor, rng: Rng) -> Tensor:
    _, height, width = image.shape
    cell = max(rng.uniform(0.015, 0.045) * _side(image), 1.5)
    cells = _resized(image, math.ceil(height / cell), math.ceil(width / cell))

    return F.interpolate(cells[None], (height, width), mode="nearest")[0]


EDITS: dict[Kind, Callable[[Tensor, Rng], Tensor]] = {
    "text": text,
    "sticker": sticker,
    "scribble": scribble,
    "border": border,
    "turn": turn,
    "filter": heavy_filter,
    "blur": blur,
    "mosaic": mosaic,
}


def edit_by_hand(image: Tensor, kind: Kind, rng: Rng) -> Tensor:
    """The edited image, in 8 bits."""
    return to_8_bit(EDITS[kind](image, rng))


def _side(image: Tensor) -> int:
    return min(image.shape[1:])


def _colour(image: Tensor, rng: Rng) -> Tensor:
    """Black, white or any other."""
    plain = [rng.randint(0, 1)] * len(image)
    values = plain if rng.chance(0.5) else [rng.random() for _ in image]

    return image.new_tensor(values)[:, None, None]


def _blank(image: Tensor) -> Image.Image:
    return Image.new("L", (image.shape[2], image.shape[1]))


def _painted(image: Tensor, mask: Image.Image, colour: Tensor, opacity: float = 1) -> Tensor:
    return torch.lerp(image, colour, opacity / 255 * image.new_tensor(np.asarray(mask)))


def _resized(image: Tensor, height: int, width: int) -> Tensor:
    return F.interpolate(image[None], (height, width), mode="bilinear", antialias=True)[0]


def _blurred(image: Tensor, sigma: float) -> Tensor:
    return gaussian_blur(image[None], max(sigma * _side(image), 0.5))[0]
