"""Making an attack survive what happens to a file on its way to the model (Athalye et al. 2018).

The attack is not changed. It is handed a model that sees random views of each image, and averages their
logits. Every image meets the same series of views, which the seed sets, so its batch makes no difference.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.attacks.jpeg import compress
from depthguard.attacks.problem import Problem
from depthguard.models.classifier import Classifier
from depthguard.models.linear_resize import locate
from depthguard.numerics.filters import gaussian_blur, random_warp
from depthguard.numerics.noise import Noise, derive_key
from depthguard.specs import Count, Reader

CHANGES = ("jitter", "warp", "jpeg", "resize")

Changes = Annotated[
    tuple[str, ...],
    Reader(
        "some of jitter, warp, jpeg and resize, joined by +",
        lambda text: tuple(sorted({name.strip() for name in text.lower().split("+")})),
        lambda names: set(names) <= set(CHANGES),
    ),
]

_PLAIN_EVERY = 5  # one view in this many is the image itself, which must fool the model too
_CHECKED_VIEWS = 20


@dataclass(frozen=True)
class Survival:
    """What an attack must survive, and how many views of an image each of its steps averages."""

    changes: tuple[str, ...]
    views: int


def survival_options(*, survive: Changes, views: Count = _PLAIN_EVERY) -> Survival:
    """The options that the framework adds to every gradient attack."""
    return Survival(survive, views)


@dataclass
class ViewedModel:
    """The mean of a model's logits over several views of each image."""

    model: Callable[[Tensor], Tensor]
    classifier: Classifier  # the victim, whose resizing the views copy
    survival: Survival
    seed: int
    # Whether each call takes new views. A search for the boundary needs one that stays where it is.
    renews: bool
    views_taken: int = 0

    def __call__(self, x: Tensor) -> Tensor:
        numbers = range(self.views_taken, self.views_taken + self.survival.views)
        if self.renews:
            self.views_taken += self.survival.views

        logits = self.model(torch.cat([self.view(x, number) for number in numbers]))
        return logits.unflatten(0, (len(numbers), len(x))).mean(0)

    def always_fooled(self, problem: Problem, candidate: Tensor) -> Tensor:
        """Which rows fool the model in every one of many views, of which the attack saw only a few."""
        fooled = torch.ones_like(problem.y, dtype=torch.bool)
        for number in range(max(_CHECKED_VIEWS, self.survival.views)):
            if number % _PLAIN_EVERY or not number:
                fooled &= problem.shortfall(self.model(self.view(candidate, number))) < 0
        return fooled

    def view(self, x: Tensor, number: int) -> Tensor:
        if number % _PLAIN_EVERY == 0:
            return x

        noise = Noise(torch.tensor([derive_key(self.seed, "view", number)]))
        if "jitter" in self.survival.changes:
            x = _jitter(x, *noise.uniform((4,), "jitter")[0].tolist())
        if "warp" in self.survival.changes:
            x = random_warp(x, noise.uniform((5,), "warp").expand(len(x), -1))
        if "jpeg" in self.survival.changes:
            x = compress(x, 60 + int(noise.integers(36, (), "quality")))
        if "resize" in self.survival.changes:
            factor = 0.75 * (2 / 0.75) ** float(noise.uniform((), "factor"))
            x = _resize(x, factor, self._kept_share(x))
        return x

    def _kept_share(self, x: Tensor) -> float:
        """Of each side of a file with the model's proportions. A view of a file is cropped later."""
        preprocessing = self.classifier.preprocessing
        if preprocessing.resize is None or x.shape[2:] != preprocessing.size:
            return 1.0

        channels, height, width = x.shape[1:]
        down, _ = locate(preprocessing.for_shape((channels, height, width)), (2 * height, 2 * width))
        return down.share


def _jitter(x: Tensor, down: float, across: float, mirror: float, blur: float) -> Tensor:
    """A shift of up to a sixteenth of the shorter side, and half of the time each, a mirror and a blur.

    The four numbers are uniform draws.
    """
    height, width = x.shape[2:]
    reach = math.ceil(min(height, width) / 16)
    top = int(down * (2 * reach + 1))
    left = int(across * (2 * reach + 1))
    x = F.pad(x, (reach,) * 4, "replicate")[..., top : top + height, left : left + width]

    if mirror < 0.5:
        x = x.flip(3)
    if blur < 0.5:
        x = gaussian_blur(x, sigma=0.3 + blur)
    return x


def _resize(x: Tensor, factor: float, crop: float) -> Tensor:
    """The image stored at ``factor`` times its size, and then cropped and resized as the model's input is."""
    size = x.shape[2:]
    height = max(round(size[0] * factor), 1)
    width = max(round(size[1] * factor), 1)
    stored = F.interpolate(x, (height, width), mode="bilinear", antialias=True)

    border = max(1 - crop, 0) / 2
    top = round(border * (height - 1))
    left = round(border * (width - 1))
    kept = stored[..., top : height - top, left : width - left]
    return F.interpolate(kept, size, mode="bilinear", antialias=True)
