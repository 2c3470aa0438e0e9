"""The signals of the examples. They are measured a batch at a time, so that no image is held for long."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from depthguard.cache import Cache, Work, digest
from depthguard.detectors.fusion.examples import Batch
from depthguard.detectors.fusion.setup import Setup
from depthguard.detectors.fusion.signals import Signals, measure
from depthguard.numerics.norms import from_levels, to_8_bit
from depthguard.progress import silently, track

STAGE = "Making and measuring examples"
FEEDBACK = ("marked as attacks", "marked honest")  # the kinds of batch that come from a reviewer


@dataclass(frozen=True)
class Rows:
    kind: str  # that of the batch
    values: Tensor  # images × signals
    sources: Tensor
    is_wrong: Tensor  # the model's answer
    resembles: frozenset[str] = frozenset()

    def __getitem__(self, rows: Tensor) -> Self:
        return replace(
            self, values=self.values[rows], sources=self.sources[rows], is_wrong=self.is_wrong[rows]
        )


@dataclass(frozen=True)
class TrainingSet:
    widths: dict[str, int]  # of each group of signals, in the order of the columns
    parts: list[Rows]

    @property
    def values(self) -> Tensor:
        return torch.cat([part.values for part in self.parts])

    @property
    def sources(self) -> Tensor:
        return torch.cat([part.sources for part in self.parts])

    @property
    def are_wrong(self) -> Tensor:
        return torch.cat([part.is_wrong for part in self.parts])

    @property
    def are_attacks(self) -> Tensor:
        return ~self.of_kind("clean", "honest", "marked honest")

    def of_kind(self, *kinds: str) -> Tensor:
        """Which rows are of these kinds."""
        return torch.cat([torch.full((len(part.values),), part.kind in kinds) for part in self.parts])

    def columns(self, group: str) -> range:
        """Empty for a group that was not measured."""
        names = list(self.widths)
        start = sum(self.widths[name] for name in names[: names.index(group)]) if group in names else 0

        return range(start, start + self.widths.get(group, 0))

    def of_first_groups(self, count: int) -> "TrainingSet":
        widths = dict(list(self.widths.items())[:count])
        width = sum(widths.values())

        return TrainingSet(widths, [replace(part, values=part.values[:, :width]) for part in self.parts])


def gather(setup: Setup, signals: Signals, batches: Sequence[Batch]) -> TrainingSet:
    """A batch is kept with each group's signals, so a fit with other groups measures only those."""
    keys = {group.name: digest([signals.basis, group]) for group in signals.groups}

    parts = []
    for batch in track(batches, STAGE, len(batches)):
        # The user's attacks and feedback are not among what the cache is keyed by.
        cache = Cache(None) if batch.kind in ("given", *FEEDBACK) else setup.cache
        work = cache.read(batch.name) or _make(batch)

        missing = [group for group in signals.groups if keys[group.name] not in work]
        if missing and len(work["x"]):
            work["labels"], measured = _measure(setup, Signals(signals.basis, missing), work["x"])
            work |= {keys[name]: values for name, values in measured.items()}
        if missing:
            cache.write(batch.name, work)

        if len(work["x"]):
            widths = {name: work[key].shape[1] for name, key in keys.items()}
            values = torch.cat([work[key].to(setup.model.device) for key in keys.values()], 1)
            parts += _rows(batch, work, values, setup.context.withheld)

    return TrainingSet(widths, [part for part in parts if len(part.values)])


def _make(batch: Batch) -> Work:
    with silently():
        made = batch.make()
    x = torch.cat([examples.x for examples in made])

    # Bytes take less room, but the user's own images, and what their preprocessing gives, may be finer.
    is_8_bit = torch.equal(to_8_bit(x), x)

    return {
        "x": x.mul(255).round().to(torch.uint8) if is_8_bit else x,
        "y": torch.cat([torch.full((len(one.x),), -1) if one.y is None else one.y for one in made]),
        "sources": torch.cat([examples.sources for examples in made]),
        "counts": [len(examples.x) for examples in made],
        "resembles": [sorted(examples.resembles) for examples in made],
    }


def _measure(setup: Setup, signals: Signals, x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The model's labels, and each group's signals."""
    # Gradients are signals too, and few bits would drown them.
    is_exact = any(group.needs_gradient for group in signals.groups)
    model = setup.context.classifier if is_exact else setup.model

    labels = []
    found = []
    for part in x.split(setup.context.profile.batch_size):
        part = part.to(model.device, copy=True)
        seen = signals.observe(model, part if part.is_floating_point() else from_levels(part.float()))
        labels.append(seen.label)
        found.append(measure(signals.groups, seen))

    return torch.cat(labels).cpu(), {name: torch.cat([groups[name] for groups in found]) for name in found[0]}


def _rows(batch: Batch, work: Work, values: Tensor, withheld: frozenset[str]) -> list[Rows]:
    every_row = Rows(batch.kind, values, work["sources"], work["labels"] != work["y"])

    parts = []
    for rows, families in zip(
        torch.arange(len(values)).split(work["counts"]), work["resembles"], strict=True
    ):
        part = replace(every_row[rows], resembles=frozenset(families))
        if batch.kind != "given" and part.resembles & withheld:
            continue

        if batch.kind == "edited":
            parts.append(replace(part[~part.is_wrong], kind="honest", resembles=frozenset()))
            part = part[part.is_wrong]
        parts.append(part)

    return parts
