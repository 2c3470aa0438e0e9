"""A random number generator for plain choices and for tensors, which leaves the global ones alone."""

import math
import random
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

from depthguard.numerics.noise import derive_key

T = TypeVar("T")


class Rng(random.Random):
    """The same ``key`` gives the same choices. Tensors are drawn on the device, and differ with it."""

    def __init__(self, key: tuple[object, ...], device: torch.device | str = "cpu") -> None:
        super().__init__(derive_key(*key))
        self._tensors = torch.Generator(device).manual_seed(derive_key(*key))

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def weighted(self, weights: Mapping[T, float]) -> T:
        return self.choices(list(weights), list(weights.values()))[0]

    def log_uniform(self, low: float, high: float) -> float:
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def count(self, low: float, high: float) -> int:
        """A whole number from 1 up, with every order of magnitude as likely as the next."""
        return max(round(self.log_uniform(low, max(high, low))), 1)

    def rand(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._tensors, device=self._tensors.device)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._tensors, device=self._tensors.device)
