"""What goes into the log for each answer: a line for each verdict, and the images that deserve a look."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import numpy as np

from depthguard.data.log_files import STRIP_IMAGES
from depthguard.guard.rows import Row
from depthguard.guard.verdicts import Verdicts, merge_readings, most_suspicious
from depthguard.models.preprocessing import Preprocessing
from depthguard.monitor.marks import LINKS, Marks
from depthguard.serving.submissions import Submission
from depthguard.serving.verdict_log import VerdictLog

_COLUMNS = (
    *("time", "request_id", "client", "address", "index", "input", "sha256"),
    *("label", "class_name", "score", "p_value", "flagged", "fpr", "guard"),
)
_MONITOR_COLUMNS = ("tenant", "monitored", "probing", "marked_by", "cluster")

_LONGEST_TEXT = 256  # characters of what a sender chose
_MOST_STRIPS = 4096  # whose images are counted


@dataclass(frozen=True)
class Checked:
    submission: Submission
    preprocessing: Preprocessing
    by_reading: Verdicts
    marks: Marks | None  # None if there is no monitor, or it was not consulted
    shared: dict[str, Any]  # the cells that all its rows have

    @cached_property
    def rows(self) -> list[Row]:
        """One for each image."""
        verdicts = merge_readings(self.by_reading, self.submission.counts)
        names = self.submission.names

        rows = []
        for image in range(len(verdicts)):
            marked = {"probing": False} if self.marks is None else self.marks.cells(image)
            name = names[image] if names else None
            rows.append(
                Row.of(verdicts, image, input=name, monitored=self.marks is not None, **marked, **self.shared)
            )

        return rows


@dataclass(frozen=True)
class Flagged:
    """An image whose signals the log still lacks."""

    digest: str
    reading: np.ndarray  # its most suspicious one


class Recorder:
    """Threads may share it."""

    def __init__(self, log: VerdictLog, *, has_monitor: bool) -> None:
        self.log = log

        self._columns = _COLUMNS + _MONITOR_COLUMNS if has_monitor else _COLUMNS
        self._strips: dict[object, set[str]] = {}  # the hashes kept of each probe; the last seen comes last
        self._counting = threading.Lock()

    def record(self, checked: Checked, request_id: str, address: str | None = None) -> list[Flagged]:
        submission = checked.submission
        may_be_png = checked.preprocessing.keeps_sized_files

        address = _cut(address)
        shared: dict[str, Any] = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": _cut(request_id),
            "address": address,
        }

        flagged = []
        for image, (row, digest) in enumerate(zip(checked.rows, submission.digests, strict=True)):
            sender: dict[str, Any] = {
                "input": _cut(row.input),
                "client": _cut(row.client) or address,
                "tenant": _cut(row.tenant),
            }
            logged = replace(row, index=image, sha256=digest, **(sender | shared))
            self.log.add_line(logged.cells(self._columns))

            is_in_a_strip = self._joins_a_strip(row, digest)
            if row.flagged:
                flagged.append(Flagged(digest, _worst_reading(checked, image)))
                self.log.add_image(digest, flagged[-1].reading, may_be_png=may_be_png)
            elif is_in_a_strip:
                self.log.add_image(digest, _marked_reading(checked, image), may_be_png=may_be_png)

            if row.flagged and submission.files and (content := submission.files[image]):
                self.log.add_upload(digest, content, row.input or "")

        return flagged

    def add_signals(self, flagged: Sequence[Flagged], explained: Verdicts, checksum: str | None) -> None:
        for image, item in enumerate(flagged):
            row = Row.of(explained, image, guard=checksum)
            self.log.add_signals(item.digest, row.cells(["guard", "signals"]))

    def _joins_a_strip(self, row: Row, digest: str) -> bool:
        """Only a probe's first images are kept, so that its thousands push no flagged image out."""
        if not row.probing:
            return False

        probe = row.cluster if row.marked_by == LINKS else (row.tenant, row.client)
        with self._counting:
            kept = self._strips.pop(probe, set())
            self._strips[probe] = kept
            if len(self._strips) > _MOST_STRIPS:
                del self._strips[next(iter(self._strips))]

            if len(kept) == STRIP_IMAGES or digest in kept:
                return False

            kept.add(digest)
            return True


def _cut(text: str | None) -> str | None:
    return text and text[:_LONGEST_TEXT]


def _worst_reading(checked: Checked, image: int) -> np.ndarray:
    row = most_suspicious(checked.by_reading, checked.submission.counts)[image]

    return checked.submission.readings[row].copy()


def _marked_reading(checked: Checked, image: int) -> np.ndarray:
    assert checked.marks is not None
    first = sum(checked.submission.counts[:image])

    return checked.submission.readings[first + int(checked.marks.reading[image])].copy()
