"""HAMPER's tables (Picot et al. 2023). Attacks are judged as 8-bit images."""

from dataclasses import dataclass
from statistics import mean

from benchmarks import common
from benchmarks.papers import controls, costs, pictures, published
from benchmarks.papers.aware import TWO_DRAWS, aware
from benchmarks.papers.plan import TITLES, Plan, Sizes, beside
from benchmarks.papers.study import Row, blind, facts
from depthguard.attacks.registry import Attack
from depthguard.evaluation.suites import hamper_paper, norm_name

# The larger networks cost two or three times as much for each image.
SIZES = {
    "cifar10": Sizes(clean=1000, images=124, fitting=150),
    "cifar100": Sizes(clean=400, images=79, fitting=56, fusion="fusion:effort=quick"),
    "tiny-imagenet": Sizes(clean=400, images=120, fitting=128, fusion="fusion:effort=quick"),
    "svhn": Sizes(clean=1000, images=124, fitting=150),
}
AWARE = ("hamper", TWO_DRAWS, "lid", "kd-bu:passes=10", "mahalanobis:step=0")
BLIND = ("hamper", "nss", "jtla")

NORMS = ("L1", "L2", "L∞", "no norm")
HARDER_CW = ["cw:confidence=30", "cw:target=next"]
NOT_ON_TINY_IMAGENET = ("deepfool:steps=100", "cw:norm=2", "hopskipjump")  # as in the paper

# Our settings, each with the form that the authors' script gives it.
AUTHORS_FORMS = {
    "pgd:norm=1,eps=10,steps=50": "dense-pgd:norm=1,eps=10",
    "pgd:norm=1,eps=20,steps=20": "dense-pgd:norm=1,eps=20",
    "spatial:rotation=30,shift=8": "one-transform",
}
FOR_SHORTCUTS = ["fgsm:eps=0.0315", "pgd:norm=2,eps=0.5,steps=20"]
PAPERS_FITTING = 1000


@dataclass(frozen=True)
class Results:
    """One data set's rows, each under its scenario and detector, such as "blind nss"."""

    data: str
    specs: list[str]
    rows: dict[str, Row]

    @property
    def columns(self) -> dict[str, list[str]]:
        by_norm = {norm: [s for s in self.specs if norm_name(Attack.parse(s).norm) == norm] for norm in NORMS}

        return by_norm | {"all": self.specs}

    @property
    def fusion(self) -> str:
        return next(name for name in self.rows if name.startswith("blind fusion"))

    def published(self, name: str) -> dict[str, float]:
        return published.by_setting(self.data, paper_name(name), self.specs)

    def means(self, name: str, row: Row | None = None) -> list[str | None]:
        """The AUROC in each column, of the detector's row or of a control's."""
        row = row or self.rows[name]
        paper = [published.mean_of(self.published(name), specs) for specs in self.columns.values()]
        if "mahalanobis" in name:
            paper = published.MAHALANOBIS[self.data]

        ours = [common.auroc([row[spec] for spec in specs]) for specs in self.columns.values()]

        return list(map(beside, ours, paper))


def paper_name(name: str) -> str:
    return name.partition(":")[0].replace(TWO_DRAWS, "hamper")


def label(name: str) -> str:
    scenario, detector = name.split(" ", 1)
    spec, _, remark = detector.partition(", ")

    return ", ".join(filter(None, [f"`{spec}`", scenario, remark]))


def settings(data: str) -> list[str]:
    specs = hamper_paper((3, 32, 32), 100 if data in ("cifar100", "tiny-imagenet") else 10)

    return [spec for spec in specs if data != "tiny-imagenet" or spec not in NOT_ON_TINY_IMAGENET]


def measure(plan: Plan, data: str, specs: list[str]) -> Results:
    sizes = plan.sizes[data]
    rows = plan.each(aware, data, {f"aware {name}": (name, specs, sizes.fitting) for name in AWARE})
    rows |= plan.each(blind, data, {f"blind {name}": (name, specs) for name in (*BLIND, sizes.fusion)})

    return Results(data, specs, rows)


