"""Measuring the signals of the examples, a batch at a time, so that only the signals are held in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from depthguard.cache import Cache, Work, digest
from depthguard.detectors.base import FitContext
from depthguard.detectors.fusion.examples import Batch
from depthguard.detectors.fusion.signals import Signals
from depthguard.numerics.norms import from_levels, to_8_bit
from depthguard.progress import silently, track

STAGE = "Making and measuring examples"
MARKS = ("marked as attacks", "marked honest")  # the kinds of batch that come from feedback


@dataclass(frozen=True)
class Rows:
    kind: str  # that of the batch
    values: Tensor  # images × signals
    sources: Tensor
    resembles: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Evidence:
    widths: dict[str, int]  # of each group of signals, in the order of the columns
    parts: list[Rows]

    @property
    def values(self) -> Tensor:
        return torch.cat([part.values for part in self.parts])

    @property
    def are_attacks(self) -> Tensor:
        return ~self.of_kind("clean", "honest", "marked honest")

    def of_kind(self, *kinds: str) -> Tensor:
        """Which rows are of these kinds."""
        return torch.cat([torch.full((len(part.values),), part.kind in kinds) for part in self.parts])

    def of_first_groups(self, count: int) -> "Evidence":
        widths = dict(list(self.widths.items())[:count])
        width = sum(widths.values())

        return Evidence(widths, [replace(part, values=part.values[:, :width]) for part in self.parts])


def gather(context: FitContext, signals: Signals, batches: Sequence[Batch], cache: Cache) -> Evidence:
    """A batch is kept with each group's signals, so a fit with other groups measures only those."""
    keys = {group.name: digest(group) for group in signals.groups}
    device = context.classifier.device

    parts = []
    for batch in track(batches, STAGE, len(batches)):
        # The user's attacks and marks are not among what the cache is keyed by.
        kept = Cache(None) if batch.kind in ("given", *MARKS) else cache
        work = kept.read(batch.name) or _make(batch)
        if not work:
            continue

        resembles = frozenset(work["resembles"])
        if batch.kind != "given" and resembles & context.withheld:
            continue

        missing = [group for group in signals.groups if keys[group.name] not in work]
        if missing and len(work["x"]):
            measured = _measure(context, Signals(signals.basis, missing), work["x"])
            work |= {keys[name]: values for name, values in measured.items()}
        if missing:
            kept.write(batch.name, work)

        if len(work["x"]):
            widths = {name: work[key].shape[1] for name, key in keys.items()}
            values = torch.cat([work[key].to(device) for key in keys.values()], 1)
            parts.append(Rows(batch.kind, values, work["sources"].cpu(), resembles))

    return Evidence(widths, parts)


def _make(batch: Batch) -> Work:
    with silently():
        examples = batch.make()
    if examples is None:
        return {}

    # Bytes take less room, but the user's own images, and what their preprocessing gives, may be finer.
    is_8_bit = torch.equal(to_8_bit(examples.x), examples.x)
    x = examples.x.mul(255).round().to(torch.uint8) if is_8_bit else examples.x

    return {"x": x, "sources": examples.sources, "resembles": sorted(examples.resembles)}


def _measure(context: FitContext, signals: Signals, x: Tensor) -> dict[str, Tensor]:
    classifier = context.classifier

    found = []
    for part in x.split(context.profile.batch_size):
        part = part.to(classifier.device, copy=True)
        found.append(signals(classifier, part if part.is_floating_point() else from_levels(part.float())))

    return {name: torch.cat([groups[name] for groups in found]) for name in found[0]}
