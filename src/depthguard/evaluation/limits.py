"""Limits that turn an evaluation into a pass or a fail, for CI."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

from depthguard.errors import DepthguardError
from depthguard.evaluation.findings import Finding
from depthguard.evaluation.metrics import rate_of
from depthguard.evaluation.schema import GuardFigures, LimitsResult


@dataclass(frozen=True)
class Limits:
    """Both limits hold at each guard's own false-alarm rate."""

    min_caught: float | None
    max_false_alarms: float | None

    @classmethod
    def of(cls, min_caught: float | None, max_false_alarms: float | None) -> "Limits | None":
        """None if no limit was given."""
        if min_caught is None and max_false_alarms is None:
            return None

        return cls(_share("min_caught", min_caught), _share("max_false_alarms", max_false_alarms))

    def judge(self, guards: Mapping[str, GuardFigures], findings: Sequence[Finding]) -> LimitsResult:
        failures = []
        for name, guard in guards.items():
            failures += [f"{name} {fault}." for fault in self._faults(guard)]

        for finding in findings:
            if finding.level == "failure":
                whose = f" for {finding.guard}" if finding.guard else ""
                failures.append(f"A self-check failed{whose}: {finding.title}.")

        return LimitsResult(
            min_caught=self.min_caught,
            max_false_alarms=self.max_false_alarms,
            passed=not failures,
            failures=failures,
        )

    def _faults(self, guard: GuardFigures) -> Iterator[str]:
        if self.min_caught is not None:
            caught = {name: result["detected"] for name, result in guard["attacks"].items() if result}
            if not caught:
                yield "met no attack that fools the model, so the share caught is unknown"

            for name, count in caught.items():
                if rate_of(count) < self.min_caught:
                    yield (
                        f"catches {count['count']} of {count['of']} ({rate_of(count):.1%}) on {name}, "
                        f"under the limit of {100 * self.min_caught:g}%"
                    )

        alarms = guard["false_alarms"]
        if self.max_false_alarms is not None and rate_of(alarms) > self.max_false_alarms:
            yield (
                f"flags {alarms['count']} of {alarms['of']} clean images ({rate_of(alarms):.1%}), "
                f"over the limit of {100 * self.max_false_alarms:g}%"
            )


def _share(name: str, value: float | None) -> float | None:
    if value is None:
        return None
    if not isinstance(value, Real) or not 0 <= value <= 1:
        raise DepthguardError(f"{name}={value!r} is not a share: give a number from 0 to 1, as 0.9 for 90%")

    return float(value)