def print_means(plan: Plan, studied: list[Results]) -> None:
    rows = []
    for results in studied:
        found = plan.one(facts, results.data)
        fewest = min(
            metrics["successes"] if metrics else 0 for metrics in results.rows[results.fusion].values()
        )
        counts = (found["clean"], found["attacked"], fewest, plan.sizes[results.data].fitting)
        rows.append([TITLES[results.data], 100 * found["accuracy"], *counts])

    header = ["Data", "Accuracy", "Negatives", "Attacked", "Fewest successes", "Attacked to learn from"]
    common.table(header, rows, "HAMPER: the images")

    for results in studied:
        rows = []
        for name, row in results.rows.items():
            fpr = mean(100 * metrics["fpr_at_95_tpr"] for metrics in row.values() if metrics)
            rows.append([label(name), *results.means(name), fpr])

        title = TITLES[results.data]
        common.table([title, *results.columns, "FPR at 95% TPR"], rows, f"HAMPER 1, 2 and 9: {title}")


def print_settings(results: Results) -> None:
    paper = {name: results.published(name) for name in results.rows}

    rows = []
    for spec in results.specs:
        cells = [
            beside(common.auroc([row[spec]]), paper[name].get(spec)) for name, row in results.rows.items()
        ]
        fusion = results.rows[results.fusion][spec]
        rows.append([f"`{spec}`", fusion["successes"] if fusion else 0, *cells])

    title = f"HAMPER 5 to 8: {TITLES[results.data]}"
    common.table(["Attack", "Successes", *map(label, results.rows)], rows, title)


def print_harder_cw(plan: Plan) -> None:
    rows = []
    for name, row in measure(plan, "cifar10", HARDER_CW).rows.items():
        paper = published.HARDER_CW.get(paper_name(name), (None, None))
        rows.append([label(name), *map(beside, (common.auroc([row[spec]]) for spec in HARDER_CW), paper)])

    common.table(["Detector", *(f"`{spec}`" for spec in HARDER_CW)], rows, "HAMPER 10")


def print_square(plan: Plan) -> None:
    detectors = ("hamper", "nss", plan.sizes["cifar10"].fusion)

    rows = []
    for name, runs in plan.each(
        costs.adaptive_square, "cifar10", {name: (name,) for name in detectors}
    ).items():
        rows += [
            [f"`{name}`: fools the model", *(100 * run["fools"] for run in runs)],
            ["and passes at 5%", *(100 * run["passes"] for run in runs)],
            ["AUROC", *(common.auroc([run["metrics"]]) for run in runs)],
        ]

    common.table(["α", *map(str, costs.ALPHAS)], rows, "HAMPER 3")


def print_times(plan: Plan) -> None:
    detectors = (*published.SECONDS, plan.sizes["cifar10"].fusion)

    rows = []
    for name, cost in plan.each(costs.times, "cifar10", {name: (name,) for name in detectors}).items():
        rows.append(
            [f"`{name}`", f"{cost['fit']:.0f}×", f"{cost['check']:.1f}×", *published.SECONDS.get(name, "––")]
        )

    common.table(["Detector", "Fit", "Check", "Published: fit, s", "Test, s"], rows, "HAMPER 4")


def print_blind_controls(plan: Plan, results: Results) -> None:
    case = (results.specs, plan.sizes["cifar10"].fitting)
    mixed = plan.each(controls.papers_mix, "cifar10", {name: (name, *case) for name in ("nss", "hamper")})
    draws = {"The same, from its parts": (*case, False), "The same, with two draws a setting": (*case, True)}

    rows = [[f"`{name}`, on the paper's mix", *results.means(f"blind {name}", mixed[name])] for name in mixed]
    for name, row in plan.each(controls.blind_draws, "cifar10", draws).items():
        rows.append([name, *results.means("blind hamper", row)])
    common.table(["Blind", *results.columns], rows, "Control: the paper's mix, and its draws")

    aurocs = [100 * auroc for auroc in plan.one(controls.unchanged_twice, "cifar10")]
    common.table(
        ["Positives", "One draw", "Two draws"], [["The clean images", *aurocs]], "Control: no attack"
    )


