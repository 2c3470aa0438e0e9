"""What the page says of any number of verdicts, gathered in one pass and in bounded memory."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, cycle, repeat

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
    """``most`` is the number of flagged images to show. ``has_picture`` is for the probes' strips."""

    def __init__(
        self, timeline: Timeline, most: int, has_picture: Callable[[Placed], bool] = lambda _: True
    ) -> None:
        self.timeline = timeline
        self.probes = Probes(has_picture)
        self.total = FlagCount()
        self.unread = 0
        self.highest_flagged = 0.0  # p-value
        self.p_values = [0] * P_VALUE_BINS
        self.guards: defaultdict[str, FlagCount] = defaultdict(FlagCount)
        self.flags_by_class: Counter[str] = Counter()
        self.flags_by_client: Counter[str] = Counter()

        self._most = most
        self._candidates: dict[object, Placed] = {}

    def add(self, entry: Placed) -> None:
        count = FlagCount(1, int(entry.flagged), entry.fpr or 0.0)
        self.total.add(count)
        self.timeline.add(entry.position, count)
        self.probes.add(entry)
        if entry.guard is not None:
            self.guards[entry.guard].add(count)

        # A bin includes its upper edge, as the threshold does.
        self.p_values[int(entry.p_value * P_VALUE_BINS - 1e-9)] += 1

        if entry.flagged:
            self._add_flag(entry)

    def shown(self) -> list[Placed]:
        """The lowest p-values, and among equals the latest. An image that came several times counts once."""
        ranked = sorted(self._candidates.values(), key=lambda entry: (entry.p_value, -entry.position))
        return ranked[: self._most]

    def _add_flag(self, entry: Placed) -> None:
        self.highest_flagged = max(self.highest_flagged, entry.p_value)
        self.flags_by_class[entry.predicted] += 1

        if entry.client is not None:
            self.flags_by_client[str(entry.client)] += 1
        if len(self.flags_by_client) > _MOST_NAMES:
            self.flags_by_client = Counter(dict(self.flags_by_client.most_common(_MOST_NAMES // 2)))

        self._candidates[entry.identity] = entry
        if len(self._candidates) > 2 * self._most:
            self._candidates = {kept.identity: kept for kept in self.shown()}
