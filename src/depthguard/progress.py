"""Progress of long work. The library is silent unless a caller, such as the command line, listens."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol, TypeVar

T = TypeVar("T")

# A job's loops in order, by their descriptions: the seconds that each step should take, or the whole loop.
Plan = Mapping[str, Sequence[float]]
Step = tuple[Callable[[], None], float]  # some work, and the seconds that it should take

_TRUST = 0.25  # a forecast counts as much as having seen this share of the job


@dataclass(frozen=True)
class Forecast:
    """The seconds that a loop, and the rest of its job, should take."""

    steps: Sequence[float]
    after: float

    def left(self, done: int, elapsed: float) -> float:
        """For the whole job. The pace so far corrects it by degrees, so a slow step does not swing it."""
        expected = sum(self.steps[:done])
        remaining = sum(self.steps[done:]) + self.after
        prior = _TRUST * (expected + remaining) + 1e-9

        return remaining * (elapsed + prior) / (expected + prior)


class Reporter(Protocol):
    def track(
        self, items: Iterable[T], description: str, total: int | None, forecast: Forecast | None
    ) -> Iterable[T]: ...

    def say(self, text: str) -> None: ...


_reporter: ContextVar[Reporter | None] = ContextVar("progress", default=None)
_plan: ContextVar[Plan | None] = ContextVar("plan", default=None)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Iterate over ``items``, reporting each step."""
    reporter = _reporter.get()
    if reporter is None:
        return items

    return reporter.track(items, description, total, _forecast(description, total))


def _forecast(description: str, total: int | None) -> Forecast | None:
    plan = _plan.get() or {}
    if description not in plan or not total:
        return None

    steps = plan[description]
    later = list(plan.values())[list(plan).index(description) + 1 :]

    return Forecast(steps if len(steps) == total else [sum(steps) / total] * total, sum(map(sum, later)))


@contextmanager
def following(plan: Plan) -> Iterator[None]:
    """Meanwhile, each loop of the plan shows the time that is left of the whole job."""
    token = _plan.set(plan)
    try:
        yield
    finally:
        _plan.reset(token)


def in_steps(description: str, steps: Sequence[Step]) -> None:
    """Do each step's work, under one bar with the time left in all."""
    with following({description: [guess for _, guess in steps]}):
        for work, _ in track(steps, description, len(steps)):
            with silently():
                work()


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    with silently():
        work()

    return time.perf_counter() - start


def say(text: str) -> None:
    """Report one line, such as how long the next step will take."""
    reporter = _reporter.get()
    if reporter is not None:
        reporter.say(text)


def is_reported() -> bool:
    """Whether anyone listens."""
    return _reporter.get() is not None


def silently() -> AbstractContextManager[None]:
    return reporting_to(None)


@contextmanager
def reporting_to(reporter: Reporter | None) -> Iterator[None]:
    token = _reporter.set(reporter)
    try:
        yield
    finally:
        _reporter.reset(token)
