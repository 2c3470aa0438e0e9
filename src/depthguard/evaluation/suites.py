"""Named lists of attacks. Each is a function of the images' shape and the number of classes."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from importlib.util import find_spec

from depthguard import specs
from depthguard.attacks.registry import Attack, customary_budget
from depthguard.data.uploads import working_side
from depthguard.errors import DepthguardError
from depthguard.evaluation.findings import Finding
from depthguard.models.preprocessing import Shape
from depthguard.numerics.norms import INF

# One view a step is enough for an attack of many steps, and costs no more than the plain attack.
_JITTER = "survive=jitter,views=1"
_WARP = "survive=warp,views=1"
_UPLOAD = "survive=jpeg+resize,views=1"


@dataclass(frozen=True)
class _Budgets:
    """What suits one kind of image. Budgets in L∞ are in levels of 255."""

    small: int
    usual: int
    faint: int  # small, yet enough for FGSM to fool most images
    l2: float
    l1: float
    query: int
    shift: int  # pixels, for `spatial`
    smooth: int
    flow: float  # pixels
    colour: int
    jittered_colour: int
    patch: float  # share of the image
    sparse: int  # pixels
    universal: int
    lesser: float = 0.5  # the share of a budget that a family's second setting gets


def _budgets(shape: Shape) -> _Budgets:
    if _like_digits(shape):
        return _Budgets(
            small=32,
            usual=64,
            faint=48,
            l2=2.0,
            l1=15.0,
            query=64,
            shift=3,
            smooth=64,
            flow=1.0,
            colour=96,
            jittered_colour=96,
            patch=0.1,
            sparse=12,
            universal=80,
            lesser=0.75,
        )

    l2 = customary_budget(2, shape)
    l1 = customary_budget(1, shape)
    side = math.sqrt(shape[1] * shape[2])
    if _large(shape):
        return _Budgets(
            small=1,
            usual=4,
            faint=1,
            l2=l2,
            l1=l1,
            query=12,
            shift=24,
            smooth=8,
            flow=0.6,
            colour=16,
            jittered_colour=12,
            patch=0.035,
            sparse=round(side),
            universal=16,
        )
    return _Budgets(
        small=2,
        usual=8,
        faint=2,
        l2=l2,
        l1=l1,
        query=8,
        shift=8,
        smooth=8,
        flow=0.6,
        colour=16,
        jittered_colour=12,
        patch=0.05,
        sparse=math.ceil(side / 4),
        universal=12,
    )


def query_budget(shape: Shape) -> float:
    """The L∞ budget of an attack by queries."""
    return _budgets(shape).query / 255


def quick(shape: Shape, n_classes: int) -> list[str]:
    """Pixel noise of every family that needs no second model, and the cheapest attacks of other shapes."""
    budget = _budgets(shape)
    return [
        f"fgsm:eps={budget.small}/255",
        f"fgsm:eps={budget.usual}/255",
        f"pgd:eps={budget.small}/255,steps=10",
        f"pgd:eps={budget.usual}/255,steps=10",
        f"pgd:norm=2,eps={budget.l2:.3g},steps=10",
        f"pgd:norm=1,eps={budget.l1:.0f},steps=10",
        "deepfool",
        f"diverse:eps={budget.usual}/255,steps=10",
        f"square:eps={budget.usual}/255,steps=200",
        f"spatial:shift={budget.shift}",
        f"smooth:eps={budget.smooth}/255,steps=10",
        f"flow:shift={budget.flow},steps=10",
        f"colour:eps={budget.colour}/255,steps=10",
    ]


def broad(shape: Shape, n_classes: int) -> list[str]:
    """One or two settings of every family that needs no second model."""
    budget = _budgets(shape)
    return [
        f"fgsm:eps={budget.faint}/255",
        f"fgsm:eps={budget.usual}/255",
        f"pgd:eps={budget.small}/255,steps=10",
        f"apgd:norm=2,eps={budget.l2:.3g},steps=20",
        "deepfool",
        "cw:confidence=5,steps=20,searches=2",
        f"square:eps={budget.query}/255,steps=300",
        f"nes:eps={budget.query}/255,steps=20,queries=20",
        f"spatial:shift={budget.shift // 2},fill=edge",
        f"diverse:eps={budget.usual * budget.lesser:g}/255",
        f"diverse:eps={budget.usual}/255,{_UPLOAD}",
        f"smooth:eps={budget.smooth}/255,{_JITTER}",
        f"smooth:eps={budget.smooth * budget.lesser:g}/255,scale=2,steps=20",
        f"flow:shift={budget.flow},steps=20,{_JITTER}",
        f"flow:shift={budget.flow * budget.lesser},steps=20",
        f"colour:eps={budget.jittered_colour}/255,{_JITTER}",
        f"colour:eps={budget.colour}/255,pieces=8,steps=20",
        f"patch:area={budget.patch},steps=40,{_JITTER}",
        f"patch:area={budget.patch * 0.7:.2g},steps=40",
        f"sparse:pixels={budget.sparse}",
        f"universal:eps={budget.universal}/255",
    ]


def uploads(shape: Shape, n_classes: int) -> list[str]:
    """Attacks on the file, through an encoder and the resize. Lengths are in the file's pixels."""
    side = max(shape[1:])
    shift = max(round(1.5 * side / 128, 1), 1)
    attacks = [
        "pgd:eps=3/255,steps=15,upload=png",
        "pgd:eps=4/255,steps=15,upload=jpeg75",
        f"smooth:eps=8/255,scale={max(side // 16, 4)},steps=15,upload=jpeg90",
        f"flow:shift={shift:g},steps=15,upload=jpeg90",
        "colour:eps=16/255,steps=15,upload=jpeg90",
        "patch:steps=15,upload=jpeg90",
        "cw:target=random,confidence=5,steps=15,searches=2,upload=png",
        "substitute:eps=16/255,upload=jpeg90",
        "fgsm:eps=16/255,upload=jpeg75",
        f"pgd:eps=6/255,steps=20,{_WARP},upload=jpeg90",
        f"smooth:eps=10/255,scale={max(side // 16, 4)},steps=20,{_WARP},upload=jpeg90",
        f"flow:shift={shift:g},steps=20,{_WARP},upload=jpeg90",
        "edits:upload=jpeg90",
    ]

    return [f"{spec},file_side={working_side(shape)}" for spec in attacks]


