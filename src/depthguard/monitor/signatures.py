"""The stateless half of the monitor: from pixels to keyed signatures.

An attacker can search on a turned or zoomed copy, and then send the real image once. So each query is also
signed in one keyed disguise, which is remembered if its cluster is marked. A search of a hundred queries
then covers most disguises, and the real image is one of them.
"""

import hmac
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.numerics.phases import grey_thumbnails, signature_bits

DISGUISED = 2  # the view that follows the two of `signature_bits`

_LARGEST_ANGLE = math.radians(25)
_LARGEST_ZOOM = 1.35
_DRAW_BITS = 16


@dataclass(frozen=True)
class Signatures:
    """One row for each image, or for each reading of one."""

    bits: np.ndarray  # images × views × words
    digests: np.ndarray  # equal for exact repeats

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        bits = np.concatenate([part.bits for part in parts])
        digests = np.concatenate([part.digests for part in parts])

        return cls(bits, digests)

    def __len__(self) -> int:
        return len(self.digests)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self.bits[rows], self.digests[rows])


@dataclass(frozen=True)
class Signer:
    key: int = field(repr=False)

    def sign(self, x: Tensor) -> Signatures:
        """``x`` is float N×C×H×W in [0, 1], as the model sees it. No row depends on another."""
        pixels = x.detach().to("cpu", torch.float32).contiguous()
        digests = np.array([self._digest(image) for image in pixels.numpy()], np.int64)

        thumbnails = grey_thumbnails(pixels)
        both = signature_bits(torch.cat([thumbnails, disguised(thumbnails, digests)]), self.key)
        plain, in_disguise = np.split(both, 2)

        return Signatures(np.concatenate([plain, in_disguise[:, :1]], 1), digests)

    def _digest(self, image: np.ndarray) -> int:
        """Cryptographic, and of the unrounded pixels, so that no probe can pass for a repeat."""
        digest = hmac.digest(str(self.key).encode(), image.data, "sha256")
        return int.from_bytes(digest[:8]) >> 1


def disguised(thumbnails: Tensor, digests: np.ndarray) -> Tensor:
    """Each of the ``grey_thumbnails``, in the disguise that its digest picks."""
    angle = _LARGEST_ANGLE * _draw(digests)
    zoom = _LARGEST_ZOOM ** _draw(digests >> _DRAW_BITS)

    cos = zoom * np.cos(angle)
    sin = zoom * np.sin(angle)
    zero = np.zeros_like(cos)
    matrices = torch.from_numpy(np.stack([cos, -sin, zero, sin, cos, zero], 1)).view(-1, 2, 3)

    grid = F.affine_grid(matrices, list(thumbnails.shape), align_corners=False)
    return F.grid_sample(thumbnails, grid, padding_mode="border", align_corners=False)


def _draw(digests: np.ndarray) -> np.ndarray:
    """Numbers from −1 to 1, from the lowest bits."""
    return digests % 2**_DRAW_BITS / 2 ** (_DRAW_BITS - 1) - 1
