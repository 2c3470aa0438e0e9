"""A small convolutional network on an image's patch coefficients, kept as plain weights.

One head tells what kind of change a tile has had. The other, if there is one, tells the image's class.
"""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.detectors.fusion.patches import FLOOR, PatchBasis

TILE = 32  # pixels on a side

# The outputs, kernel and stride of each convolution, and those whose outputs are pooled for the first head.
_CONVOLUTIONS = ((32, 1, 1), (32, 3, 1), (48, 3, 2), (48, 3, 1), (96, 3, 2))
_POOLED = (1, 3, 4)
_HIDDEN = 64


@dataclass
class PixelNetwork:
    # The convolutions, the two layers of the first head, and any layer of the second.
    weights: list[Tensor]
    biases: list[Tensor]

    @classmethod
    def draw(cls, components: int, kinds: int, n_classes: int, rng: torch.Generator) -> Self:
        """With ``n_classes`` 0, it has no second head."""
        shapes: list[tuple[int, ...]] = []
        inputs = 2 * components
        for outputs, kernel, _ in _CONVOLUTIONS:
            shapes.append((outputs, inputs, kernel, kernel))
            inputs = outputs

        pooled = 2 * sum(_CONVOLUTIONS[index][0] for index in _POOLED)
        shapes += [(_HIDDEN, pooled), (kinds, _HIDDEN)]
        if n_classes:
            shapes.append((n_classes, 4 * inputs))

        weights = [torch.randn(shape, generator=rng) for shape in shapes]
        weights = [weight / (3 * weight[0].numel()) ** 0.5 for weight in weights]

        return cls(weights, [torch.zeros(len(weight)) for weight in weights])

    def __call__(
        self,
        x: Tensor,
        basis: PatchBasis,
        coefficients: Tensor,
        norms: list[torch.nn.BatchNorm2d] | None = None,
        *,
        in_bfloat16: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Logits of the kind of change, N × tiles × kinds, and of the class. ``norms`` are for training."""
        tiles = tile_grid(x.shape[2], x.shape[3])

        # The faintest components tell the most, so each is read on a log scale of its own.
        whitened = coefficients * (basis.variances + FLOOR).rsqrt()[:, None, None]
        whitened = whitened.bfloat16() if in_bfloat16 else whitened
        magnitude = (10 * whitened.abs() + 1).log()
        z = torch.cat([magnitude.copysign(whitened), magnitude - 2], 1)

        pooled = []
        for index, (_, kernel, stride) in enumerate(_CONVOLUTIONS):
            bias = None if norms else self.biases[index].to(z.dtype)
            z = F.conv2d(z, self.weights[index].to(z.dtype), bias, stride, kernel // 2)
            z = (norms[index](z) if norms else z).relu_()
            if index in _POOLED:
                pooled += [F.adaptive_avg_pool2d(z, tiles), F.adaptive_max_pool2d(z, tiles)]

        hidden, kinds, *classes = list(zip(self.weights, self.biases, strict=True))[len(_CONVOLUTIONS) :]
        summary = torch.cat(pooled, 1).flatten(2).mT.to(x.dtype)
        changes = F.linear(F.linear(summary, *hidden).relu(), *kinds)
        if not classes:
            return changes, None

        return changes, F.linear(F.adaptive_avg_pool2d(z, 2).flatten(1).to(x.dtype), *classes[0])

    def batch_norms(self) -> list[torch.nn.BatchNorm2d]:
        return [
            torch.nn.BatchNorm2d(outputs, device=self.weights[0].device) for outputs, _, _ in _CONVOLUTIONS
        ]

    def absorb(self, norms: list[torch.nn.BatchNorm2d]) -> None:
        """End the training: fold each batch norm into its convolution."""
        self.weights = [weight.detach() for weight in self.weights]
        self.biases = [bias.detach() for bias in self.biases]

        for index, norm in enumerate(norms):
            assert norm.running_mean is not None and norm.running_var is not None
            gain = norm.weight.detach() * (norm.running_var + norm.eps).rsqrt()
            self.weights[index] = self.weights[index] * gain[:, None, None, None]
            self.biases[index] = norm.bias.detach() - gain * norm.running_mean


def tile_grid(height: int, width: int) -> tuple[int, int]:
    """An image of less than twice ``TILE`` on a side is one tile."""
    return max(height // TILE, 1), max(width // TILE, 1)
