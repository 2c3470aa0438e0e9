"""What goes into the log for each answer: a line for each verdict, and the images that deserve a look."""

import hashlib
import random
import threading
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import torch

from depthguard.data.batch import Batch, Input
from depthguard.data.log_files import STRIP_IMAGES
from depthguard.guard.fitted import FittedGuard
from depthguard.guard.verdicts import judge
from depthguard.monitor.marks import LINKS
from depthguard.pipeline.check import Checked
from depthguard.pipeline.kept_files import Kept
from depthguard.pipeline.log import VerdictLog
from depthguard.pipeline.rows import Row

_COLUMNS = (
    *("time", "request_id", "client", "address", "index", "input", "sha256"),
    *("label", "class_name", "score", "p_value", "flagged", "fpr", "guard"),
    *("disputed", "dispute_p_value", "second_label", "second_class_name", "sampled"),
)
_MONITOR_COLUMNS = ("tenant", "monitored", "probing", "marked_by", "cluster")

_LONGEST_TEXT = 256  # characters of what a sender chose
_MOST_STRIPS = 4096  # whose images are counted
_SAMPLED = 0.02  # of the images that pass, so that misses can be reviewed

Flagged = tuple[Row, np.ndarray]  # with its most suspicious reading


class Recorder:
    """Threads may share it. Without ``originals``, it keeps only what the model saw."""

    def __init__(self, log: VerdictLog, *, has_monitor: bool, originals: bool) -> None:
        self.log = log

        self._columns = _COLUMNS + _MONITOR_COLUMNS if has_monitor else _COLUMNS
        self._keeps_originals = originals
        self._chance = random.SystemRandom()
        self._strips: dict[
            object, set[str | None]
        ] = {}  # the hashes kept of each probe; the last seen is last
        self._counting = threading.Lock()

    def record(self, guard: FittedGuard, checksum: str | None, checked: Checked) -> None:
        batch = checked.batch
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        may_be_png = guard.classifier.preprocessing.keeps_sized_files

        for image, (one, row) in enumerate(zip(batch.inputs, checked.rows, strict=True)):
            is_in_a_strip = self._joins_a_strip(row)
            is_sampled = not (row.flagged or row.disputed or row.probing) and self._chance.random() < _SAMPLED

            row = replace(_shortened(row), time=now, guard=checksum, sampled=is_sampled)
            self.log.add_line(row.cells(self._columns))

            first = int(batch.firsts[image])
            if row.flagged:
                reason, reading = "flagged", checked.worst[image]
            elif is_in_a_strip and checked.marks is not None:
                reason, reading = "flagged", first + checked.marks.reading[image]
            elif row.disputed or is_sampled:
                reason, reading = "disputed" if row.disputed else "passed", first
            else:
                continue

            kept = Kept(str(row.sha256), reason, row.client)
            self.log.add_image(kept, batch.pixels[reading].cpu().numpy().copy(), may_be_png=may_be_png)
            if self._keeps_originals and isinstance(one.file, bytes):
                self.log.add_upload(kept, one.file, row.input or "")

    def explain(self, guard: FittedGuard, checksum: str | None, flagged: Sequence[Flagged]) -> None:
        """Add the signals of flagged images. That takes a second check."""
        x = torch.from_numpy(np.stack([reading for _, reading in flagged]))
        signals = judge(guard, x, guard.record.fpr, explain=True).signals

        for image, (row, _) in enumerate(flagged):
            values = {name: float(np.nan_to_num(column[image])) for name, column in signals.items()}
            kept = Kept(str(row.sha256), "flagged", _shortened(row).client)
            self.log.add_signals(kept, {"guard": checksum, "signals": values})

    def _joins_a_strip(self, row: Row) -> bool:
        """Only a probe's first images are kept, so that its thousands push no flagged image out."""
        if not row.probing:
            return False

        probe = row.cluster if row.marked_by == LINKS else (row.tenant, row.client)
        with self._counting:
            kept = self._strips.pop(probe, set())
            self._strips[probe] = kept
            if len(self._strips) > _MOST_STRIPS:
                del self._strips[next(iter(self._strips))]

            if len(kept) == STRIP_IMAGES or row.sha256 in kept:
                return False

            kept.add(row.sha256)
            return True


def with_digests(batch: Batch) -> Batch:
    """For the log: each input with its file's bytes, and the SHA-256 of those, or else of its pixels."""

    def hashed(one: Input, first: int) -> Input:
        file = one.file.read_bytes() if isinstance(one.file, Path) else one.file
        content = file or batch.pixels[first].cpu().numpy().tobytes()

        return replace(one, file=file, sha256=hashlib.sha256(content).hexdigest())

    return replace(batch, inputs=list(map(hashed, batch.inputs, batch.firsts.tolist())))


def flagged_in(checked: Checked, images: slice = slice(None)) -> list[Flagged]:
    found = zip(checked.rows[images], checked.worst[images], strict=True)

    return [(row, checked.batch.pixels[worst].cpu().numpy().copy()) for row, worst in found if row.flagged]


def _shortened(row: Row) -> Row:
    texts = {column: row.cell(column) for column in ("input", "client", "tenant", "address", "request_id")}
    cut = {column: text and text[:_LONGEST_TEXT] for column, text in texts.items()}

    return replace(row, **cut | {"client": cut["client"] or cut["address"]})
