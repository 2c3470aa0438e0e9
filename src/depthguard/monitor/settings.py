"""What the user chooses about a monitor."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from depthguard.errors import DepthguardError

_LEAST_CAPACITY = 100
_MOST_CAPACITY = 10_000_000  # each check reads all of them
_HIGHEST_RATE = 0.1


@dataclass(frozen=True)
class MonitorSettings:
    false_marks: float = 0.001  # the share of honest images that may be marked
    capacity: int = 100_000  # queries remembered, over all tenants and clients
    lifetime: float = 86_400.0  # seconds for which a query is remembered

    def __post_init__(self) -> None:
        if not isinstance(self.false_marks, Real) or not 0 < self.false_marks <= _HIGHEST_RATE:
            raise DepthguardError(
                f"false_marks={self.false_marks!r}: give a share above 0 and at most {_HIGHEST_RATE}, "
                "such as 0.001 for 0.1%"
            )

        if not isinstance(self.capacity, Integral) or self.capacity < _LEAST_CAPACITY:
            raise DepthguardError(
                f"capacity={self.capacity!r}: give a whole number of queries, at least {_LEAST_CAPACITY}"
            )

        if self.capacity > _MOST_CAPACITY:
            raise DepthguardError(f"capacity={self.capacity!r} is too large: give at most {_MOST_CAPACITY}")

        if not isinstance(self.lifetime, Real) or not 0 < self.lifetime <= math.inf:
            raise DepthguardError(f"lifetime={self.lifetime!r}: give a number of seconds above 0")
