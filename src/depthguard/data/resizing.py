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
    (height, width), resample = preprocessing.size, Image.Resampling[preprocessing.interpolation.upper()]
    if preprocessing.crop is None:
        return picture.resize((width, height), resample)
    scale = min(picture.width / width, picture.height / height) * preprocessing.crop
    left, top = max(picture.width - width * scale, 0) / 2, max(picture.height - height * scale, 0) / 2
    return picture.resize((width, height), resample, (left, top, picture.width - left, picture.height - top))


def resize(x: Tensor, preprocessing: Preprocessing) -> Tensor:
    assert preprocessing.size is not None
    planes = x.mul(255).round().to(torch.uint8).flatten(0, 1).cpu().numpy()
    fitted = np.array([np.asarray(fit_picture(Image.fromarray(plane), preprocessing)) for plane in planes])
    return (torch.from_numpy(fitted).view(*x.shape[:2], *preprocessing.size) / 255).to(x.device)
