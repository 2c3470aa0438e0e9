"""One loaded guard at work: its workers, its thread, its batches and its health."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from depthguard.guard.guard import Guard, fitted
from depthguard.guard.rows import SIGNAL
from depthguard.guard.verdicts import Verdicts, take
from depthguard.models.endpoints import Unavailable
from depthguard.models.patterns import answers_alike
from depthguard.numerics.conformal import check_rate
from depthguard.serving.batching import Batcher, spans
from depthguard.serving.decoding import workers_for
from depthguard.serving.drift import ShiftTests
from depthguard.serving.health import Health
from depthguard.serving.settings import Settings

_BROKEN_SCORE = np.finfo(np.float32).max  # what a guard gives an image that makes its model output NaN
_TRUSTED_SECONDS = 10  # after which the model must show again that it is the guard's


class Checker:
    """``on_batch`` is told each batch's size, and ``released`` is for the batchers. Run ``warm_up`` first."""

    def __init__(
        self,
        guard: Guard,
        settings: Settings,
        on_batch: Callable[[int], None],
        released: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.guard = guard
        self.preprocessing = fitted(guard).classifier.preprocessing
        self.workers = workers_for(self.preprocessing, settings)
        self.signals: tuple[str, ...] = ()  # the names of the columns that explain a score
        self.checksum: str | None = None

        self._on_batch = on_batch
        self._trial_is_scored = False
        self._trusted_until = -math.inf
        self._thread = ThreadPoolExecutor(1, "depthguard-model")
        self.health = Health(self._trial, self._thread)

        self._batchers = {}
        for explain in (False, True):
            check = partial(self._check_batch, explain)
            self._batchers[explain] = Batcher(check, settings.request_images, self._thread, released)

    def warm_up(self) -> None:
        """The first check compiles kernels, and shows before any client does whether the guard can run."""
        with ThreadPoolExecutor(1) as meanwhile:
            starting = meanwhile.submit(self.workers.start)
            verdicts = self.guard.check(self._trial_image(), explain=True)
        starting.result()

        self.signals = tuple(SIGNAL + name for name in verdicts.signals)
        self._trial_is_scored = verdicts.score[0] < _BROKEN_SCORE
        self.checksum = self.guard.describe()["checksum"]

    @cached_property
    def shift_tests(self) -> ShiftTests:
        return ShiftTests.of(fitted(self.guard).calibration, self.guard.fpr)

    @property
    def facts(self) -> dict[str, Any]:
        """What tells this guard from another."""
        return {"checksum": self.checksum or "", "detector": self.guard.detector, "fpr": self.guard.fpr}

    def checked_rate(self, fpr: float) -> float:
        return check_rate(fpr, len(fitted(self.guard).record.calibration))

    def doubt_model(self) -> None:
        self._trusted_until = -math.inf

    async def check(self, images: np.ndarray, explain: bool) -> Verdicts:
        return await self._batchers[explain].submit(images)

    async def explain(self, images: np.ndarray) -> tuple[Verdicts, float]:
        """For images that were already answered. Also gives the seconds that the model spent on them."""

        def work() -> tuple[Verdicts, float]:
            start = time.monotonic()
            return self._verdicts(images, explain=True), time.monotonic() - start

        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _check_batch(self, explain: bool, requests: list[np.ndarray]) -> list[Verdicts]:
        images = np.concatenate(requests)
        try:
            self._require_same_model()
            verdicts = self._verdicts(images, explain)
        except Unavailable:
            self.health.saw_outage()
            raise
        except Exception:
            self.health.saw_failure()
            raise

        if (verdicts.score < _BROKEN_SCORE).any():
            self.health.saw_success()
        else:
            self.health.saw_failure()

        self._on_batch(len(images))
        return [take(verdicts, rows) for rows in spans(requests)]

    def _verdicts(self, images: np.ndarray, explain: bool) -> Verdicts:
        """An answer has a number for every signal."""
        verdicts = self.guard.check(torch.from_numpy(images), explain=explain)

        return replace(
            verdicts, signals={name: np.nan_to_num(values) for name, values in verdicts.signals.items()}
        )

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
        self._require_same_model()
        score = self.guard.check(self._trial_image()).score[0]
        if self._trial_is_scored and score >= _BROKEN_SCORE:
            raise ArithmeticError("its output has become NaN")

    def _trial_image(self) -> Tensor:
        return torch.full((1, *self.preprocessing.shape), 0.5)
