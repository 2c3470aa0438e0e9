"""Benign changes to images. Each takes float N×C×H×W and gives 8-bit images in the same form."""

import io
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from depthguard.numerics.filters import gaussian_blur
from depthguard.numerics.noise import Noise
from depthguard.numerics.norms import from_levels, to_8_bit

_CAPTION = "Photo 2024"


def jpeg(x: Tensor, quality: int) -> Tensor:
    return _through_pillow(x, lambda picture: _saved(picture, "JPEG", quality))


def webp(x: Tensor, quality: int) -> Tensor:
    return _through_pillow(x, lambda picture: _saved(picture, "WEBP", quality))


def palette(x: Tensor, colours: int) -> Tensor:
    """Keep this many colours in each image, as a GIF or an indexed PNG does."""
    return _through_pillow(x, lambda picture: picture.quantize(colours))


def noise(x: Tensor, sigma: float, key: int = 0) -> Tensor:
    return to_8_bit(x + sigma * Noise.of(x, key).normal(x.shape[1:], "benign noise"))


def blur(x: Tensor, sigma: float) -> Tensor:
    return to_8_bit(gaussian_blur(x, sigma))


def sharpen(x: Tensor, amount: float) -> Tensor:
    """An unsharp mask with a σ of one pixel."""
    detail = x - gaussian_blur(x, 1.0)

    return to_8_bit(x + amount * detail)


def brightness(x: Tensor, factor: float) -> Tensor:
    return to_8_bit(x * factor)


def contrast(x: Tensor, factor: float) -> Tensor:
    """Stretch each image about its own mean."""
    mean = x.mean((1, 2, 3), keepdim=True)

    return to_8_bit(mean + factor * (x - mean))


def rescale(x: Tensor, factor: float) -> Tensor:
    """Resize by ``factor``, and back again."""
    smaller = [max(round(factor * side), 1) for side in x.shape[2:]]

    return _resized(_resized(x, smaller), list(x.shape[2:]))


def borders(x: Tensor, share: float) -> Tensor:
    """Paint a black frame, each edge of which covers this share of the side."""
    rows = max(round(share * x.shape[2]), 1)
    columns = max(round(share * x.shape[3]), 1)

    framed = torch.zeros_like(x)
    framed[..., rows:-rows, columns:-columns] = x[..., rows:-rows, columns:-columns]

    return to_8_bit(framed)


def cut_out(x: Tensor, radius: float, ground: float) -> Tensor:
    """Paint all but a central ellipse. With a ``radius`` of 1, that touches the sides."""
    down, across = (torch.linspace(-1, 1, side, device=x.device) for side in x.shape[2:])

    return x.masked_fill(down[:, None].hypot(across) > radius, ground)


def caption(x: Tensor, share: float) -> Tensor:
    """Write white text on a darkened band, which covers this share of the height at the bottom."""
    rows = max(round(share * x.shape[2]), 1)
    ink = _resized(_lettering().to(x.device), [rows, x.shape[3]])

    captioned = x.clone()
    captioned[..., -rows:, :] = ink + (1 - ink) * x[..., -rows:, :] / 2

    return to_8_bit(captioned)


def _lettering() -> Tensor:
    """The caption as a 1×1×H×W mask. Pillow's bitmap font is the same on every machine."""
    font = ImageFont.load_default_imagefont()
    _, _, width, height = font.getbbox(_CAPTION)

    mask = Image.new("L", (width + 2 * height, height))
    ImageDraw.Draw(mask).text((height, 0), _CAPTION, fill=255, font=font)

    return from_levels(torch.from_numpy(np.array(mask)).float())[None, None]


def _resized(x: Tensor, size: list[int]) -> Tensor:
    return to_8_bit(F.interpolate(x, size, mode="bicubic", antialias=True))


def _saved(picture: Image.Image, file_format: str, quality: int) -> Image.Image:
    file = io.BytesIO()
    picture.save(file, file_format, quality=quality)

    return Image.open(file)


def _through_pillow(x: Tensor, change: Callable[[Image.Image], Image.Image]) -> Tensor:
    # Only three channels are a colour picture. Otherwise each channel is a grey one.
    colour = x.shape[1] == 3
    levels = x.mul(255).round().to(torch.uint8).cpu()
    arrays = levels.permute(0, 2, 3, 1) if colour else levels.flatten(0, 1)

    changed = []
    for array in arrays.numpy():
        picture = Image.fromarray(array)
        changed.append(np.asarray(change(picture).convert(picture.mode)))

    pixels = torch.from_numpy(np.stack(changed)).to(x.device)
    if colour:
        pixels = pixels.permute(0, 3, 1, 2)

    return from_levels(pixels.reshape(x.shape).float())
