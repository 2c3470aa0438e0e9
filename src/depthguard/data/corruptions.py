"""Benign changes to images. Each takes float N×C×H×W and gives 8-bit images in the same form."""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from depthguard.numerics.filters import gaussian_blur
from depthguard.numerics.noise import Noise
from depthguard.numerics.norms import from_levels, to_8_bit


def jpeg(x: Tensor, quality: int) -> Tensor:
    levels = x.mul(255).round().to(torch.uint8).cpu()
    # Only three channels are a colour picture. Otherwise each channel is saved as a grey one.
    colour = x.shape[1] == 3
    saved = []
    for picture in (levels.permute(0, 2, 3, 1) if colour else levels.flatten(0, 1)).numpy():
        Image.fromarray(picture).save(file := io.BytesIO(), "JPEG", quality=quality)
        saved.append(np.asarray(Image.open(file)))
    pixels = torch.from_numpy(np.stack(saved)).to(x.device)
    return from_levels((pixels.permute(0, 3, 1, 2) if colour else pixels).reshape(x.shape).float())


def noise(x: Tensor, sigma: float, key: int = 0) -> Tensor:
    return to_8_bit(x + sigma * Noise.of(x, key).normal(x.shape[1:], "benign noise"))


def blur(x: Tensor, sigma: float) -> Tensor:
    return to_8_bit(gaussian_blur(x, sigma))


def brightness(x: Tensor, factor: float) -> Tensor:
    return to_8_bit(x * factor)
