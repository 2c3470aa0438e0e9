"""Each group of tables as a queue of cases. What others wait for, or what takes longest, comes first."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from benchmarks.papers import cases, protocol
from benchmarks.papers.lab import Lab, Sizes
from benchmarks.papers.scoring import Row
from benchmarks.papers.two_draws import two_draws

Case = tuple[Any, ...]  # the data set, the measurement's name, and its arguments


def by_norm(data: str) -> list[Case]:
    attacks = protocol.hamper_attacks(data)
    slow_first = sorted(attacks, key=lambda spec: not spec.startswith(("hopskipjump", "cw", "deepfool")))
    taught = [(data, "aware", detector, spec) for detector in protocol.AWARE for spec in slow_first[::-1]]
    return [
        *((data, "fit", detector) for detector in protocol.BLIND[:5]),
        *((data, "attack", spec) for spec in slow_first),
        *taught[: len(attacks)],  # these keep the processes busy until the slow attacks are done
        *((data, "blind", detector) for detector in protocol.BLIND),
        *taught[len(attacks) :],
    ]


def harder_cw() -> list[Case]:
    attacks = protocol.HARDER_CW.values()
    return [
        *(("cifar10", "attack", spec) for spec in attacks),
        *(("cifar10", "blind_to_cw", detector) for detector in protocol.BLIND),
        *(("cifar10", "aware", detector, spec) for detector in protocol.AWARE for spec in attacks),
    ]


def square() -> list[Case]:
    alphas = (*protocol.ALPHAS, 0)
    return [
        ("cifar10", "square", detector, alpha) for alpha in alphas for detector in protocol.AGAINST_SQUARE
    ]


def attackdist(data: str) -> list[Case]:
    norms = protocol.COUNTER_ATTACKS
    attacks = [spec for norm in norms for spec in protocol.attackdist_attacks(data, norm)]
    return [
        (data, "counter", "L2", "brendel-bethge"),
        *((data, "float_attack", spec) for spec in attacks[1:]),
        *((data, "counter", "L∞", name) for name in norms["L∞"]),
        *((data, "fit", detector) for detector in protocol.attackdist_rivals(data)),
        # These need the Brendel-Bethge attack, which the first case makes.
        *((data, "counter", "L2", name) for name in norms["L2"][1:]),
        *((data, "rival", detector) for detector in protocol.attackdist_rivals(data)),
        (data, "float_attack", attacks[0]),
    ]


GROUPS: dict[str, Callable[[], list[Case]]] = {
    "hamper": lambda: by_norm("cifar10"),
    "two-draws": lambda: [("cifar10", "two_draws")],
    "cw": harder_cw,
    "attackdist": lambda: attackdist("cifar10"),
    "square": square,
    "hamper-cifar100": lambda: by_norm("cifar100"),
    "time": lambda: [("cifar10", "timed", *pair) for pair in protocol.TIMED],
    "attackdist-mnist": lambda: attackdist("mnist"),
}


def label(case: Case) -> str:
    return " ".join(map(str, case))


def queue(groups: list[str], done: Container[str] = ()) -> list[Case]:
    """The cases whose labels are not in ``done``, without early fits that none of them needs."""
    left = dict.fromkeys(case for group in groups for case in GROUPS[group]() if label(case) not in done)
    needed = {(case[0], case[2]) for case in left if case[1] in ("blind", "rival")}
    queued = [case for case in left if case[1] != "fit" or (case[0], case[2]) in needed]
    # foolbox compiles and solves on the CPU, so its cases start before all others.
    return sorted(queued, key=lambda case: case[1:] != ("counter", "L2", "brendel-bethge"))


@dataclass(frozen=True)
class Runner:
    """Runs a case, in any process."""

    sizes: Sizes
    device: str
    cache: Path

    __name__ = "case"  # `measure` names its files after what it calls

    def __call__(self, data: str, name: str, *arguments: Any) -> list[Row]:
        measurement = two_draws if name == "two_draws" else getattr(cases, name)
        try:
            rows = measurement(_lab(data, self.sizes, self.device, self.cache), *arguments)
            return [row | {"case": label((data, name, *arguments))} for row in rows]
        finally:
            torch.cuda.empty_cache()  # other processes share the GPU's memory


_lab = lru_cache(2)(Lab)
