"""What the monitor marked, by cluster or by client, gathered in one pass and in bounded memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from depthguard.data.log_files import STRIP_IMAGES
from depthguard.review.sources import Placed

_MOST_KNOWN = 2000
_MOST_SHOWN = 20
_MOST_CLIENTS = 100  # that are told apart in one probe


@dataclass
class Probe:
    """The marked queries of one cluster, or those of one client that are in no cluster."""

    cluster: str | None
    tenant: str | None
    queries: int = 0
    flagged: int = 0  # by the guard
    first: float = math.inf
    last: float = -math.inf
    clients: list[str] = field(default_factory=list)
    strip: dict[object, Placed] = field(default_factory=dict)

    @property
    def has_more_clients(self) -> bool:
        return len(self.clients) == _MOST_CLIENTS


class Probes:
    """``has_picture`` says whether an entry's image can still be shown."""

    def __init__(self, has_picture: Callable[[Placed], bool]) -> None:
        self.monitored = 0
        self.unmonitored = 0
        self.marked = 0

        self._has_picture = has_picture
        self._probes: dict[tuple[str | None, ...], Probe] = {}

    def add(self, entry: Placed) -> None:
        self.monitored += entry.monitored is True
        self.unmonitored += entry.monitored is False
        if not entry.probing:
            return

        self.marked += 1
        self.illustrate(entry)

        probe = self._probe_of(entry)
        probe.queries += 1
        probe.flagged += entry.flagged
        probe.first = min(probe.first, entry.position)
        probe.last = max(probe.last, entry.position)

        is_new_client = entry.client is not None and entry.client not in probe.clients
        if is_new_client and not probe.has_more_clients:
            probe.clients.append(str(entry.client))

    def illustrate(self, entry: Placed) -> None:
        """Offer an image without counting it. A log keeps a probe's first ones, which may predate --since."""
        if not entry.probing:
            return

        strip = self._probe_of(entry).strip
        if len(strip) < STRIP_IMAGES and entry.identity not in strip and self._has_picture(entry):
            strip[entry.identity] = entry

    def shown(self) -> list[Probe]:
        """The largest."""
        ranked = sorted(self._probes.values(), key=lambda probe: -probe.queries)
        return [probe for probe in ranked[:_MOST_SHOWN] if probe.queries]

    def _probe_of(self, entry: Placed) -> Probe:
        key = (entry.tenant, entry.marked_cluster, None if entry.marked_cluster else entry.client)
        if key in self._probes:
            return self._probes[key]

        if len(self._probes) == _MOST_KNOWN:
            ranked = sorted(self._probes.items(), key=lambda item: item[1].queries)
            self._probes = dict(ranked[_MOST_KNOWN // 2 :])

        self._probes[key] = Probe(entry.marked_cluster, entry.tenant)
        return self._probes[key]
