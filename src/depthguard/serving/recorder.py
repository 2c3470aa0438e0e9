"""What goes into the log for each answer: a line for each verdict, and the images that deserve a look."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
from starlette.requests import Request

from depthguard.errors import first_line
from depthguard.guard.rows import Row
from depthguard.monitor.marks import LINKS, Marks
from depthguard.serving.checker import Checker
from depthguard.serving.log_files import STRIP_IMAGES
from depthguard.serving.submissions import Submission
from depthguard.serving.verdict_log import VerdictLog

_COLUMNS = (
    *("time", "request_id", "client", "address", "index", "input", "sha256"),
    *("label", "class_name", "score", "p_value", "flagged", "fpr", "guard"),
)
_MONITOR_COLUMNS = ("tenant", "monitored", "probing", "marked_by", "cluster")

_LONGEST_TEXT = 256  # characters of what a sender chose
_MOST_STRIPS = 4096  # whose images are counted

_BACKLOG = 256  # flagged images that wait to be explained
_BATCH = 16
_REST = 100  # times the work of explaining, while requests keep coming
_QUIET_SECONDS = 0.25

_log = logging.getLogger("depthguard")


@dataclass(frozen=True)
class Checked:
    submission: Submission
    checker: Checker
    rows: Sequence[Row]  # one for each image
    worst: np.ndarray  # the most suspicious reading of each image
    marks: Marks | None  # None if there is no monitor, or it was not consulted


@dataclass(frozen=True)
class _Unexplained:
    checker: Checker
    digest: str
    image: np.ndarray


class Recorder:
    """Signals take a second check, so they are found afterwards, in time that the model can spare."""

    def __init__(self, log: VerdictLog, *, has_monitor: bool) -> None:
        self.log = log

        self._columns = _COLUMNS + _MONITOR_COLUMNS if has_monitor else _COLUMNS
        self._strips: dict[object, set[str]] = {}  # the hashes kept of each probe; the last seen comes last
        self._backlog: deque[_Unexplained] = deque(maxlen=_BACKLOG)
        self._explaining: asyncio.Task[None] | None = None
        self._last_answer = -math.inf

    def record(self, request: Request, request_id: str, checked: Checked) -> None:
        checker = checked.checker
        submission = checked.submission

        address = request.client.host[:_LONGEST_TEXT] if request.client else None
        shared: dict[str, Any] = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": request_id[:_LONGEST_TEXT],
            "address": address,
        }

        for image, (row, digest) in enumerate(zip(checked.rows, submission.digests, strict=True)):
            name = row.input and row.input[:_LONGEST_TEXT]
            logged = replace(
                row, input=name, client=row.client or address, index=image, sha256=digest, **shared
            )
            self.log.add_line(logged.cells(self._columns))

            is_in_a_strip = self._joins_a_strip(row, digest)
            if row.flagged:
                self._keep(checker, digest, submission.readings[checked.worst[image]].copy())
            elif is_in_a_strip:
                self._keep_pixels(checker, digest, _marked_reading(checked, image).copy())

        self._last_answer = time.monotonic()

    async def close(self) -> None:
        if self._explaining is not None:
            await self._explaining

        await asyncio.to_thread(self.log.close)

    def _joins_a_strip(self, row: Row, digest: str) -> bool:
        """Only a probe's first images are kept, so that its thousands push no flagged image out."""
        if not row.probing:
            return False

        probe = row.cluster if row.marked_by == LINKS else (row.tenant, row.client)
        kept = self._strips.pop(probe, set())
        self._strips[probe] = kept
        if len(self._strips) > _MOST_STRIPS:
            del self._strips[next(iter(self._strips))]

        if len(kept) == STRIP_IMAGES or digest in kept:
            return False

        kept.add(digest)
        return True

    def _keep_pixels(self, checker: Checker, digest: str, image: np.ndarray) -> None:
        self.log.add_image(digest, image, may_be_png=checker.preprocessing.keeps_sized_files)

    def _keep(self, checker: Checker, digest: str, image: np.ndarray) -> None:
        self._keep_pixels(checker, digest, image)
        if not checker.signals:
            return

        self._backlog.append(_Unexplained(checker, digest, image))
        if self._explaining is None or self._explaining.done():
            self._explaining = asyncio.create_task(self._explain_backlog())

    async def _explain_backlog(self) -> None:
        while self._backlog:
            batch = [self._backlog.popleft()]
            while self._backlog and len(batch) < _BATCH and self._backlog[0].checker is batch[0].checker:
                batch.append(self._backlog.popleft())

            try:
                seconds = await self._explain(batch)
            except Exception as error:
                _log.error("cannot find the signals of flagged images (%s)", first_line(error))
                continue

            resume_at = time.monotonic() + _REST * seconds
            while time.monotonic() < min(resume_at, self._last_answer + _QUIET_SECONDS + seconds):
                await asyncio.sleep(_QUIET_SECONDS / 5)

    async def _explain(self, batch: list[_Unexplained]) -> float:
        checker = batch[0].checker
        verdicts, seconds = await checker.explain(np.stack([item.image for item in batch]))

        for image, item in enumerate(batch):
            row = Row.of(verdicts, image, guard=checker.checksum)
            self.log.add_signals(item.digest, row.cells(["guard", "signals"]))

        return seconds


def _marked_reading(checked: Checked, image: int) -> np.ndarray:
    assert checked.marks is not None
    first = sum(checked.submission.counts[:image])

    return checked.submission.readings[first + int(checked.marks.reading[image])]
