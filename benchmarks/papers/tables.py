"""The Markdown tables, from the cases' results alone. A missing case shows as a dash."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, pstdev
from typing import Any

from benchmarks.common import table
from benchmarks.papers import protocol, published
from benchmarks.papers.scoring import Row
from benchmarks.papers.two_draws import SAME_IMAGES, SETTINGS
from depthguard import specs
from depthguard.attacks.registry import Attack
from depthguard.evaluation.suites import norm_name

_NORMS = ("L1", "L2", "L∞", "no norm")
_OF_THE_MIX = {
    "TNR@99": "tnr_at_99_tpr",
    "TNR@90": "tnr_at_90_tpr",
    "AUPR": "aupr",
    "accuracy": "best_accuracy",
}
_SETTINGS = ("aware", "blind")


class Results:
    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = {(r["data"], r["setting"], r["detector"], r["attack"]): r for r in rows}

    def __call__(self, data: str, setting: str, detector: str, attack: str) -> Row:
        return self._rows.get((data, setting, detector, attack), {})


def by_norm(results: Results, data: str) -> None:
    attacks = protocol.hamper_attacks(data)
    groups = [[spec for spec in attacks if norm_name(Attack.parse(spec).norm) == norm] for norm in _NORMS]

    def ours(setting: str, detector: str) -> list[Any]:
        found = [[results(data, setting, detector, spec) for spec in group] for group in (*groups, attacks)]
        aurocs = [row["auroc"] for row in found[-1] if "auroc" in row]
        return [*map(_mean, found), *((pstdev(aurocs), min(aurocs)) if aurocs else (None, None))]

    header = ["Detector", *_NORMS[:3], "No norm", "All", "σ of AUROC", "Worst AUROC"]
    for number, setting in enumerate(_SETTINGS, 1):
        print(f"HAMPER's Tables {number} and 9, {data}, {setting}: AUROC (FPR at 95% TPR)\n")
        table(header, _beside(setting, ours, published.BY_NORM[data], len(header)))


def harder_cw(results: Results) -> None:
    def ours(setting: str, detector: str) -> list[Any]:
        return [_mean([results("cifar10", setting, detector, spec)]) for spec in protocol.HARDER_CW.values()]

    for setting in _SETTINGS:
        print(f"HAMPER's Table 10, cifar10, {setting}: AUROC (FPR at 95% TPR)\n")
        table(["Detector", *protocol.HARDER_CW], _beside(setting, ours, published.HARDER_CW, 3))


def square(results: Results) -> None:
    def line(detector: str, alpha: float) -> list[Any]:
        row = results("cifar10", "square", detector, f"alpha={alpha}")
        return [f"`{detector}`", f"{alpha:g}", _rate(row, "fooled"), _mean([row]), _rate(row, "evaded")]

    print("HAMPER's Table 3, cifar10, adaptive Square\n")
    table(
        ["Detector", "α", "Fools the model, %", "AUROC (FPR at 95% TPR)", "Fools it and passes, %"],
        [line(detector, alpha) for detector in protocol.AGAINST_SQUARE for alpha in (0, *protocol.ALPHAS)],
    )


def times(results: Results) -> None:
    lines, machines = [], set()
    for setting, detector in protocol.TIMED:
        ours: list[Any] = [None] * 3
        if row := results("cifar10", "time", detector, setting):
            ours = [row["fit_s"], 1e6 * row["check_s"] / row["clean"], row["check_s"] / row["forward_s"]]
            machines.add(row["machine"])
        lines.append(
            [f"`{detector}`", setting, *ours, *published.SECONDS.get((setting, detector), [None] * 2)]
        )
    print(f"HAMPER's Table 4, cifar10, on {' and '.join(sorted(machines)) or 'no machine yet'}\n")
    header = ["Detector", "Setting", "Fit, s", "Check, µs an image", "Check / forward pass"]
    table([*header, "Published training, s", "Published testing, s"], lines)


def two_draws(results: Results) -> None:
    print("The two-draw control, cifar10: attack-aware AUROC of `hamper`\n")
    table(
        ["Positives", *(setting.capitalize() for setting in SETTINGS)],
        [
            [_code(name), *(results("cifar10", setting, "hamper", name).get("auroc") for setting in SETTINGS)]
            for name in (SAME_IMAGES, *protocol.two_draw_attacks())
        ],
    )


def attackdist(results: Results, data: str) -> None:
    attacks = {norm: protocol.attackdist_attacks(data, norm) for norm in protocol.COUNTER_ATTACKS}
    names = [name for counter_attacks in protocol.COUNTER_ATTACKS.values() for name in counter_attacks]
    rates = [_rate(results(data, "float attack", "", spec), "fooled") for n in attacks for spec in attacks[n]]
    print(f"AttackDist's Table 4, {data}: success, %\n")
    table(["", *names], [["Measured", *rates], ["*Published*", *published.SUCCESS[data]]])
    for (norm, counter_attacks), number in zip(
        protocol.COUNTER_ATTACKS.items(), (5, 6) if data == "mnist" else (1, 2), strict=True
    ):
        detectors = {name: protocol.counter_attack(name) for name in counter_attacks}
        detectors |= {specs.split(spec)[0]: spec for spec in protocol.attackdist_rivals(data)}
        lines = []
        for name, detector in detectors.items():
            rows = [results(data, "float", detector, spec) for spec in (*attacks[norm], f"{norm} mix")]
            ours = [row.get("auroc") for row in rows] + [rows[-1].get(key) for key in _OF_THE_MIX.values()]
            theirs = published.ATTACKDIST[data, norm].get(name, [None] * len(ours))
            lines.append([f"`{detector}`", *map(_with_published, ours, theirs)])
        print(f"AttackDist's Table {number}, {data}, {norm}: measured [published]\n")
        header = [f"AUROC, {name}" for name in (*counter_attacks, "mix")]
        table(["Detector", *header, *(f"{metric}, mix" for metric in _OF_THE_MIX)], lines)


TABLES: dict[str, Callable[[Results], None]] = {
    "hamper": lambda results: by_norm(results, "cifar10"),
    "two-draws": two_draws,
    "cw": harder_cw,
    "attackdist": lambda results: attackdist(results, "cifar10"),
    "square": square,
    "hamper-cifar100": lambda results: by_norm(results, "cifar100"),
    "time": times,
    "attackdist-mnist": lambda results: attackdist(results, "mnist"),
}


def _beside(
    setting: str, ours: Callable[[str, str], list[Any]], theirs: dict[tuple[str, str], Any], columns: int
) -> Iterator[list[Any]]:
    """Each detector's line, with the published one under it. Our own detectors are never told the attack."""
    for detector in protocol.AWARE if setting == "aware" else protocol.BLIND:
        yield [f"`{detector}`", *ours(setting, detector)]
        if pairs := theirs.get((setting, detector)):
            cells = ["*published*", *(f"*{auroc:.1f} ({fpr:.1f})*" for auroc, fpr in pairs)]
            yield cells + [""] * (columns - len(cells))
    for detector in protocol.FUSIONS if setting == "aware" else ():
        yield [f"`{detector}`, blind", *ours("blind", detector)]


def _mean(rows: Sequence[Row]) -> str | None:
    """A mean that lacks some of its attacks says so."""
    scored = [row for row in rows if "auroc" in row]
    if not scored:
        return "no successes" if rows and all(rows) else None
    text = "{:.1f} ({:.1f})".format(
        *(fmean(row[key] for row in scored) for key in ("auroc", "fpr_at_95_tpr"))
    )
    return text if len(scored) == len(rows) else f"{text}, {len(scored)} of {len(rows)}"


def _rate(row: Row, count: str) -> float | None:
    return 100 * row[count] / row["tried"] if row.get("tried") else None


def _with_published(ours: float | None, theirs: int | None) -> str:
    return ("–" if ours is None else f"{ours:.1f}") + ("" if theirs is None else f" [{theirs}]")


def _code(name: str) -> str:
    return name.capitalize() if name == SAME_IMAGES else f"`{name}`"