def print_regression_control(plan: Plan) -> None:
    """The blind controls again, with the authors' regression. It needs no other table's results."""
    results = Results("cifar10", settings("cifar10"), {})
    case = (results.specs, plan.sizes["cifar10"].fitting)
    draws = {"One draw": (*case, False, True), "Two draws a setting": (*case, True, True)}

    measured = plan.each(controls.blind_draws, "cifar10", draws)
    rows = [[name, *results.means("blind hamper", row)] for name, row in measured.items()]

    common.table(["With their regression", *results.columns], rows, "Control: the authors' regression")


def print_forms_control(plan: Plan, results: Results) -> None:
    theirs = measure(plan, "cifar10", list(AUTHORS_FORMS.values()))
    names = [name for name in results.rows if results.published(name) and TWO_DRAWS not in name]

    rows = []
    for ours, form in AUTHORS_FORMS.items():
        cells = [
            beside(common.auroc([theirs.rows[name][form]]), results.published(name)[ours]) for name in names
        ]
        rows += [
            [f"`{ours}`", *(common.auroc([results.rows[name][ours]]) for name in names)],
            [f"`{form}`", *cells],
        ]

    common.table(["Attack", *map(label, names)], rows, "Control: the authors' forms of two attacks")


def print_shortcuts_control(plan: Plan, results: Results) -> None:
    """The tables above learn from fewer attacks than the paper's, and give `kd-bu` fewer passes."""
    fitting = plan.sizes["cifar10"].fitting
    fuller = {
        "aware hamper": ("hamper", FOR_SHORTCUTS, PAPERS_FITTING),
        "aware lid": ("lid", FOR_SHORTCUTS, PAPERS_FITTING),
        "aware kd-bu:passes=10": ("kd-bu", FOR_SHORTCUTS, fitting),
    }

    rows = []
    for name, row in plan.each(aware, "cifar10", fuller).items():
        pairs = [(results.rows[name][spec], row[spec]) for spec in FOR_SHORTCUTS]
        change = "50 passes" if "kd-bu" in name else f"{PAPERS_FITTING:,} attacked"
        rows.append([label(name), change, *(f"{common.auroc([a])} → {common.auroc([b])}" for a, b in pairs)])

    common.table(
        ["Detector", "With", *(f"`{spec}`" for spec in FOR_SHORTCUTS)], rows, "Control: our shortcuts"
    )


def print_cifar10(plan: Plan, results: Results) -> None:
    """The tables and figures that the paper has for CIFAR-10 alone, and the controls."""
    print_harder_cw(plan)
    print_square(plan)
    print_times(plan)
    print_blind_controls(plan, results)
    print_forms_control(plan, results)
    print_shortcuts_control(plan, results)

    weights = plan.one(pictures.layer_weights, "cifar10", results.specs, plan.sizes["cifar10"].fitting)
    shown = {paper_name(name): row for name, row in results.rows.items() if TWO_DRAWS not in name}
    pictures.draw(plan.options.out / "papers/hamper.png", shown, weights)


def print_all(plan: Plan) -> list[str] | None:
    """Returns the paper's row of the summary, if CIFAR-10 was measured."""
    studied = [measure(plan, data, settings(data)) for data in plan.sizes]
    if not studied:
        return None

    print_means(plan, studied)
    for results in studied:
        print_settings(results)

    if "cifar10" not in plan.sizes:
        return None

    cifar10 = studied[0]
    print_cifar10(plan, cifar10)

    overall = [cifar10.means(name)[-1] for name in ("blind hamper", cifar10.fusion)]
    return ["HAMPER (halfspace-mass depth)", f"{len(cifar10.specs)} settings, blind", *overall]
