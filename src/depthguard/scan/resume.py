"""Going on with an interrupted scan.

Each row must name the next input, and match its checksum. The monitor's history is rebuilt from the inputs,
without the model.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

from depthguard.api.guard import Guard, fitted
from depthguard.data.reading import read_files
from depthguard.errors import DepthguardError
from depthguard.monitor.history import History
from depthguard.scan.checksums import guard_checksum, read_checksums, row_checksum
from depthguard.scan.formats import output_format
from depthguard.scan.listing import Item
from depthguard.scan.monitoring import mark_rows
from depthguard.scan.output import Layout, read_rows
from depthguard.scan.scoring import Scanned, signed


@dataclass
class Tally:
    """Counts of the rows so far."""

    rows: int = 0
    flagged: int = 0
    disputed: int = 0
    probing: int = 0
    failed: int = 0
    first_failure: Scanned | None = None

    def add(self, row: Scanned) -> Scanned:
        self.rows += 1
        self.flagged += bool(row.flagged)
        self.disputed += bool(row.disputed)
        self.probing += bool(row.probing)
        if row.error is not None:
            self.failed += 1
            self.first_failure = self.first_failure or row

        return row


@dataclass
class Done:
    """What an earlier scan left."""

    keep: int = 0  # for `write_rows`
    tally: Tally = field(default_factory=Tally)


def skip_done(path: Path, layout: Layout, guard: Guard, items: Iterator[Item]) -> Done:
    """Take from ``items`` those that ``path`` has rows for. The file is only read."""
    done = Done()
    if not path.exists():
        return done

    spelling = output_format(path).spelling
    checksums = read_checksums(path)
    of_guard = next(checksums, None)
    is_same_guard = of_guard == guard_checksum(guard)

    for row, keep in read_rows(path, layout):
        _, one = next(items, (None, None))
        if one is None or spelling(str(one.name)) != row.input:
            now = "have ended" if one is None else f"have {one.name}"
            raise _refusal(
                path, f"other inputs (row {done.tally.rows + 1} is {row.input}, where these {now})"
            )

        checksum = next(checksums, None)
        if checksum is None:
            raise DepthguardError(
                f"cannot resume {path}, as its hidden file of checksums is gone: scan again without --resume"
            )
        if not is_same_guard:
            raise _refusal(path, f"another guard, or another rate than --fpr {guard.fpr:g}")
        if row.error is None and checksum != row_checksum(replace(row, sha256=one.sha256, client=one.client)):
            raise DepthguardError(
                f"cannot resume {path}: {row.input} or its row has changed; scan again without --resume"
            )

        done.keep = keep
        done.tally.add(row)

    return done


def replay(
    path: Path, layout: Layout, guard: Guard, items: Iterable[Item], history: History, count: int
) -> None:
    """Show the history the ``count`` rows that ``skip_done`` has accepted. ``items`` start from the first."""
    batches = read_files(islice(items, count), fitted(guard).classifier, fails_alone=True)
    inputs = chain.from_iterable(
        zip(batch.inputs, signed(batch, history.signer), strict=True) for batch in batches
    )

    rows = (
        replace(row, client=one.client, signatures=signatures)
        for (row, _), (one, signatures) in zip(read_rows(path, layout), inputs, strict=True)
    )
    for _ in mark_rows(history, rows):
        pass


def _refusal(path: Path, cause: str) -> DepthguardError:
    return DepthguardError(
        f"cannot resume {path}, which was written with {cause}: repeat the first command, or change --out"
    )
