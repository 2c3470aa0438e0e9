"""What the page says of any number of verdicts, gathered in one pass and in bounded memory."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, cycle, repeat

from depthguard.numerics.noise import derive_key
from depthguard.review.probes import Probes
from depthguard.review.sources import Placed

P_VALUE_BINS = 20

_MOST_PERIODS = 72
_MOST_NAMES = 10_000


@dataclass
class FlagCount:
    images: int = 0
    flagged: int = 0
    promised: float = 0.0  # the sum of the false-alarm rates

    def add(self, other: "FlagCount") -> None:
        self.images += other.images
        self.flagged += other.flagged
        self.promised += other.promised

    @property
    def share(self) -> float:
        return self.flagged / self.images if self.images else 0.0

    @property
    def rate(self) -> float:
        return self.promised / self.images if self.images else 0.0


class Timeline:
    """Counts for periods of equal width, which widen by the next of ``factors`` when there are too many."""

    def __init__(self, width: int, factors: Iterator[int]) -> None:
        self.width = width
        self._factors = factors
        self._counts: defaultdict[int, FlagCount] = defaultdict(FlagCount)

    @classmethod
    def of_seconds(cls) -> "Timeline":
        """A second, ten, a minute, ten, an hour, six, a day, a week, and so on."""
        return cls(1, chain([10, 6, 10, 6, 6, 4, 7], repeat(2)))

    @classmethod
    def of_rows(cls) -> "Timeline":
        return cls(50, cycle([2, 5]))

    def add(self, position: float, count: FlagCount) -> None:
        period = int(position // self.width)
        is_new = period not in self._counts
        self._counts[period].add(count)

        while is_new and max(self._counts) - min(self._counts) >= _MOST_PERIODS:
            self._widen()

    def periods(self) -> dict[int, FlagCount]:
        """By where each starts, with the empty ones between."""
        span = range(min(self._counts), max(self._counts) + 1)
        return {period * self.width: self._counts[period] for period in span}

    def _widen(self) -> None:
        factor = next(self._factors)

        merged: defaultdict[int, FlagCount] = defaultdict(FlagCount)
        for period, count in self._counts.items():
            merged[period // factor].add(count)

        self._counts = merged
        self.width *= factor


class Summary:
    """It picks ``most`` flagged images, as many disputed ones, and a quarter as many that passed."""

    def __init__(
        self, timeline: Timeline, most: int, has_picture: Callable[[Placed], bool] = lambda _: True
    ) -> None:
        self.timeline = timeline
        self.probes = Probes(has_picture)
        self.total = FlagCount()
        self.disputed = 0
        self.unread = 0
        self.highest_flagged = 0.0  # p-value
        self.p_values = [0] * P_VALUE_BINS
        self.guards: defaultdict[str, FlagCount] = defaultdict(FlagCount)
        self.flags_by_class: Counter[str] = Counter()
        self.flags_by_client: Counter[str] = Counter()

        self._has_picture = has_picture
        self._most = {"flagged": most, "disputed": most, "passed": most // 4}
        self._candidates: dict[str, dict[object, Placed]] = {verdict: {} for verdict in self._most}

    def add(self, entry: Placed) -> None:
        count = FlagCount(1, int(entry.flagged), entry.fpr or 0.0)
        self.total.add(count)
        self.timeline.add(entry.position, count)
        self.probes.add(entry)
        if entry.guard is not None:
            self.guards[entry.guard].add(count)

        # A bin includes its upper edge, as the threshold does.
        self.p_values[int(entry.p_value * P_VALUE_BINS - 1e-9)] += 1

        self.disputed += bool(entry.disputed)
        if entry.flagged:
            self._add_flag(entry)

        # A log says which of the images that passed it has kept.
        is_kept = entry.sha256 is None or (entry.sampled and self._has_picture(entry))
        if entry.flagged or entry.disputed or (is_kept and not entry.probing):
            self._offer(entry)

    def shown(self) -> list[Placed]:
        """An image that came several times counts once, under its worst verdict."""
        shown: dict[object, Placed] = {}
        for entry in chain.from_iterable(map(self._best, self._most)):
            shown.setdefault(entry.identity, entry)

        return list(shown.values())

    def _add_flag(self, entry: Placed) -> None:
        self.highest_flagged = max(self.highest_flagged, entry.p_value)
        self.flags_by_class[entry.predicted] += 1

        if entry.client is not None:
            self.flags_by_client[str(entry.client)] += 1
        if len(self.flags_by_client) > _MOST_NAMES:
            self.flags_by_client = Counter(dict(self.flags_by_client.most_common(_MOST_NAMES // 2)))

    def _offer(self, entry: Placed) -> None:
        verdict = entry.verdict
        self._candidates[verdict][entry.identity] = entry
        if len(self._candidates[verdict]) > 2 * self._most[verdict]:
            self._candidates[verdict] = {kept.identity: kept for kept in self._best(verdict)}

    def _best(self, verdict: str) -> list[Placed]:
        return sorted(self._candidates[verdict].values(), key=_rank)[: self._most[verdict]]


def _rank(entry: Placed) -> tuple[float, float]:
    """The lowest p-value, and among equals the latest. Those that passed are in a fixed random order."""
    if entry.verdict == "passed":
        return derive_key(entry.identity), 0

    return entry.p_value if entry.flagged else entry.dispute_p_value or 0, -entry.position