def hamper_paper(shape: Shape, n_classes: int) -> list[str]:
    """Picot et al. 2023, §4.1, with fewer steps in the iterated attacks."""
    linf = (0.0315, 0.0625, 0.125, 0.25, 0.3125, 0.5)
    l1: tuple[float, ...] = (5, 10, 15, 20, 25, 30, 40)
    l2: tuple[float, ...] = (0.125, 0.25, 0.3125, 0.5, 1, 1.5, 2)
    if n_classes >= 100:
        l1 = (40, 500, 1000, 1500, 2000, 2500, 5000)
        l2 = (5, 10, 15, 20, 30, 40, 50)

    return [
        # Only the small budgets leave images that more steps can still win.
        *(f"pgd:norm=1,eps={eps},steps={50 if eps <= 15 else 20}" for eps in l1),
        *(f"pgd:norm=2,eps={eps},steps={50 if eps < 0.5 else 20}" for eps in l2),
        "deepfool:steps=100",
        "cw:norm=2",
        "hopskipjump",
        *(f"pgd:eps={eps},steps=20" for eps in linf),
        *(f"bim:eps={eps},steps={min(round(320 * eps), 20)}" for eps in linf),
        *(f"fgsm:eps={eps}" for eps in linf),
        "cw:norm=inf,eps=0.3125",
        "square:eps=0.125,steps=200",
        "spatial:rotation=30,shift=8",
    ]


def attackdist_paper(shape: Shape, n_classes: int) -> list[str]:
    """The AttackDist paper's Appendix B: MNIST's budgets for small grey images, and else CIFAR-10's."""
    l2 = 3 if _like_digits(shape) else 0.35
    linf = 0.25 if _like_digits(shape) else 0.015
    return [
        *(f"{name}:norm=2,eps={l2}" for name in ("brendel-bethge", "cw", "deepfool")),
        f"pgd:eps={linf},steps=40",
        f"bim:eps={linf},steps=10",
        f"fgsm:eps={linf}",
    ]


def hard(shape: Shape, n_classes: int) -> list[str]:
    """The attacks that detectors miss most often."""
    unit = 8 if _like_digits(shape) else 1
    return [
        f"fgsm:eps={2 * unit}/255",
        f"diverse:eps={4 * unit}/255",
        f"diverse:eps={8 * unit}/255",
        f"transfer:eps={8 * unit}/255",
        f"square:eps={8 * unit}/255",
        "spatial",
    ]


