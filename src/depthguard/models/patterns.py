"""A model's logits on a few test patterns. They tell models apart where the weights cannot be read."""

import torch
from torch import Tensor

from depthguard.models.classifier import Classifier
from depthguard.models.preprocessing import Shape
from depthguard.numerics.noise import Noise

# Guard files hold the logits of these images, so the images must never change.
_CELLS = (2, 4, 8, 32)  # along each side, for each image

# As shares of the range of the logits. Another device or runtime rounds differently.
_TOLERANCE = 0.02
_TOLERANCE_IN_16_BITS = 0.1
_STRICT_TOLERANCE = 1e-4  # what the order of a sum changes in float32, and any training exceeds


def pattern_images(shape: Shape) -> Tensor:
    """Grids of random colours, from coarse to fine."""
    channels, height, width = shape
    noise = Noise(torch.tensor([0]))

    images = []
    for cells in _CELLS:
        (colours,) = noise.uniform((channels, cells, cells), "probe", cells)
        rows = torch.arange(height) * cells // height
        columns = torch.arange(width) * cells // width
        images.append(colours[:, rows[:, None], columns])

    return torch.stack(images).mul(255).round() / 255


def pattern_logits(classifier: Classifier) -> Tensor:
    """For a classifier whose input shape is settled."""
    images = pattern_images(classifier.preprocessing.shape)
    return classifier.run_itself(images.to(classifier.device), {})[0].cpu()


def answers_alike(classifier: Classifier, expected: Tensor, *, strictly: bool = False) -> bool:
    """Whether the classifier gives these logits on the patterns, up to rounding."""
    logits = pattern_logits(classifier)
    if logits.shape != expected.shape:
        return False

    share = _TOLERANCE_IN_16_BITS if classifier.backend.is_coarse else _TOLERANCE
    if strictly:
        share = _STRICT_TOLERANCE
    tolerance = share * float(expected.max() - expected.min())

    return torch.allclose(logits, expected, rtol=1e-5, atol=tolerance)
