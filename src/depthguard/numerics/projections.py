"""K random directions in d dimensions, dense or structured.

Dense directions cost K × d multiplications. Structured ones flip the vector's signs, view it as a matrix, and
multiply that by random orthonormal vectors on each side, for about (K + d) × √d. The right side holds up to
four whole bases, which share the work of the left. Fresh rounds repeat this until there are K outputs.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# Up to this many dimensions, one dense product is quicker than two small ones.
_DENSE_UP_TO = 128
_MOST_BASES = 4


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
        columns = 8 * max(math.ceil(math.sqrt(dimensions) / 16), 2)
        rows = math.ceil(dimensions / columns)
        rounds = math.ceil(count / (_MOST_BASES * rows * columns))
        kept_rows = min(rows, math.ceil(math.sqrt(count)))
        kept_columns = math.ceil(count / (rounds * kept_rows))
        signs = torch.randint(2, (rounds, rows, columns), generator=rng, dtype=torch.int8) * 2 - 1
        left = _orthonormal(rounds, rows, kept_rows, rng).mT.contiguous()
        sizes = [min(columns, kept_columns - start) for start in range(0, kept_columns, columns)]
        right = torch.cat([_orthonormal(rounds, columns, size, rng) for size in sizes], 2).contiguous()
        return cls(count, None, signs.to(device), left.to(device), right.to(device))

    def __call__(self, z: Tensor) -> Tensor:
        """N × anything with d values in all, to N × K."""
        # Channels last, which is how convolutions on the CPU leave them.
        z = (z.permute(0, 2, 3, 1) if z.ndim == 4 else z).flatten(1)
        if self.dense is not None:
            return z @ self.dense
        assert self.signs is not None and self.left is not None and self.right is not None
        _, rows, columns = self.signs.shape
        if padding := rows * columns - z.shape[1]:
            z = F.pad(z, (0, padding))
        grid = z.reshape(-1, rows, columns)
        rounds = [
            (left.expand(len(z), -1, -1).bmm(grid * signs.float()) @ right).flatten(1)
            for signs, left, right in zip(self.signs, self.left, self.right, strict=True)
        ]
        return (torch.cat(rounds, 1) if len(rounds) > 1 else rounds[0])[:, : self.count]


def _orthonormal(rounds: int, length: int, count: int, rng: torch.Generator) -> Tensor:
    q, r = torch.linalg.qr(torch.randn(rounds, length, count, generator=rng))
    return q * r.diagonal(dim1=1, dim2=2).sign()[:, None]
