"""Consulting the monitor's store, and never for long."""

import asyncio
import logging
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Protocol

import numpy as np

from depthguard.data.batch import Batch
from depthguard.errors import first_line
from depthguard.guard.fitted import FittedGuard
from depthguard.monitor.basis import Basis
from depthguard.monitor.marks import Marks

_COUNTING_SECONDS = 0.5  # that /metrics waits for the store
_COMPLAINT_SECONDS = 60

_log = logging.getLogger("depthguard")


class Store(Protocol):
    """Where the history is: in this process, or in an actor. Any call may block or raise."""

    patience: float  # the seconds that an answer may wait for its marks

    def open(self, basis: Basis) -> object:
        """Call this for the first guard, and again for each one after it."""

    def observe(self, batch: Batch, p_values: np.ndarray) -> Marks: ...

    def counts(self) -> dict[str, int]: ...

    def close(self) -> None: ...


class MonitorQueue:
    """A batch that the store keeps waiting goes without its marks, and so do all others until it answers.

    Up to ``most`` of their images still reach the history later, so that a slow moment hides little.
    """

    def __init__(self, store: Store, most: int) -> None:
        self.counts: dict[str, int] = {}  # the history's, as of the last `recount`

        self._store = store
        self._most = most
        self._thread = ThreadPoolExecutor(1, "depthguard-monitor")

        self._overdue: dict[Future[Marks | None], int] = {}  # with the images of each
        self._counting: asyncio.Future[None] | None = None
        self._complained_at = -math.inf

    def adopt(self, guard: FittedGuard) -> None:
        """Call this off the event loop, for each guard before it serves."""
        self._thread.submit(self._store.open, Basis.of(guard)).result()

    def observe(self, batch: Batch, p_values: np.ndarray) -> Marks | None:
        """For the model's thread. None if the store could not be consulted in time."""
        overdue = {answer: images for answer, images in self._overdue.items() if not answer.done()}
        if sum(overdue.values()) + len(batch) > self._most:
            return None

        answer = self._thread.submit(self._consult, batch, p_values)
        if not overdue and wait([answer], self._store.patience).done:
            return answer.result()

        self._overdue = overdue | {answer: len(batch)}
        self._complain("its store is slow")
        return None

    async def recount(self) -> None:
        if self._counting is None or self._counting.done():
            self._counting = asyncio.get_running_loop().run_in_executor(self._thread, self._count)

        await asyncio.wait([self._counting], timeout=_COUNTING_SECONDS)

    def close(self) -> None:
        wait(self._overdue, self._store.patience)

        try:
            self._store.close()
        except Exception as error:
            _log.error("cannot save the monitor's history (%s)", first_line(error))

    def _consult(self, batch: Batch, p_values: np.ndarray) -> Marks | None:
        try:
            return self._store.observe(batch, p_values)
        except Exception as error:
            self._complain(first_line(error))
            return None

    def _count(self) -> None:
        try:
            self.counts = self._store.counts()
        except Exception:  # the next query reports a store that is down
            self.counts = {}

    def _complain(self, cause: str) -> None:
        if time.monotonic() - self._complained_at > _COMPLAINT_SECONDS:
            self._complained_at = time.monotonic()
            _log.error("cannot consult the monitor (%s): answers go on without it", cause)
