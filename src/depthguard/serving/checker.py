"""One loaded guard at work: its workers, its thread, its batches and its health."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from depthguard.api.guard import Guard, fitted
from depthguard.data.batch import Batch
from depthguard.guard.scorer import WORST_SCORE
from depthguard.models.endpoints import Unavailable
from depthguard.models.patterns import answers_alike
from depthguard.pipeline.check import Observe, check
from depthguard.pipeline.recorder import Flagged, Recorder, flagged_in
from depthguard.pipeline.rows import SIGNAL, Row
from depthguard.serving.batching import Batcher, spans
from depthguard.serving.decoding import workers_for
from depthguard.serving.drift import ShiftTests
from depthguard.serving.health import Health
from depthguard.serving.settings import Settings

_TRUSTED_SECONDS = 10  # after which the model must show again that it is the guard's


class Answer(NamedTuple):
    """For one request."""

    rows: list[Row]
    flagged: list[Flagged]


class Checker:
    """``on_batch`` is told each batch's size. Run ``warm_up`` first."""

    def __init__(
        self,
        guard: Guard,
        settings: Settings,
        on_batch: Callable[[int], None],
        monitor: Observe | None = None,
        recorder: Recorder | None = None,
    ) -> None:
        self.guard = guard
        self.preprocessing = fitted(guard).classifier.preprocessing
        self.workers = workers_for(self.preprocessing, settings)
        self.signals: tuple[str, ...] = ()  # the names of the columns that explain a score
        self.checksum: str | None = None

        self._monitor = monitor
        self._recorder = recorder
        self._on_batch = on_batch
        self._trial_is_scored = False
        self._trusted_until = -math.inf
        self._thread = ThreadPoolExecutor(1, "depthguard-model")
        self.health = Health(self._trial, self._thread)

        self._batchers = {}
        for explain in (False, True):
            answer_all = partial(self._check_batch, explain)
            self._batchers[explain] = Batcher(answer_all, settings.request_images, self._thread)

    def warm_up(self) -> None:
        """The first check compiles kernels, and shows before any client does whether the guard can run."""
        with ThreadPoolExecutor(1) as meanwhile:
            starting = meanwhile.submit(self.workers.start)
            verdicts = self.guard.check(self._trial_image(), explain=True)
        starting.result()

        self.signals = tuple(SIGNAL + name for name in verdicts.signals)
        self._trial_is_scored = verdicts.score[0] < WORST_SCORE
        self.checksum = self.guard.describe()["checksum"]

    @cached_property
    def shift_tests(self) -> ShiftTests:
        return ShiftTests.of(fitted(self.guard).calibration, self.guard.fpr)

    @property
    def facts(self) -> dict[str, Any]:
        """What tells this guard from another."""
        return {"checksum": self.checksum or "", "detector": self.guard.detector, "fpr": self.guard.fpr}

    def doubt_model(self) -> None:
        self._trusted_until = -math.inf

    async def check(self, batch: Batch, explain: bool) -> Answer:
        return await self._batchers[explain].submit(batch)

    async def log_signals(self, flagged: Sequence[Flagged]) -> float:
        """For images that were already answered. Gives the seconds that the model spent on them."""

        def work() -> float:
            assert self._recorder is not None
            start = time.monotonic()
            self._recorder.explain(fitted(self.guard), self.checksum, flagged)

            return time.monotonic() - start

        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _check_batch(self, explain: bool, requests: list[Batch]) -> list[Answer]:
        guard = fitted(self.guard)
        batch = Batch.join(requests)
        log = partial(self._recorder.record, guard, self.checksum) if self._recorder else None

        try:
            self._require_same_model()
            checked = check(guard, batch, self.guard.fpr, explain=explain, monitor=self._monitor, log=log)
        except Unavailable:
            self.health.saw_outage()
            raise
        except Exception:
            self.health.saw_failure()
            raise

        if (checked.verdicts.score < WORST_SCORE).any():
            self.health.saw_success()
        else:
            self.health.saw_failure()

        self._on_batch(len(batch))
        own_rows = spans(request.inputs for request in requests)

        return [Answer(checked.rows[rows], flagged_in(checked, rows) if log else []) for rows in own_rows]

    def _require_same_model(self) -> None:
        """The model behind an endpoint or a function can be swapped at any time."""
        parts = fitted(self.guard)
        expected = parts.record.model.patterns
        if expected is None or time.monotonic() < self._trusted_until:
            return

        if not answers_alike(parts.classifier, expected):
            raise Unavailable(
                "the model is no longer the one that the guard was fitted on: restore it, or refit"
            )
        self._trusted_until = time.monotonic() + _TRUSTED_SECONDS

    def _trial(self) -> None:
        self.workers.require_working()
        self._require_same_model()
        score = self.guard.check(self._trial_image()).score[0]
        if self._trial_is_scored and score >= WORST_SCORE:
            raise ArithmeticError("its output has become NaN")

    def _trial_image(self) -> Tensor:
        return torch.full((1, *self.preprocessing.shape), 0.5)
