"""A linear classifier on frozen features, known in the field as a linear probe."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

_PENALTY = 0.05  # on the squared weights, for features of unit variance, beside the mean loss
_STEPS = 100


@dataclass
class LinearHead:
    weight: Tensor  # features × classes
    bias: Tensor

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, n_classes: int) -> Self:
        """Multinomial logistic regression. A class without images ends far under the others."""
        centre = features.mean(0)
        scale = features.std(0, correction=0) + 1e-6
        rows = (features - centre) / scale

        weight = rows.new_zeros(rows.shape[1], n_classes, requires_grad=True)
        bias = rows.new_zeros(n_classes, requires_grad=True)
        optimiser = torch.optim.LBFGS([weight, bias], max_iter=_STEPS, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimiser.zero_grad()
            value = F.cross_entropy(rows @ weight + bias, labels) + _PENALTY / 2 * weight.square().sum()
            value.backward()
            return value

        optimiser.step(loss)

        unscaled = weight.detach() / scale[:, None]
        return cls(unscaled, bias.detach() - centre @ unscaled)

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weight + self.bias
