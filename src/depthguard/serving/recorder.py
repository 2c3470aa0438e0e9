"""What goes into the log for each answer: a line for each verdict, and the images that deserve a look."""

import asyncio
import logging
import math
import time
from collections import deque
from dataclasses import dataclass
from datetime import UTC, datetime

import torch
from starlette.requests import Request
from torch import Tensor

from depthguard.errors import first_line
from depthguard.monitor.marks import LINKS
from depthguard.serving.checker import Checker
from depthguard.serving.log_files import STRIP_IMAGES
from depthguard.serving.submissions import Checked
from depthguard.serving.verdict_log import Line, VerdictLog

_LONGEST_TEXT = 256  # characters of what a sender chose
_MOST_STRIPS = 4096  # whose images are counted

_BACKLOG = 256  # flagged images that wait to be explained
_BATCH = 16
_REST = 100  # times the work of explaining, while requests keep coming
_QUIET_SECONDS = 0.25

_log = logging.getLogger("depthguard")


@dataclass(frozen=True)
class _Unexplained:
    checker: Checker
    digest: str
    image: Tensor


class Recorder:
    """Signals take a second check, so they are found afterwards, in time that the model can spare."""

    def __init__(self, log: VerdictLog, *, has_monitor: bool) -> None:
        self.log = log

        self._has_monitor = has_monitor
        self._strips: dict[object, set[str]] = {}  # the hashes kept of each probe; the last seen comes last
        self._backlog: deque[_Unexplained] = deque(maxlen=_BACKLOG)
        self._explaining: asyncio.Task[None] | None = None
        self._last_answer = -math.inf

    def record(self, request: Request, request_id: str, checked: Checked) -> None:
        checker = checked.checker
        submission = checked.submission
        columns = {name: checked.columns[name].tolist() for name in ("label", "score", "p_value", "flagged")}

        address = request.client.host[:_LONGEST_TEXT] if request.client else None
        shared = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": request_id[:_LONGEST_TEXT],
            "client": checked.sender.client or address,
            "address": address,
        }

        for row, digest in enumerate(submission.digests):
            label = columns["label"][row]
            self.log.add_line(
                {
                    **shared,
                    "index": row,
                    "input": submission.names[row][:_LONGEST_TEXT] if submission.names else None,
                    "sha256": digest,
                    "label": label,
                    "class_name": checker.class_name(label),
                    "score": columns["score"][row],
                    "p_value": columns["p_value"][row],
                    "flagged": columns["flagged"][row],
                    "fpr": checked.fpr,
                    "guard": checker.checksum,
                    **(_marks(checked, row) if self._has_monitor else {}),
                }
            )

            is_in_a_strip = self._joins_a_strip(checked, row)
            if columns["flagged"][row]:
                self._keep(checker, digest, submission.readings[checked.worst[row]].clone())
            elif is_in_a_strip:
                self._keep_pixels(checker, digest, _marked_reading(checked, row).clone())

        self._last_answer = time.monotonic()

    async def close(self) -> None:
        if self._explaining is not None:
            await self._explaining

        await asyncio.to_thread(self.log.close)

    def _joins_a_strip(self, checked: Checked, row: int) -> bool:
        """Only a probe's first images are kept, so that its thousands push no flagged image out."""
        marks = checked.marks
        if marks is None or not marks.probing[row]:
            return False

        probe = int(marks.cluster[row]) if marks.test[row] == LINKS else checked.sender
        kept = self._strips.pop(probe, set())
        self._strips[probe] = kept
        if len(self._strips) > _MOST_STRIPS:
            del self._strips[next(iter(self._strips))]

        digest = checked.submission.digests[row]
        if len(kept) == STRIP_IMAGES or digest in kept:
            return False

        kept.add(digest)
        return True

    def _keep_pixels(self, checker: Checker, digest: str, image: Tensor) -> None:
        self.log.add_image(digest, image.numpy(), may_be_png=checker.preprocessing.keeps_sized_files)

    def _keep(self, checker: Checker, digest: str, image: Tensor) -> None:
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
        signals, seconds = await checker.explain(torch.stack([item.image for item in batch]))

        for row, item in enumerate(batch):
            values = {name: column[row].item() for name, column in signals.items()}
            self.log.add_signals(item.digest, {"guard": checker.checksum, "signals": values})

        return seconds


def _marks(checked: Checked, row: int) -> Line:
    marks = checked.marks
    return {
        "tenant": checked.sender.tenant,
        "monitored": marks is not None,
        "probing": marks is not None and bool(marks.probing[row]),
        "marked_by": None if marks is None else marks.test[row] or None,
        "cluster": None if marks is None else int(marks.cluster[row]),
    }


def _marked_reading(checked: Checked, row: int) -> Tensor:
    assert checked.marks is not None
    first = sum(checked.submission.counts[:row])

    return checked.submission.readings[first + int(checked.marks.reading[row])]
