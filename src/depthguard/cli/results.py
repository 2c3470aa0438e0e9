"""An evaluation's results in the terminal."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.table import Column, Table

from depthguard.cli.terminal import say


def show(results: Mapping[str, Any], out: Path, report: bool) -> None:
    for name, guard in results["guards"].items():
        say(name if name == guard["detector"] else f"{name} ({guard['detector']})")
        if guard["attacks"]:
            say(_attacks(results["attacks"], guard))
        if results["suite"] == "adaptive":
            for norm, study in guard["adaptive"]["norms"].items():
                say(_adaptive(float(norm), study))
        benign = ", ".join(f"{change} {item['rate']:.1%}" for change, item in guard["benign"].items())
        say(f"False alarms: clean {guard['false_alarms']['rate']:.1%}, {benign}")
        say("\n" + "\n".join(guard["verdict"]) + "\n")
    if len(results["guards"]) > 1 and all(guard["groups"] for guard in results["guards"].values()):
        say(_side_by_side(results["guards"]))
        say()
    for finding in results["findings"]:
        if finding["level"] != "ok":
            whose = f" ({finding['guard']})" if finding["guard"] and len(results["guards"]) > 1 else ""
            say(f"{finding['level']}: {finding['title']}{whose}. {finding['text']}")
    say(f"Wrote {out / 'results.json'}" + (f" and {out / 'report.html'}" if report else ""))


def _table(first: str, *others: str) -> Table:
    return Table(
        Column(first, overflow="fold"), *(Column(name, justify="right") for name in others), box=None
    )


def _attacks(facts: Mapping[str, Any], guard: Mapping[str, Any]) -> Table:
    table = _table("attack", "fooled", "AUROC [95%]", "FPR@95", "caught", "evaded")

    def add(name: str, success: Mapping[str, Any], item: Mapping[str, Any] | None) -> None:
        fooled = f"{success['count']}/{success['of']}"
        if item is None:
            table.add_row(name, fooled, "no successes")
            return
        area = fpr = "–"
        if "auroc" in item:
            low, high = item["intervals"]["auroc"]
            area, fpr = (
                f"{100 * item['auroc']:.1f} [{100 * low:.1f}, {100 * high:.1f}]",
                f"{item['fpr_at_95_tpr']:.1%}",
            )
        table.add_row(
            name, fooled, area, fpr, *(f"{item[key]['rate']:.1%}" for key in ("detected", "evaded"))
        )

    for name, item in guard["attacks"].items():
        add(name, facts[name]["success"], item)
    if len(facts) > 1 and guard["worst_case"]:
        for name, group in guard["groups"].items():
            mean, spread = group["mean"], group["std"]["auroc"]
            rates = (f"{mean[key]:.1%}" for key in ("fpr_at_95_tpr", "detected", "evaded"))
            if group["attacks"] > 1:
                area = f"{100 * mean['auroc']:.1f} ± {100 * spread:.1f}"
                table.add_row(f"mean, {name}", "", area, *rates, style="bold")
        add("worst case per image", guard["worst_case"]["success"], guard["worst_case"])
    return table


def _side_by_side(guards: Mapping[str, Any]) -> Table:
    table = _table("mean AUROC (FPR@95)", *next(iter(guards.values()))["groups"])
    for name, guard in guards.items():
        means = (group["mean"] for group in guard["groups"].values())
        table.add_row(name, *(f"{100 * m['auroc']:.1f} ({100 * m['fpr_at_95_tpr']:.1f})" for m in means))
    return table


def _adaptive(norm: float, study: Mapping[str, Any]) -> Table:
    from depthguard.evaluation.suites import budget_text, norm_name
    from depthguard.evaluation.verdict import ATTACKERS, price_text

    budgets = (budget_text(norm, eps) for eps in study["budgets"])
    table = _table(f"evaded in {norm_name(norm)}", *budgets, "price")
    for name, attacker in study["attackers"].items():
        table.add_row(ATTACKERS[name], *(f"{rate:.0%}" for rate in attacker["evaded"]), price_text(attacker))
    return table
