"""K random directions in d dimensions, dense or structured.

Dense directions cost K × d multiplications. Structured ones flip the vector's signs, view it as a
matrix, and multiply that by a random orthogonal matrix on each side; fresh rounds repeat this until
there are K outputs. That costs about 2 × K × √d.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# Up to this many dimensions, one dense product is quicker than two small ones.
_DENSE_UP_TO = 128


@dataclass
class Projection:
    count: int
    dense: Tensor | None = None  # d × K
    signs: Tensor | None = None  # rounds × rows × columns, ±1
    left: Tensor | None = None  # rounds × kept rows × rows
    right: Tensor | None = None  # rounds × columns × kept columns

    @classmethod
    def draw(
        cls, dimensions: int, count: int, rng: torch.Generator, device: torch.device, *, dense: bool = False
    ) -> "Projection":
        if dense or dimensions <= _DENSE_UP_TO:
            directions = F.normalize(torch.randn(dimensions, count, generator=rng), dim=0)
            return cls(count, dense=directions.to(device))
        columns = 8 * math.ceil(math.sqrt(dimensions) / 8)
        rows = math.ceil(dimensions / columns)
        rounds = math.ceil(count / (rows * columns))
        kept_columns = min(columns, 8 * math.ceil(math.sqrt(count) / 8))
        kept_rows = math.ceil(count / (rounds * kept_columns))
        signs = torch.randint(2, (rounds, rows, columns), generator=rng, dtype=torch.int8) * 2 - 1
        left = _orthonormal(rounds, rows, kept_rows, rng).mT.contiguous()
        right = _orthonormal(rounds, columns, kept_columns, rng).contiguous()
        return cls(count, None, signs.to(device), left.to(device), right.to(device))

    def __call__(self, z: Tensor) -> Tensor:
        """N × anything with d values in all, to N × K."""
        z = z.flatten(1)
        if self.dense is not None:
            return z @ self.dense
        assert self.signs is not None and self.left is not None and self.right is not None
        (rounds, rows, columns), n = self.signs.shape, len(z)
        if padding := rows * columns - z.shape[1]:
            z = F.pad(z, (0, padding))
        # With the batch between rows and columns, each side is one large product for each round.
        grid = z.reshape(n, rows, columns).transpose(0, 1).contiguous() * self.signs[:, :, None].float()
        grid = self.left @ grid.view(rounds, rows, n * columns)
        grid = grid.view(rounds, -1, columns) @ self.right
        return grid.view(-1, n, grid.shape[-1]).transpose(0, 1).flatten(1)[:, : self.count]


def _orthonormal(rounds: int, length: int, count: int, rng: torch.Generator) -> Tensor:
    q, r = torch.linalg.qr(torch.randn(rounds, length, count, generator=rng))
    return q * r.diagonal(dim1=1, dim2=2).sign()[:, None]
