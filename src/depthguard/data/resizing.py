"""Bringing an image to the model's input size. Files and arrays take the same path, through 8 bits."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from depthguard.models.preprocessing import Preprocessing


def fit_picture(picture: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Resize and centre-crop, unless the picture already has the model's size."""
    if preprocessing.size is None or picture.size == preprocessing.size[::-1]:
        return picture
    if picture.mode in ("LA", "RGBA"):  # Pillow would weigh the other channels by the last
        return Image.merge(picture.mode, [fit_picture(band, preprocessing) for band in picture.split()])
    (height, width), resample = preprocessing.size, Image.Resampling[preprocessing.interpolation.upper()]
    return picture.resize((width, height), resample, preprocessing.window(*picture.size))


def resize(x: Tensor, preprocessing: Preprocessing) -> Tensor:
    assert preprocessing.size is not None
    planes = x.mul(255).round().to(torch.uint8).flatten(0, 1).cpu().numpy()
    fitted = np.array([np.asarray(fit_picture(Image.fromarray(plane), preprocessing)) for plane in planes])
    return (torch.from_numpy(fitted).view(*x.shape[:2], *preprocessing.size) / 255).to(x.device)
