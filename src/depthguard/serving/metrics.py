"""What an operator watches, in Prometheus's text format."""

import math
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, cast

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from depthguard.monitor.marks import CLIENT, LINKS
from depthguard.pipeline.rows import Row
from depthguard.serving.checker import Checker

_RECENT = 1000  # images behind the flagged share
_BATCH_BUCKETS = [2**power for power in range(11)]
_P_VALUE_BUCKETS = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
_HISTORY_GAUGES = {
    "queries": "Queries that the monitor remembers.",
    "clients": "Clients that it remembers.",
    "marked_clusters": "Clusters of near-duplicates that it holds to be probing.",
    "marked_clients": "Clients that it holds to be probing.",
}


class Metrics(Collector):
    """The counters of one service.

    Args:
        checker: Gives the guard that is serving.
        queued: Gives the number of images that await an answer.
        dropped: What the log could not write, by kind.
        block: P-values are counted in blocks of this many, so that no single one can be read off. With a
            monitor, so are marks and flags: a caller's flag that the guard did not raise is a mark.
        history: Gives the monitor's counts. None if there is no monitor.
    """

    def __init__(
        self,
        checker: Callable[[], Checker],
        queued: Callable[[], int],
        dropped: Mapping[str, int],
        block: int,
        history: Callable[[], Mapping[str, int]] | None = None,
    ) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        self._checker = checker
        self._dropped = dropped
        self._block = block
        self._history = history

        self._images = 0
        self._flagged = 0
        self._disputed = 0
        self._recent: deque[bool] = deque(maxlen=_RECENT)
        self._marked = {LINKS: 0, CLIENT: 0}
        self._unmonitored = 0
        self._uncounted: list[tuple[Checker, float, str | None]] = []
        self._series: dict[tuple[str, int], tuple[Counter, Histogram]] = {}
        self._p_values = [0] * len(_P_VALUE_BUCKETS)

        def add(kind: type, name: str, meaning: str, *labels: str, **options: Any) -> Any:
            return kind(f"depthguard_{name}", meaning, labels, registry=self.registry, **options)

        self._requests = add(Counter, "requests", "Requests answered.", "route", "status")
        self._seconds = add(Histogram, "request_seconds", "Time from arrival to answer.", "route")
        self.batches = add(Histogram, "batch_size", "Images in a batch.", buckets=_BATCH_BUCKETS)
        self.reload_failed = add(Gauge, "reload_failed", "1 if the last reload left the old guard serving.")
        add(Gauge, "queued_images", "Images accepted and not yet answered.").set_function(queued)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        if (route, status) not in self._series:  # finding them by their labels is slow
            self._series[route, status] = (self._requests.labels(route, status), self._seconds.labels(route))

        requests, durations = self._series[route, status]
        requests.inc()
        durations.observe(seconds)

    def count_verdicts(self, checker: Checker, rows: Sequence[Row]) -> None:
        for row in rows:
            p_value = cast(float, row.p_value)
            self._images += 1
            self._disputed += bool(row.disputed)
            self._uncounted.append((checker, p_value, (row.marked_by or "") if row.monitored else None))
            if self._history is None:
                self._count_flag(checker, p_value)

        if len(self._uncounted) >= self._block:
            for its_checker, p_value, test in self._uncounted:
                self._p_values[bisect_left(_P_VALUE_BUCKETS, p_value)] += 1
                its_checker.shift_tests.add(p_value)
                if self._history is not None:
                    self._count_flag(its_checker, p_value)
                    self._count_mark(test)
            self._uncounted.clear()

    def _count_flag(self, checker: Checker, p_value: float) -> None:
        is_flagged = p_value <= checker.guard.fpr
        self._flagged += is_flagged
        self._recent.append(is_flagged)

    def _count_mark(self, test: str | None) -> None:
        if test is None:
            self._unmonitored += 1
        elif test:
            self._marked[test] += 1

    def collect(self) -> Iterator[Metric]:
        checker = self._checker()
        share = sum(self._recent) / len(self._recent) if self._recent else math.nan

        yield CounterMetricFamily("depthguard_images", "Images checked.", self._images)
        yield CounterMetricFamily("depthguard_flagged", "Images flagged.", self._flagged)
        yield CounterMetricFamily("depthguard_disputed", "Answers disputed.", self._disputed)
        yield GaugeMetricFamily("depthguard_flagged_share", f"Of the last {_RECENT} images.", share)
        yield GaugeMetricFamily("depthguard_promised_fpr", "The false-alarm rate.", checker.guard.fpr)

        info = GaugeMetricFamily("depthguard_guard_info", "The guard in use.", labels=list(checker.facts))
        info.add_metric([str(value) for value in checker.facts.values()], 1)
        yield info

        buckets = list(zip(map(str, _P_VALUE_BUCKETS), accumulate(self._p_values), strict=True))
        buckets.append(("+Inf", sum(self._p_values)))
        yield HistogramMetricFamily("depthguard_p_value", "Uniform for clean images.", buckets)

        evidence = GaugeMetricFamily("depthguard_shift_evidence", "1 or more is an alarm.", labels=["test"])
        for test, value in checker.shift_tests.evidence.items():
            evidence.add_metric([test], value)
        yield evidence

        dropped = CounterMetricFamily("depthguard_log_dropped", "Not written to the log.", labels=["kind"])
        for kind, count in self._dropped.items():
            dropped.add_metric([kind], count)
        yield dropped

        if self._history is not None:
            yield from self._collect_marks(self._history())

    def _collect_marks(self, history: Mapping[str, int]) -> Iterator[Metric]:
        marked = CounterMetricFamily("depthguard_probing", "Images marked as probing.", labels=["test"])
        for test, count in self._marked.items():
            marked.add_metric([test], count)
        yield marked

        yield CounterMetricFamily(
            "depthguard_unmonitored", "Images answered without the monitor.", self._unmonitored
        )

        for name, meaning in _HISTORY_GAUGES.items():
            if name in history:
                yield GaugeMetricFamily(f"depthguard_monitor_{name}", meaning, history[name])


class CountRequests:
    """Middleware that counts requests by the name of their route, since paths are the client's to invent."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()
        answered = False

        def count(status: int) -> None:
            route = getattr(scope.get("endpoint"), "__name__", "other")
            self._metrics.count_request(route, status, time.perf_counter() - start)

        async def count_and_send(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                answered = True
                count(message["status"])
            await send(message)

        try:
            await self._app(scope, receive, count_and_send)
        except Exception:
            if scope["type"] == "http" and not answered:
                count(500)
            raise
