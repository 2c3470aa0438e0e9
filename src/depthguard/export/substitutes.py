"""Other forms of the few functions that cannot be traced, that ONNX lacks, or that its runtime is slow at.

The detectors themselves are traced as they are. Each form here gives the values of the one that it replaces.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from depthguard.detectors.fusion.groups.views import logits_in_batches
from depthguard.detectors.fusion.stages import rows_in_doubt
from depthguard.models.classifier import Classifier
from depthguard.numerics.halfspaces import Halfspaces, sum_steps
from depthguard.numerics.projections import multiply_grids


class Substitutes(TorchFunctionMode):
    """Within this context, and in this thread only, the other forms are called."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return SUBSTITUTES.get(function, function)(*args, **kwargs or {})


def _sum_steps(projected: Tensor, halfspaces: Halfspaces) -> Tensor:
    is_right = (projected >= halfspaces.cuts[:, None]).float()
    return (halfspaces.steps[:, None] @ is_right.mT)[:, 0].T


def _multiply_grids(left: Tensor, grids: Tensor, right: Tensor) -> Tensor:
    return left @ grids @ right


def _logits_at_once(x: Tensor, classifier: Classifier) -> Tensor:
    return classifier(x)


def _all_rows(is_in_doubt: Tensor) -> slice:
    return slice(None)


def _bucketize(values: Tensor, boundaries: Tensor) -> Tensor:
    return (values[..., None] > boundaries).sum(-1)


def _copysign(values: Tensor, signs: Tensor) -> Tensor:
    """It takes −0 for 0."""
    return values.abs() * (1 - 2 * (signs < 0).float())


def _column_stack(parts: Sequence[Tensor]) -> Tensor:
    """The exporter's own form loops over a sequence."""
    return torch.cat([part[:, None] if part.ndim == 1 else part for part in parts], 1)


def _grid_sample(x: Tensor, grid: Tensor, **options: Any) -> Tensor:
    """Bilinear, for one image and a padding that repeats its pixels.

    The runtime's operator works out each position again for every channel. Here, sampling the pixels' own
    coordinates gives the positions, once, and all the channels of a pixel then move together.
    """
    _, channels, height, width = x.shape
    coordinates = torch.stack(torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij"))
    rows, columns = F.grid_sample(coordinates[None].float(), grid, **options).view(2, -1)

    pixels = x.reshape(channels, height * width).T
    terms = []
    for row, row_weight in _neighbours(rows, height):
        for column, column_weight in _neighbours(columns, width):
            terms.append(pixels.index_select(0, row * width + column) * (row_weight * column_weight)[:, None])

    return reduce(torch.add, terms).T.reshape(1, channels, *grid.shape[1:3])


def _neighbours(positions: Tensor, length: int) -> list[tuple[Tensor, Tensor]]:
    """The whole positions on either side, each with its weight."""
    before = positions.floor()
    after = (before + 1).clamp_max(length - 1)
    share = positions - before

    return [(before.long(), 1 - share), (after.long(), share)]


def _adaptive_pool(
    pool: Callable[..., Tensor], x: Tensor, size: int | tuple[int, int], return_indices: bool = False
) -> Tensor:
    """Plain pooling if the windows are alike and evenly spaced, and else a row or a column at a time."""
    assert not return_indices
    counts = (size, size) if isinstance(size, int) else size
    rows = _windows(x.shape[2], counts[0])
    columns = _windows(x.shape[3], counts[1])

    strides = (_stride(rows), _stride(columns))
    if all(strides):
        return pool(x, (len(rows[0]), len(columns[0])), strides)

    bands = torch.cat([pool(x[:, :, row.start : row.stop], (len(row), 1)) for row in rows], 2)
    return torch.cat([pool(bands[..., each.start : each.stop], (1, len(each))) for each in columns], 3)


def _windows(length: int, count: int) -> list[range]:
    """Those of adaptive pooling, along one side."""
    return [range(i * length // count, math.ceil((i + 1) * length / count)) for i in range(count)]


def _stride(windows: list[range]) -> int:
    """By how much each window is the one before it, moved on; or 0 if they are not so regular."""
    moves = set()
    for before, after in pairwise(windows):
        moves |= {after.start - before.start, after.stop - before.stop}

    return max(moves, default=1) if len(moves) <= 1 else 0


SUBSTITUTES: dict[Callable[..., Any], Callable[..., Any]] = {
    sum_steps: _sum_steps,
    multiply_grids: _multiply_grids,
    rows_in_doubt: _all_rows,
    logits_in_batches: _logits_at_once,
    torch.bucketize: _bucketize,
    Tensor.copysign: _copysign,
    torch.column_stack: _column_stack,
    F.grid_sample: _grid_sample,
    F.adaptive_avg_pool2d: partial(_adaptive_pool, F.avg_pool2d),
    F.adaptive_max_pool2d: partial(_adaptive_pool, F.max_pool2d),
}
