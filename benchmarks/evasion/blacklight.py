"""Blacklight (Li et al. 2022), the baseline: queries match if they share enough hashes of their pixels.

The pixels are salted and quantised, every window of them is hashed, and the highest hashes are the image's
fingerprint. A query is marked if an earlier one shares more than half of its fingerprint. No mark stays.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from depthguard.monitor.basis import Basis
from depthguard.monitor.history import Id
from depthguard.monitor.marks import LINKS, Marks
from depthguard.monitor.signatures import Signatures
from depthguard.numerics.noise import derive_key

STEP = 50  # of the quantisation, in 8-bit levels
HASHES = 50
MATCH = 25

_SMALL_WINDOW = 20
_LARGE_WINDOW = 50
_LARGEST_SMALL_IMAGE = 64 * 64


@dataclass(frozen=True)
class Fingerprinter:
    key: int

    def sign(self, x: Tensor) -> Signatures:
        """The digests are not used: Blacklight marks exact repeats too."""
        levels = x.detach().mul(255).round().to("cpu", torch.int64).permute(0, 2, 3, 1).flatten(1).numpy()
        is_small = x.shape[2] * x.shape[3] <= _LARGEST_SMALL_IMAGE
        window = min(_SMALL_WINDOW if is_small else _LARGE_WINDOW, levels.shape[1])

        random = np.random.default_rng(self.key)
        salt = random.uniform(0, 255, levels.shape[1])
        # A random linear hash stands in for SHA-3. It is as good against an attacker without the key.
        weights = random.integers(0, 2**64, window, np.uint64)

        fingerprints = np.zeros((len(x), HASHES), np.uint64)
        for row, pixels in enumerate(levels):
            quantised = np.round((pixels + salt) % 255 / STEP).astype(np.uint64)
            highest = np.unique(np.correlate(quantised, weights))[-HASHES:]
            fingerprints[row, : len(highest)] = highest

        return Signatures(fingerprints, np.zeros(len(x), np.int64))


class Blacklight:
    """It takes the place of a ``History``. As in the paper, it ignores clients, and forgets nothing."""

    def __init__(self, basis: Basis) -> None:
        self.signer = Fingerprinter(derive_key("blacklight", basis.key))
        self._queries_with: defaultdict[int, list[int]] = defaultdict(list)
        self._seen = 0

    def adopt(self, basis: Basis) -> None:
        """Nothing here depends on the guard."""

    def observe(
        self,
        signatures: Signatures,
        p_values: np.ndarray,
        clients: Sequence[Id] | None = None,
        now: float | None = None,
        tenants: Sequence[Id] | None = None,
        counts: Sequence[int] | np.ndarray | None = None,
    ) -> Marks:
        """Only the first reading of each image counts, and each image is a cluster of its own."""
        probing = np.zeros(len(p_values), bool)
        clusters = self._seen + 1 + np.arange(len(p_values))
        firsts = signatures if counts is None else signatures[np.cumsum(counts) - counts]

        for image, fingerprint in enumerate(firsts.bits):
            self._seen += 1

            shared: Counter[int] = Counter()
            for value in fingerprint[fingerprint > 0].tolist():
                shared.update(self._queries_with[value])
                self._queries_with[value].append(self._seen)

            probing[image] = max(shared.values(), default=0) > MATCH

        return Marks(probing, np.where(probing, LINKS, "").astype(object), clusters, np.zeros_like(clusters))
