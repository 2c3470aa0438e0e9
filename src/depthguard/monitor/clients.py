"""What is remembered of each client."""

import math
from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from depthguard.monitor.bets import BETS


@dataclass(slots=True)
class Client:
    turns: int = 0
    wealth: np.ndarray = field(default_factory=lambda: np.zeros(BETS))
    seen: float = -math.inf


class Clients:
    """Marks are kept apart, so that no number of new clients pushes one out. Each part is oldest first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.records: OrderedDict[int, Client] = OrderedDict()
        self.marks: OrderedDict[int, float] = OrderedDict()  # the time of each marked client's last offence

    def visit(self, client: int, now: float) -> Client:
        record = self.records.pop(client, None) or Client()
        record.seen = now

        self.records[client] = record
        if len(self.records) > self.capacity:
            self.records.popitem(last=False)

        return record

    def mark(self, client: int, now: float) -> None:
        self.marks.pop(client, None)

        self.marks[client] = now
        if len(self.marks) > self.capacity:
            self.marks.popitem(last=False)

    def forget_before(self, time: float) -> None:
        while self.records and next(iter(self.records.values())).seen < time:
            self.records.popitem(last=False)

        while self.marks and next(iter(self.marks.values())) < time:
            self.marks.popitem(last=False)

    def arrays(self) -> dict[str, np.ndarray]:
        records = self.records.values()

        return {
            "id": np.array(list(self.records), np.int64),
            "turns": np.array([record.turns for record in records], np.int64),
            "wealth": np.array([record.wealth for record in records]).reshape(-1, BETS).T,
            "seen": np.array([record.seen for record in records], np.float64),
        }

    def mark_arrays(self) -> dict[str, np.ndarray]:
        return {
            "id": np.array(list(self.marks), np.int64),
            "time": np.array(list(self.marks.values()), np.float64),
        }

    def restore(self, records: dict[str, np.ndarray], marks: dict[str, np.ndarray]) -> None:
        """From what ``arrays`` and ``mark_arrays`` gave."""
        for row, client in enumerate(records["id"].tolist()):
            record = self.visit(client, float(records["seen"][row]))
            record.turns = int(records["turns"][row])
            record.wealth = records["wealth"][:, row].copy()

        for client, time in zip(marks["id"].tolist(), marks["time"].tolist(), strict=True):
            if time > self.marks.get(client, -math.inf):
                self.mark(client, time)
