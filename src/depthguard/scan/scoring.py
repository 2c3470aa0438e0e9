"""Items to rows, in order and in constant memory."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice

import torch
from torch import Tensor

from depthguard.data.files import THREADS
from depthguard.data.reading import readings_of
from depthguard.errors import DepthguardError
from depthguard.guard.guard import Guard, fitted
from depthguard.guard.rows import Row
from depthguard.guard.verdicts import Verdicts, join, merge_readings
from depthguard.models.preprocessing import Preprocessing
from depthguard.monitor.signatures import Signatures, Signer
from depthguard.scan.listing import Item

_SMALLEST_BATCH = 16


@dataclass(frozen=True)
class Scanned(Row):
    """With what a scan needs of a row, and does not write."""

    version: int = field(default=0, compare=False)  # the item's
    signatures: Signatures | None = field(
        default=None, compare=False
    )  # for the monitor: one for each reading


@dataclass(frozen=True)
class _Decoded:
    """An item's readings, or else an error. Those of a long file are an iterator, and not yet decoded."""

    item: Item
    readings: Iterable[Tensor] | None = None
    error: str | None = None
    signatures: Signatures | None = None


def scan_items(
    guard: Guard, items: Iterable[Item], explain: bool = False, signer: Signer | None = None
) -> Iterator[Scanned]:
    """A row for each item. Threads decode the next batch while the guard scores this one."""
    preprocessing = fitted(guard).classifier.preprocessing
    batch_size = max(guard.classifier.profile(preprocessing.shape).batch_size, _SMALLEST_BATCH)

    remaining = iter(items)
    pending: deque[Future[_Decoded]] = deque()
    pool = ThreadPoolExecutor(THREADS)
    try:
        while True:
            for item in islice(remaining, 2 * batch_size - len(pending)):
                pending.append(pool.submit(_decode, item, preprocessing, signer))
            if not pending:
                return

            batch = [pending.popleft().result() for _ in range(min(batch_size, len(pending)))]
            yield from _score_batch(guard, batch, explain)
    finally:
        pool.shutdown(cancel_futures=True)


def signal_names(guard: Guard) -> tuple[str, ...]:
    """The groups of signals that explain this guard's scores."""
    shape = fitted(guard).classifier.preprocessing.shape
    grey_image = torch.full((1, *shape), 0.5)

    return tuple(guard.check(grey_image, explain=True).signals)


def sign_item(guard: Guard, item: Item, signer: Signer) -> Signatures | None:
    """What ``scan_items`` would put in its row. None if it cannot be read."""
    return _decode(item, fitted(guard).classifier.preprocessing, signer).signatures


def _decode(item: Item, preprocessing: Preprocessing, signer: Signer | None) -> _Decoded:
    if item.error is not None:
        return _Decoded(item, error=item.error)

    source = item.path if item.pixels is None else item.pixels
    read = partial(readings_of, source, preprocessing, name="the file")
    try:
        readings = read()
        if signer is None:
            return _Decoded(item, readings)

        # One at a time, so that no batch's rounding can change a signature.
        to_sign = readings if isinstance(readings, list) else read()
        signatures = Signatures.join([signer.sign(reading[None]) for reading in to_sign])
        return _Decoded(item, readings, signatures=signatures)
    except DepthguardError as error:
        return _Decoded(item, error=str(error))


def _score_batch(guard: Guard, batch: Sequence[_Decoded], explain: bool) -> Iterator[Scanned]:
    held = [decoded.readings for decoded in batch if isinstance(decoded.readings, list)]
    if held:
        x = torch.stack(list(chain.from_iterable(held)))
        verdicts = merge_readings(guard.check(x, explain=explain), list(map(len, held)))

    index = 0
    for decoded in batch:
        if decoded.readings is None:
            yield Scanned(input=decoded.item.name, error=decoded.error)
        elif isinstance(decoded.readings, list):
            yield _row(decoded, verdicts, index)
            index += 1
        else:
            yield _score_long_file(guard, decoded, iter(decoded.readings), explain)


def _score_long_file(guard: Guard, decoded: _Decoded, readings: Iterator[Tensor], explain: bool) -> Scanned:
    batches = []
    while True:
        try:
            batch = list(islice(readings, _SMALLEST_BATCH))
        except DepthguardError as error:
            return Scanned(input=decoded.item.name, error=str(error))
        if not batch:
            break
        batches.append(guard.check(torch.stack(batch), explain=explain))

    verdicts = join(batches)
    return _row(decoded, merge_readings(verdicts, [len(verdicts)]), 0)


def _row(decoded: _Decoded, verdicts: Verdicts, index: int) -> Scanned:
    item = decoded.item

    return Scanned.of(
        verdicts,
        index,
        input=item.name,
        client=item.client,
        version=item.version,
        signatures=decoded.signatures,
    )
