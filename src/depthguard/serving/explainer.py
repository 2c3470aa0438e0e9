"""The signals of flagged images take a second check, so they are found in time that the model can spare."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Sequence

from depthguard.errors import first_line
from depthguard.pipeline.recorder import Flagged
from depthguard.serving.checker import Checker

_BACKLOG = 256  # flagged images that wait to be explained
_BATCH = 16
_REST = 100  # times the work of explaining, while requests keep coming
_QUIET_SECONDS = 0.25

_log = logging.getLogger("depthguard")


class Explainer:
    def __init__(self) -> None:
        self._backlog: deque[tuple[Checker, Flagged]] = deque(maxlen=_BACKLOG)
        self._explaining: asyncio.Task[None] | None = None
        self._last_answer = -math.inf

    def add(self, checker: Checker, flagged: Sequence[Flagged]) -> None:
        """Call this for every answer, so that it knows when the service is quiet."""
        self._last_answer = time.monotonic()
        if not flagged or not checker.signals:
            return

        self._backlog.extend((checker, item) for item in flagged)
        if self._explaining is None or self._explaining.done():
            self._explaining = asyncio.create_task(self._explain_backlog())

    async def finish(self) -> None:
        if self._explaining is not None:
            await self._explaining

    async def _explain_backlog(self) -> None:
        while self._backlog:
            checker, first = self._backlog.popleft()
            batch = [first]
            while self._backlog and len(batch) < _BATCH and self._backlog[0][0] is checker:
                batch.append(self._backlog.popleft()[1])

            try:
                seconds = await checker.log_signals(batch)
            except Exception as error:
                _log.error("cannot find the signals of flagged images (%s)", first_line(error))
                continue

            resume_at = time.monotonic() + _REST * seconds
            while time.monotonic() < min(resume_at, self._last_answer + _QUIET_SECONDS + seconds):
                await asyncio.sleep(_QUIET_SECONDS / 5)
