"""A scan from start to end: list the inputs, pass over the rows that are done, score the rest, write."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

from depthguard.api.guard import Guard, fitted
from depthguard.monitor.history import History
from depthguard.progress import track
from depthguard.scan.checksums import writing_checksums
from depthguard.scan.listing import Inputs, Item, list_inputs
from depthguard.scan.monitoring import mark_rows, new_history
from depthguard.scan.output import Layout, locked, write_rows
from depthguard.scan.resume import Done, Tally, replay, skip_done
from depthguard.scan.scoring import Scanned, scan_items


@dataclass(frozen=True)
class RayWorkers:
    """Where to share the scoring, and how each worker gets the guard."""

    address: str | None  # None starts a private instance, unless RAY_ADDRESS is set
    load_guard: Callable[[], Guard]
    gpu: bool


@dataclass(frozen=True)
class Scan:
    """A scan that is ready to run, once."""

    guard: Guard
    inputs: Inputs
    out: Path | None  # None is standard output
    layout: Layout
    done: Done  # by an earlier scan
    remaining: Iterator[Item]
    history: History | None  # the monitor's, which has seen the rows that are done

    def run(self, workers: RayWorkers | None = None) -> Tally:
        """Score and write the remaining items. The tally counts the earlier rows too."""
        rows: Iterable[Scanned] = self._score(workers)

        # Rows that scroll by on a terminal are their own progress, and a bar would garble them.
        if self.out is not None or not sys.stdout.isatty():
            rows = track(rows, "Scanning", len(self.inputs) - self.done.tally.rows)

        tally = replace(self.done.tally)
        with closing(self._with_checksums(rows)) as summed:
            write_rows(map(tally.add, summed), self.out, self.layout, self.done.keep)

        return tally

    def _with_checksums(self, rows: Iterable[Scanned]) -> Generator[Scanned, None, None]:
        """The earlier ones stay as they are until a row is ready, as the output does."""
        remaining = iter(rows)
        first = list(islice(remaining, 1))

        with writing_checksums(self.out, self.guard, self.done.tally.rows) as write:
            for row in chain(first, remaining):
                write(row)
                yield row

    def _score(self, workers: RayWorkers | None) -> Iterator[Scanned]:
        explain = bool(self.layout.signals)
        if workers is None:
            score = partial(scan_items, self.guard, self.remaining, explain)
        else:
            from depthguard.scan.cluster import scan_rows

            score = partial(
                scan_rows,
                workers.load_guard,
                self.remaining,
                workers.address,
                explain=explain,
                gpu=workers.gpu,
            )

        if self.history is None:
            return score()

        return mark_rows(self.history, score(signer=self.history.signer))


@contextmanager
def prepare_scan(
    guard: Guard, paths: Sequence[Path], out: Path | None, layout: Layout, *, resume: bool
) -> Iterator[Scan]:
    """List the inputs, lock ``out`` and, to resume, check the rows that it holds. Nothing is written yet."""
    inputs = list_inputs(paths, fitted(guard).classifier.preprocessing, layout.client_column)
    remaining = iter(inputs)
    history = new_history(guard) if layout.marks else None

    with locked(out):
        done = skip_done(out, layout, guard, remaining) if resume and out is not None else Done()
        if history is not None and out is not None and done.tally.rows:
            replay(out, layout, guard, inputs, history, done.tally.rows)

        yield Scan(guard, inputs, out, layout, done, remaining, history)