@dataclass(frozen=True)
class Suite:
    attacks: Callable[[Shape, int], list[str]] = lambda shape, n_classes: []
    # How many test images are attacked, and how many are negatives, unless the caller says.
    attacked: int = 500
    clean: int | None = None
    note: Finding | None = None

    def sizes(self, shape: Shape) -> tuple[int, int | None]:
        """A suite that limits its clean images is meant to be quick, so it takes fewer large ones."""
        if self.clean and _large(shape):
            return self.attacked // 5, self.clean // 5
        return self.attacked, self.clean


_UNLIKE_THE_PAPER = Finding(
    "warning",
    "The suite departs from the paper",
    "CW L2 and HopSkipJump are unbounded here, and seek the smallest change that works; the paper lists 0.01 "
    "and 0.1 for them. BIM, PGD and CW take fewer steps. The spatial attack searches.",
)

SUITES = {
    "quick": Suite(quick, 200, 2000),
    "uploads": Suite(uploads, 100, 5000),
    "broad": Suite(broad),
    "hamper-paper": Suite(hamper_paper, note=_UNLIKE_THE_PAPER),
    "attackdist-paper": Suite(attackdist_paper),
    "hard": Suite(hard),
    "adaptive": Suite(attacked=200),
    "none": Suite(),
}

# What `compare` may train on.
SETTINGS = {
    "aware": "one guard for each attack, trained on that attack",
    "blind": "one guard, trained on a mix of attacks",
    "unseen": "one guard for each family of attacks, trained on the other families",
}


@dataclass(frozen=True)
class Planned:
    name: str  # short, and unique within a run
    spec: str
    attack: Attack


def plan(
    suite: Suite, extra: Iterable[str], shape: Shape, n_classes: int
) -> tuple[list[Planned], list[Finding]]:
    """The suite's attacks and then the user's, once each, and a finding for each that cannot run."""
    added = [Planned(spec, spec, _parse(spec, shape)) for spec in extra]
    findings = [suite.note] if suite.note else []
    planned = []

    for spec in suite.attacks(shape, n_classes):
        name = specs.split(spec)[0]
        if name == "transfer":
            if not any(item.attack.name == name for item in added):
                fix = f"It needs a second model: add --attack {spec},model=SOURCE,weights=FILE."
                findings.append(Finding("warning", "transfer was left out", fix))
        elif name == "brendel-bethge" and find_spec("foolbox") is None:
            fix = "It needs foolbox: install depthguard with its 'foolbox' extra."
            findings.append(Finding("warning", "brendel-bethge was left out", fix))
        else:
            planned.append(Planned(spec, spec, _parse(spec, shape)))

    return _distinct(planned + added), findings


def _distinct(planned: list[Planned]) -> list[Planned]:
    """Each attack once, under its short name. If an earlier one has that name, it keeps its spec."""
    distinct: dict[str, Planned] = {}
    for item in planned:
        short = _short_name(item.attack)
        taken = any(short == other.name for other in distinct.values())
        distinct.setdefault(item.attack.canonical, item if taken else replace(item, name=short))

    return list(distinct.values())


def norm_name(norm: float | None) -> str:
    if norm is None:
        return "no norm"
    return "L∞" if norm == INF else f"L{norm:g}"


def budget_text(norm: float | None, eps: float) -> str:
    """An L∞ budget in levels, if it is a whole number of them."""
    levels = eps * 255
    if norm == INF and abs(levels - round(levels)) < 1e-3:
        return f"{round(levels)}/255"
    return f"{eps:.4g}"


def _short_name(attack: Attack) -> str:
    words = [attack.name]
    if attack.norm is not None:
        words.append(norm_name(attack.norm))
    if attack.eps is not None:
        words.append(budget_text(attack.norm, attack.eps))
    if attack.survival:
        words.append(f"({'+'.join(attack.survival.changes)})")
    if attack.upload:
        words.append(f"as {attack.upload.encoder}")
    return " ".join(words)


def _parse(spec: str, shape: Shape) -> Attack:
    if specs.split(spec)[0] == "adaptive":
        raise DepthguardError(
            "adaptive is aimed at one guard: use --suite adaptive, or pass a file from `attack --against`"
        )

    # The customary budget in L1 or L2 grows with each file.
    attack = Attack.parse(spec)
    return attack if attack.upload and attack.norm != INF else attack.for_images(shape)


def _like_digits(shape: Shape) -> bool:
    return shape[0] == 1 and max(shape[1:]) <= 32


def _large(shape: Shape) -> bool:
    return math.prod(shape[1:]) > 100**2
