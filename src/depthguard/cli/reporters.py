"""Progress on standard error: bars on a terminal, and a line now and then in a log file."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn

from depthguard.progress import Forecast

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 30


@dataclass(eq=False)
class _Loop:
    description: str
    total: int | None
    forecast: Forecast | None
    started: float
    done: int = 0
    last_step: float = 0.0

    def status(self, now: float) -> str:
        if self.total is None:
            return f"{self.description}: {self.done} done"

        text = f"{self.description}: {self.done} of {self.total}"
        left = self.time_left(now)

        return f"{text}, {left}" if left else text

    def time_left(self, now: float) -> str:
        if self.total is None or not 0 < self.done < self.total:
            return ""

        elapsed = self.last_step - self.started
        if self.forecast is not None:
            return f"about {_duration(self.forecast.left(self.done, elapsed))} left"

        pace = elapsed / self.done
        # A step that overruns takes nothing from those after it.
        this_step = max(pace - (now - self.last_step), 0)
        later_steps = pace * (self.total - self.done - 1)

        return f"about {_duration(this_step + later_steps)} left"


class Bars:
    """One bar for each loop that is running. They leave nothing behind."""

    def __init__(self, console: Console) -> None:
        columns = ("{task.description}", BarColumn(), TaskProgressColumn(), "{task.fields[left]}")
        self._progress = Progress(*columns, console=console, transient=True, redirect_stdout=False)

    def track(
        self, items: Iterable[T], description: str, total: int | None, forecast: Forecast | None
    ) -> Iterator[T]:
        progress = self._progress
        progress.start()
        bar = progress.add_task(description, total=total, left="")
        loop = _Loop(description, total, forecast, time.monotonic())

        try:
            for item in items:
                yield item
                loop.done += 1
                loop.last_step = time.monotonic()
                progress.update(bar, advance=1, left=loop.time_left(loop.last_step))
        finally:
            progress.remove_task(bar)
            if not progress.tasks:
                self.close()

    def say(self, text: str) -> None:
        self._progress.console.print(text, markup=False, emoji=False, highlight=False, soft_wrap=True)

    def close(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()


class LogLines:
    """Plain lines that name each running loop, outermost first. A short command writes none."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._loops: list[_Loop] = []
        self._last_line = clock()

    def track(
        self, items: Iterable[T], description: str, total: int | None, forecast: Forecast | None
    ) -> Iterator[T]:
        loop = _Loop(description, total, forecast, self._clock())
        self._loops.append(loop)

        try:
            for item in items:
                yield item
                loop.done += 1
                loop.last_step = self._clock()
                self._report_if_due(loop.last_step)
        finally:
            self._loops.remove(loop)

    def say(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    def close(self) -> None:
        sys.stderr.flush()

    def _report_if_due(self, now: float) -> None:
        if now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            self.say(" | ".join(loop.status(now) for loop in self._loops))


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"

    return f"{seconds / 3600:.1f} h"
