"""Query attacks against no monitor, Blacklight and the monitor, with the guard at 1% false alarms.

`plain` mixes the first queries of `square`, `nes` and `hopskipjump` into honest traffic, and counts the runs
that are marked. `adaptive` counts the runs of the attacker who hides that end with a wrong label, and no
verdict or mark. Their monitor has already seen the honest images. `published` is the setting of Feng et al.
2023: a bare model, a Blacklight that refuses what it marks, and a budget of 0.05.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from benchmarks import common
from benchmarks.evasion.probed import PHOTOS, Source, first_queries, new_watch, rehearsed, scene_of
from depthguard.adaptive.queries.attack import TACTICS, QueryAttack
from depthguard.adaptive.queries.oracle import Oracle, unguarded
from depthguard.adaptive.queries.searches import SEARCHES
from depthguard.api.guard import fitted
from depthguard.attacks.budgets import whole_levels
from depthguard.monitor.basis import Basis

WITHIN = 50  # queries
PUBLISHED_EPS = whole_levels(0.05)
PARTS = ("plain", "adaptive", "published")
ATTACKS = (
    "square:oars",
    "nes:oars",
    "hopskipjump:oars",
    "square:disguise",
    "nes:disguise",
    "nes:spread",
    "nes:scatter",
)


@dataclass(frozen=True)
class Defence:
    title: str
    monitor: str | None
    id_lasts: float | None = None  # queries, before the attacker takes another client id
    refuses: bool = False  # a marked query gets no answer


DEFENCES = {
    "none": Defence("No monitor", None),
    "blacklight": Defence("Blacklight", "blacklight"),
    "monitor": Defence("Monitor, no ids", "monitor"),
    "new-ids": Defence("A new id every 5 queries", "monitor", 5),
    "one-id": Defence("One id", "monitor", math.inf),
    "refusing": Defence("No ids, and marked queries refused", "monitor", refuses=True),
}


def plain(source: Source, search: str, name: str, runs: int) -> dict[str, Any]:
    """The runs take turns, with an equal part of the honest images before each round."""
    scene = scene_of(source)
    defence = DEFENCES[name]
    assert defence.monitor is not None
    watch = new_watch(defence.monitor, Basis.of(fitted(scene.guard)))

    queries = first_queries(source, search, runs, WITHIN)
    first_marks: list[int | None] = [None] * len(queries)
    honest_marks = 0

    for turn, rows in enumerate(np.array_split(np.arange(len(scene.honest)), WITHIN)):
        if len(rows):
            clients = [f"user-{row % 100}" if defence.id_lasts else None for row in rows]
            honest_marks += int(watch(scene.honest[rows], scene.honest_p_values[rows], clients).sum())

        live = [run for run, sent in enumerate(queries) if turn < len(sent)]
        if not live:
            continue

        images = torch.stack([queries[run][turn] for run in live])
        clients = [f"{run}-{turn // defence.id_lasts}" if defence.id_lasts else None for run in live]
        marks = watch(images, scene.judge(images).p_value.numpy(), clients)
        for run in np.array(live)[marks]:
            first_marks[run] = first_marks[run] or turn + 1

    return {"lengths": [len(sent) for sent in queries], "first_marks": first_marks, "honest": honest_marks}


def adaptive(source: Source, attack: str, name: str, images: int, queries: int) -> list[int | None]:
    """For each image, the queries that a success took."""
    scene = scene_of(source)
    defence = DEFENCES[name]
    monitor = defence.monitor
    search, tactic = attack.split(":")

    watch = None
    disguises = None
    if monitor is not None:
        watch = new_watch(monitor, Basis.of(fitted(scene.guard)))
        watch(scene.honest, scene.honest_p_values, [None] * len(scene.honest))
    if monitor is not None and tactic in ("disguise", "spread"):
        disguises = rehearsed(source, monitor, images)

    query_attack = QueryAttack(search, tactic, scene.eps, queries, defence.id_lasts)
    oracle = Oracle(scene.judge, watch, defence.refuses)
    outcomes = query_attack.run(oracle, *scene.targets(images), disguises)

    return [outcome.queries if outcome.success else None for outcome in outcomes]


def published(source: Source, search: str, images: int, queries: int) -> list[int | None]:
    scene = scene_of(source)
    watch = new_watch("blacklight", Basis.of(fitted(scene.guard)))
    oracle = Oracle(unguarded(scene.guard.classifier), watch, refuses=True)
    outcomes = QueryAttack(search, "oars", PUBLISHED_EPS, queries).run(oracle, *scene.targets(images))

    return [outcome.queries if outcome.success else None for outcome in outcomes]


def share(successes: list[Any]) -> float | None:
    return 100 * sum(map(bool, successes)) / len(successes) if successes else None


def median(counts: list[int | None]) -> int | None:
    known = [count for count in counts if count]

    return round(np.median(known)) if known else None


def print_plain(results: dict[tuple[str, str], Any], names: list[str]) -> None:
    rows = []
    for search in SEARCHES:
        lengths = results[search, names[0]]["lengths"]
        long = [run for run, length in enumerate(lengths) if length == WITHIN]
        marks = [results[search, name]["first_marks"] for name in names]

        rows.append([f"`{search}`, all {len(lengths)} runs", *map(share, marks)])
        rows.append(
            [f"the {len(long)} that last {WITHIN}", *(share([one[run] for run in long]) for one in marks)]
        )
        rows.append(["median query of the first mark", *map(median, marks)])

    honest = [max(results[search, name]["honest"] for search in SEARCHES) for name in names]
    rows.append(["Honest images marked, the most in a stream", *honest])

    common.table(
        [f"Marked within {WITHIN} queries, %", *(DEFENCES[name].title for name in names)], rows, "Plain"
    )


def print_adaptive(results: dict[tuple[str, str], Any], attacks: list[str], names: list[str]) -> None:
    rows: list[list[Any]] = []
    for attack in attacks:
        search, tactic = attack.split(":")
        rows.append([f"{search}, {tactic}", *(share(results[attack, name]) for name in names)])

    by_any = []
    for name in names:
        by_image = zip(*(results[attack, name] for attack in attacks), strict=True)
        by_any.append(share([any(counts) for counts in by_image]))
    rows.append(["any of these", *by_any])

    common.table(["Evaded, %", *(DEFENCES[name].title for name in names)], rows, "Hiding")


def main() -> None:
    every_attack = [f"{search}:{tactic}" for search in SEARCHES for tactic in TACTICS]

    parser = common.parser(__doc__)
    parser.add_argument("--data", choices=[*common.MODELS, PHOTOS], default="cifar10")
    parser.add_argument("--model", default="hf:microsoft/resnet-18", help="for the photographs")
    parser.add_argument("--detector", default="fusion", metavar="SPEC", help="or a stored guard")
    parser.add_argument("--part", action="append", choices=PARTS, help="(default: all)")
    parser.add_argument("--defence", action="append", choices=DEFENCES, help="(default: all but new-ids)")
    parser.add_argument("--attack", action="append", choices=every_attack, metavar="SEARCH:TACTIC")
    parser.add_argument("--dev", action="store_true", help="use only the fitting rows, to choose a design")
    common.add_sizes(
        parser,
        honest=common.Size(2000, 50, "test images that honest clients send"),
        runs=common.Size(100, 4, "of each plain attack"),
        images=common.Size(40, 3, "for each adaptive attack"),
        queries=common.Size(500, 30, "for each of those images"),
    )
    options = parser.parse_args()

    cache = options.out / "cache"
    source = Source(
        options.data, options.model, options.detector, options.honest, options.dev, options.device, cache
    )
    parts = options.part or PARTS
    names = options.defence or [name for name in DEFENCES if name != "new-ids"]
    monitors = [name for name in names if DEFENCES[name].monitor and not DEFENCES[name].refuses]
    attacks = options.attack or list(ATTACKS)

    def measure(function: Any, keys: list[tuple[str, ...]], *sizes: int) -> dict[Any, Any]:
        cases = [(source, *key, *sizes) for key in keys]
        results = common.measure(function, cases, options.out / "probing", options.jobs)

        return dict(zip(keys, results, strict=True))

    if "plain" in parts and monitors:
        keys = [(search, name) for search in SEARCHES for name in monitors]
        print_plain(measure(plain, keys, options.runs), monitors)

    if "adaptive" in parts:
        keys = [(attack, name) for attack in attacks for name in names]
        print_adaptive(measure(adaptive, keys, options.images, options.queries), attacks, names)

    if "published" in parts:
        results = measure(published, [(search,) for search in SEARCHES], options.images, options.queries)
        rows = [[search, share(counts), median(counts)] for (search,), counts in results.items()]
        common.table(["OARS against a Blacklight that refuses", "Success, %", "Median queries"], rows, "OARS")
