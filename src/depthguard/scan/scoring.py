"""Items to rows, in order and in constant memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch

from depthguard.api.guard import Guard, fitted
from depthguard.data.batch import Batch
from depthguard.data.reading import read_files
from depthguard.monitor.signatures import Signatures, Signer
from depthguard.pipeline.check import check
from depthguard.pipeline.rows import Row
from depthguard.scan.listing import Item


@dataclass(frozen=True)
class Scanned(Row):
    # Of each reading. The monitor sees the rows in order, wherever they were scored.
    signatures: Signatures | None = field(default=None, compare=False)


def scan_items(
    guard: Guard, items: Iterable[Item], explain: bool = False, signer: Signer | None = None
) -> Iterator[Scanned]:
    parts = fitted(guard)

    for batch in read_files(items, parts.classifier, fails_alone=True):
        rows = check(parts, batch, guard.fpr, explain=explain).rows
        for row, signatures in zip(rows, signed(batch, signer), strict=True):
            yield Scanned(**vars(row), signatures=signatures)


def signed(batch: Batch, signer: Signer | None) -> Iterator[Signatures | None]:
    """For each input. A reading at a time, so that no batch's rounding can change a signature."""
    for readings in batch.pixels.split([one.n_readings for one in batch.inputs]):
        yield Signatures.join(list(map(signer.sign, readings.split(1)))) if signer and len(readings) else None


def signal_names(guard: Guard) -> tuple[str, ...]:
    """The groups of signals that explain this guard's scores."""
    shape = fitted(guard).classifier.preprocessing.shape
    grey_image = torch.full((1, *shape), 0.5)

    return tuple(guard.check(grey_image, explain=True).signals)
