"""Going on with an interrupted scan.

Each row must name the next input, and have the p-value and the flag that this guard and rate give its score.
A few are scored again, and so is every one without a stamp to show that its file is unchanged.
The monitor's history is rebuilt from the inputs, without the model, and must give each row its marks again.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import tee
from pathlib import Path

import numpy as np

from depthguard.errors import DepthguardError
from depthguard.guard.guard import Guard, fitted
from depthguard.monitor.history import History
from depthguard.scan.formats import output_format
from depthguard.scan.listing import Item
from depthguard.scan.monitoring import mark_rows
from depthguard.scan.output import MARK_COLUMNS, Layout, read_rows
from depthguard.scan.scoring import Scanned, scan_items, sign_item
from depthguard.scan.stamps import read_stamps, stamp

_RESCORED_TOGETHER = 32
# Of the clean scores' spread plus the score's size. Rounding differs between batches and devices.
_TOLERANCE = 0.02


@dataclass
class Tally:
    """Counts of the rows so far."""

    rows: int = 0
    flagged: int = 0
    probing: int = 0
    failed: int = 0
    first_failure: Scanned | None = None

    def add(self, row: Scanned) -> Scanned:
        self.rows += 1
        self.flagged += bool(row.flagged)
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


@dataclass(frozen=True)
class _Doubt:
    """A row to score again."""

    item: Item
    row: Scanned
    is_unchanged: bool


def skip_done(path: Path, layout: Layout, guard: Guard, items: Iterator[Item]) -> Done:
    """Take from ``items`` those that ``path`` has rows for. The file is only read."""
    done = Done()
    if not path.exists():
        return done

    spelling = output_format(path).spelling
    stamps = read_stamps(path)
    to_rescore: list[_Doubt] = []

    for row, keep in read_rows(path, layout):
        item = next(items, None)
        if item is None or spelling(item.name) != row.input:
            now = "have ended" if item is None else f"have {item.name}"
            raise _refusal(
                path, f"other inputs (row {done.tally.rows + 1} is {row.input}, where these {now})"
            )

        done.keep = keep
        done.tally.add(row)
        is_unchanged = next(stamps, None) == stamp(item.version, row.score)
        if row.error is not None:
            continue
        _check_verdict(row, guard, path)

        n_verdicts = done.tally.rows - done.tally.failed
        is_sampled = n_verdicts.bit_count() == 1  # the 1st, 2nd, 4th, 8th and so on
        if is_sampled or not is_unchanged:
            to_rescore.append(_Doubt(item, row, is_unchanged))
        if len(to_rescore) == _RESCORED_TOGETHER:
            _check_scores(to_rescore, guard, path)
            to_rescore.clear()

    _check_scores(to_rescore, guard, path)
    return done


def replay(path: Path, layout: Layout, guard: Guard, items: Iterable[Item], history: History) -> None:
    """Show the history the rows that ``skip_done`` has accepted. ``items`` start from the first again."""

    def signed_rows() -> Iterator[Scanned]:
        for (row, _), item in zip(read_rows(path, layout), items, strict=False):
            if row.error is not None:
                continue

            if row.client not in (item.client, f"'{item.client}"):  # CSV escapes what looks like a formula
                raise _refusal(path, f"other clients ({row.input} is now from {item.client!r})")

            signatures = sign_item(guard, item, history.signer)
            if signatures is None:
                raise _refusal(path, f"other inputs ({row.input} can no longer be read)")
            yield replace(row, client=item.client, signatures=signatures)

    written, to_mark = tee(signed_rows())
    for old, new in zip(written, mark_rows(history, to_mark), strict=True):
        if any(getattr(old, column) != getattr(new, column) for column in MARK_COLUMNS):
            raise _refusal(path, f"other images ({new.input} now gets other marks)")


def _check_verdict(row: Scanned, guard: Guard, path: Path) -> None:
    """The row must have the p-value and the flag that this guard gives its score."""
    calibration = fitted(guard).calibration
    classes = range(calibration.n_classes)
    scores = np.array([row.score], np.float32)

    # The score of a file with several readings may be of another class than its label.
    labels = [row.label, *classes] if row.label in classes else []
    p_values = (calibration.p_values(scores, np.array([label], np.int64))[0] for label in labels)

    if row.p_value is None or row.p_value not in p_values:
        raise _refusal(path, "another guard or calibration")
    if (row.p_value <= guard.fpr) != row.flagged:
        raise _refusal(path, f"another rate than --fpr {guard.fpr:g}")


def _check_scores(doubts: list[_Doubt], guard: Guard, path: Path) -> None:
    """Each item must get its row's label again, and nearly its score. One that changed must keep its flag."""
    spread = float(fitted(guard).record.calibration.std().nan_to_num())
    new_rows = scan_items(guard, [doubt.item for doubt in doubts])

    for doubt, new in zip(doubts, new_rows, strict=True):
        old = doubt.row
        assert old.score is not None
        tolerance = _TOLERANCE * (spread + abs(old.score))
        is_alike = (
            new.score is not None and new.label == old.label and abs(new.score - old.score) <= tolerance
        )

        if doubt.is_unchanged and not is_alike:
            raise _refusal(path, f"another guard ({new.input} now gets another verdict)")
        if not doubt.is_unchanged and not (is_alike and new.flagged == old.flagged):
            raise DepthguardError(
                f"cannot resume {path}: {new.input} now gets another verdict, so it has changed, or this is "
                "another guard; scan again without --resume"
            )


def _refusal(path: Path, cause: str) -> DepthguardError:
    return DepthguardError(
        f"cannot resume {path}, which was written with {cause}: repeat the first command, or change --out"
    )
