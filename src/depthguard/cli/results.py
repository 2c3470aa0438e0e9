"""An evaluation's results in the terminal. It imports the library, so commands import it as they run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from rich.table import Column, Table

from depthguard.cli.terminal import as_text, say
from depthguard.evaluation.metrics import rate_of
from depthguard.evaluation.schema import (
    AttackFacts,
    AttackResult,
    Count,
    GuardResult,
    LimitsResult,
    NormStudy,
    Results,
    WorstCase,
)
from depthguard.evaluation.suites import budget_text, norm_name
from depthguard.evaluation.wording import (
    ATTACKERS,
    TRAINED_ON,
    price_text,
    rate_text,
    stopped_rows,
    unresolved_text,
)

_CLASSES_SHOWN = 10


def show(returned: Mapping[str, Any], out: Path, report: bool) -> None:
    results = cast(Results, returned)
    guards = results["guards"]
    for name, guard in guards.items():
        _show_guard(name, guard, results)

    if len(guards) > 1 and all(guard["groups"] for guard in guards.values()):
        _show_table(_headlines(guards))
        _show_table(_areas(guards))

    for finding in results["findings"]:
        if finding["level"] != "ok":
            whose = f" ({finding['guard']})" if finding["guard"] and len(guards) > 1 else ""
            say(f"{finding['level']}: {finding['title']}{whose}. {finding['text']}")

    say(f"Wrote {out / 'results.json'}" + (f" and {out / 'report.html'}" if report else ""))
    if results["gate"]:
        _show_limits(results["gate"])

    for name, guard in guards.items():
        say("\n" + (f"{name}: " if len(guards) > 1 else "") + "\n".join(guard["advice"]["text"]))


def _show_guard(name: str, guard: GuardResult, results: Results) -> None:
    say(name if name == guard["detector"] else f"{name} ({guard['detector']})")
    if guard["attacks"]:
        _show_table(_caught(results["attacks"], guard))

    if results["suite"] == "adaptive" and guard["adaptive"]:
        for norm, study in guard["adaptive"]["norms"].items():
            _show_table(_adaptive(float(norm), study))

    _show_table(_false_alarms(guard))
    if "disputed" in guard["headline"]["stopped"] or guard["headline"]["stopped"]["flagged"]["honest"]:
        _show_table(_by_verdict(guard))
    say(_by_class(guard, results["model"]["class_names"]))
    if guard["unresolved_rates"]:
        say(unresolved_text(guard))

    say("\n" + "\n".join(guard["verdict"]) + "\n")


def _show_limits(limits: LimitsResult) -> None:
    say("The limits are kept." if limits["passed"] else "The limits are broken:")
    for failure in limits["failures"]:
        say(f"  {failure}")


def _show_table(table: Table) -> None:
    say(table)
    say()


def _table(first: str, *others: str) -> Table:
    columns = [Column(name, justify="right", overflow="fold") for name in others]

    return Table(Column(first, overflow="fold"), *columns, box=None, collapse_padding=True)


def _caught(facts: Mapping[str, AttackFacts], guard: GuardResult) -> Table:
    rates = guard["rates"].values()
    table = _table("flagged, %", *_rate_headings(guard), "trained on", "fooled", "AUROC")

    for name, result in guard["attacks"].items():
        fooled = _fraction(facts[name]["success"])
        if result is None:
            table.add_row(name, *("–" for _ in rates), "", fooled, "–")
        else:
            trained_on = TRAINED_ON[result["trained_on"]]
            table.add_row(name, *_caught_cells(result), trained_on, fooled, _points(result["auroc"]))

    if len(facts) < 2 or not guard["groups"]:
        return table

    means = [_points(at_rate["mean_caught"]) for at_rate in rates]
    table.add_row("mean", *means, "", "", _points(guard["groups"]["all"]["mean"]["auroc"]), style="bold")
    table.add_row("worst family", *(_points(at_rate["worst_family_caught"]) for at_rate in rates))

    worst = guard["worst_case"]
    if worst:
        fooled = _fraction(worst["success"])
        table.add_row("worst case per image", *_caught_cells(worst), "", fooled, _points(worst.get("auroc")))
        table.add_row(
            "any attack is not flagged", *(_share(at_rate["any_attack_passes"]) for at_rate in rates)
        )

    return table


def _false_alarms(guard: GuardResult) -> Table:
    rates = guard["rates"].values()
    table = _table("false alarms, %", *_rate_headings(guard), "trained on")

    table.add_row("clean", *(_share(at_rate["false_alarms"]) for at_rate in rates), style="bold")
    for edit, count in guard["benign"].items():
        shares = [_share(at_rate["benign"][edit]) for at_rate in rates]
        table.add_row(edit, *shares, TRAINED_ON[count["trained_on"]])

    return table


def _by_verdict(guard: GuardResult) -> Table:
    stopped = guard["headline"]["stopped"]
    columns = stopped if "disputed" in stopped else {"flagged": stopped["flagged"]}
    table = _table(f"at {rate_text(guard['headline']['fpr'])}, %", *columns)

    for title, counts in stopped_rows(list(columns.values())):
        table.add_row(as_text(title), *map(_share, counts))

    return table


def _by_class(guard: GuardResult, names: list[str] | None) -> str:
    clean = guard["headline"]["classes"]["clean"]
    flagged = guard["headline"]["classes"]["false_alarms"]

    predicted = [index for index, count in enumerate(clean) if count]
    predicted.sort(key=lambda index: (-flagged[index] / clean[index], -clean[index]))

    parts = []
    for index in predicted[:_CLASSES_SHOWN]:
        name = names[index] if names else index
        parts.append(f"{name}: {flagged[index]}/{clean[index]}")

    return (
        f"False alarms by class at {rate_text(guard['headline']['fpr'])}, highest first. {', '.join(parts)}"
    )


def _headlines(guards: Mapping[str, GuardResult]) -> Table:
    table = _table(
        "in percent", "at", "stopped", "worst family", "any attack gets past", "right answers lost"
    )
    for name, guard in guards.items():
        either = guard["headline"]["stopped"]["either"]
        worst = str(either["worst_family"])
        table.add_row(
            name,
            rate_text(guard["headline"]["fpr"]),
            _points(either["mean_caught"]),
            f"{_points(either['families'].get(worst))} ({worst})",
            _share(either["any_attack_passes"]),
            _share(either["right_answers"]),
        )

    return table


def _areas(guards: Mapping[str, GuardResult]) -> Table:
    first = next(iter(guards.values()))
    table = _table("mean AUROC (FPR@95)", *first["groups"])
    for name, guard in guards.items():
        means = [group["mean"] for group in guard["groups"].values()]
        cells = [f"{_points(mean['auroc'])} ({_points(mean['fpr_at_95_tpr'])})" for mean in means]
        table.add_row(name, *cells)

    return table


def _adaptive(norm: float, study: NormStudy) -> Table:
    budgets = [budget_text(norm, eps) for eps in study["budgets"]]
    table = _table(f"evaded in {norm_name(norm)}", *budgets, "price")
    for name, attacker in study["attackers"].items():
        evaded = [f"{share:.0%}" for share in attacker["evaded"]]
        table.add_row(ATTACKERS[name], *evaded, price_text(attacker))

    return table


def _rate_headings(guard: GuardResult) -> list[str]:
    return [f"at {rate_text(fpr)}" for fpr in guard["rates"]]


def _caught_cells(result: AttackResult | WorstCase) -> list[str]:
    return [_share(count) for count in result["caught"].values()]


def _fraction(count: Count) -> str:
    return f"{count['count']}/{count['of']}"


def _share(count: Count | None) -> str:
    return _points(rate_of(count) if count else None)


def _points(share: float | None) -> str:
    return "–" if share is None else f"{100 * share:.1f}"
