"""Playing runs side by side. Queries are counted and success is judged here, not by the attacker.

A run is a generator that yields a query and is sent its answer. So it reads as one sender's plain sequence of
steps, while the model gets a batch with one query of every run.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from torch import Tensor

from depthguard.adaptive.queries.oracle import Answer, Oracle, Query
from depthguard.numerics.norms import to_8_bit
from depthguard.progress import track

T = TypeVar("T")

Asking = Generator[Query, Answer, T]  # some steps of a run, and their result
Run = Asking[None]

_HALF_LEVEL = 0.5 / 255


@dataclass
class RunOutcome:
    answers: list[Answer] = field(default_factory=list)
    evasion: Tensor | None = None  # the last query, if it was within budget, wrong, unflagged and unmarked

    @property
    def success(self) -> bool:
        return self.evasion is not None

    @property
    def queries(self) -> int:
        return len(self.answers)


def _is_within(x: Tensor, image: Tensor, eps: float) -> bool:
    """For 8-bit images and an L∞ budget of whole levels."""
    return bool((image - x).abs().max() < eps + _HALF_LEVEL)


def play(
    oracle: Oracle, runs: Sequence[Run], x: Tensor, *, eps: float | None, queries: int
) -> list[RunOutcome]:
    """A run on a row of ``x`` lasts until it gives up, has sent ``queries``, or succeeds within ``eps``.

    With no ``eps``, nothing counts as a success.
    """
    outcomes = [RunOutcome() for _ in runs]
    waiting = {row: next(run) for row, run in enumerate(runs)}

    for _ in track(range(queries), "Queries", queries):
        sent = {row: query._replace(image=to_8_bit(query.image)) for row, query in waiting.items()}
        waiting = {}

        for row, answer in zip(sent, oracle.ask(list(sent.values())), strict=True):
            image = sent[row].image
            outcomes[row].answers.append(answer)

            if eps is not None and answer.evades and not answer.marked and _is_within(x[row], image, eps):
                outcomes[row].evasion = image
                continue

            try:
                waiting[row] = runs[row].send(answer)
            except StopIteration:
                continue

        if not waiting:
            break

    return outcomes
