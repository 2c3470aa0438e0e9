"""Our attacks against foolbox's, ART's and pyautoattack's, at equal budgets and steps, on CIFAR-10.

The targets: a success rate at most 2 points below the oracle's (1 for apgd), a median distance at most 10%
above it, no more time, and 98% of minimal attacks still fooling the model as 8-bit images.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import foolbox
import numpy as np
import torch
from foolbox import attacks as fa
from torch import Tensor

import depthguard as dg
from benchmarks import common
from depthguard.attacks.budgets import round_outwards
from depthguard.attacks.problem import Problem
from depthguard.attacks.registry import Attack
from depthguard.data.arrays import to_uint8
from depthguard.numerics.noise import Noise
from depthguard.numerics.norms import from_levels, size

Oracle = Callable[[dg.Classifier, Attack, Tensor, Tensor], Tensor]


def by_foolbox(kind: Callable[..., Any], **settings: Any) -> Oracle:
    def run(classifier: dg.Classifier, attack: Attack, x: Tensor, y: Tensor) -> Tensor:
        preprocessing = classifier.preprocessing
        normalise = {"mean": preprocessing.mean, "std": preprocessing.std, "axis": -3}
        model = foolbox.PyTorchModel(classifier.model, (0, 1), x.device, normalise)

        extra: dict[str, Any] = {} if attack.method.kind == "free" else {"epsilons": attack.eps}
        if attack.name in ("brendel-bethge", "hopskipjump"):
            extra["starting_points"] = _other_images(classifier, y)
        return kind(**settings)(model, x, y, **extra)[1]

    return run


def by_pyautoattack(classifier: dg.Classifier, attack: Attack, x: Tensor, y: Tensor) -> Tensor:
    from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted

    options = attack.options
    settings = {"n_iter": options["steps"], "norm": "L2" if attack.norm == 2 else "Linf", "eps": attack.eps}
    if options["targets"]:
        oracle = APGDAttack_targeted(classifier, n_target_classes=options["targets"], **settings)
    else:
        oracle = APGDAttack(classifier, loss=options["loss"], **settings)

    with classifier.in_use():
        return oracle.perturb(x, y).detach()


def by_art_square(classifier: dg.Classifier, attack: Attack, x: Tensor, y: Tensor) -> Tensor:
    from art.attacks.evasion import SquareAttack
    from art.estimators.classification import PyTorchClassifier

    mean = np.float32(classifier.preprocessing.mean).reshape(3, 1, 1)
    std = np.float32(classifier.preprocessing.std).reshape(3, 1, 1)
    model = PyTorchClassifier(
        classifier.model,
        torch.nn.CrossEntropyLoss(),
        tuple(x.shape[1:]),
        10,
        clip_values=(0, 1),
        preprocessing=(mean, std),
        device_type="cpu" if x.is_cpu else "gpu",
    )
    oracle = SquareAttack(model, attack.norm, max_iter=attack.options["steps"], eps=attack.eps, verbose=False)
    return torch.from_numpy(oracle.generate(x.cpu().numpy(), y.cpu().numpy())).to(x)


def _other_images(classifier: dg.Classifier, y: Tensor) -> Tensor:
    """Starts for foolbox, whose own search for them fails on some images and then loses the batch."""
    with np.load(common.DATA / "cifar10/train.npz") as train:
        pool = _floats(train["x"][:16], y.device)
    return pool[(classifier(pool).argmax(1) != y[:, None]).int().argmax(1)]


@dataclass(frozen=True)
class Comparison:
    oracle_name: str
    oracle: Oracle
    images: int  # for one case, which takes about three minutes of one core
    cases: int = 1
    slack: float = 2  # the points of success by which ours may trail


_TEN = {"steps": 10, "rel_stepsize": 0.25}
_TWENTY = {"steps": 20, "rel_stepsize": 0.125}

# The budgets are small, so that no attack succeeds on every image and a weaker one would show.
COMPARISONS = {
    "apgd:eps=0.6/255": Comparison("pyautoattack", by_pyautoattack, 384, slack=1),
    "apgd:norm=2,eps=0.09,steps=20": Comparison("pyautoattack", by_pyautoattack, 1024, slack=1),
    "apgd:eps=0.6/255,steps=20,loss=dlr": Comparison("pyautoattack", by_pyautoattack, 1024, slack=1),
    "apgd:eps=0.6/255,steps=20,loss=dlr,targets=3": Comparison("pyautoattack", by_pyautoattack, 640, slack=1),
    "hopskipjump:steps=15": Comparison(
        "foolbox", by_foolbox(fa.HopSkipJumpAttack, steps=15, max_gradient_eval_steps=100), 24, cases=3
    ),
    "brendel-bethge:steps=100": Comparison("foolbox", by_foolbox(fa.L2BrendelBethgeAttack, steps=100), 64),
    # foolbox's default step and first weight suit its default 90,000 steps; these suit 300.
    "cw:steps=50,searches=6": Comparison(
        "foolbox",
        by_foolbox(
            fa.L2CarliniWagnerAttack, steps=50, binary_search_steps=6, stepsize=2e-3, initial_const=0.01
        ),
        64,
    ),
    # foolbox has no CW in L∞, and ART's stops searching at 1/256, which is above most distances here.
    "cw:norm=inf": Comparison("foolbox FMN", by_foolbox(fa.LInfFMNAttack, steps=120), 128),
    "deepfool": Comparison("foolbox", by_foolbox(fa.L2DeepFoolAttack), 192),
    "deepfool:norm=inf": Comparison("foolbox", by_foolbox(fa.LinfDeepFoolAttack), 192),
    "square:eps=4/255,steps=200": Comparison("ART", by_art_square, 128),
    "square:norm=2,eps=1,steps=200": Comparison("ART", by_art_square, 128),
    "pgd:eps=1/255": Comparison("foolbox", by_foolbox(fa.LinfPGD, **_TWENTY), 768),
    "pgd:norm=2,eps=0.125": Comparison("foolbox", by_foolbox(fa.L2PGD, **_TWENTY), 768),
    "pgd:norm=1,eps=5": Comparison("foolbox", by_foolbox(fa.L1PGD, **_TWENTY), 768),
    "bim:eps=1/255": Comparison("foolbox", by_foolbox(fa.LinfBasicIterativeAttack, **_TEN), 1024),
    "diverse:eps=1/255,steps=10,shift=0,flip=false": Comparison(
        "foolbox MI-FGSM", by_foolbox(fa.LinfMomentumIterativeFastGradientMethod, momentum=0.9, **_TEN), 1024
    ),
    "spatial:steps=10": Comparison(
        "foolbox", by_foolbox(fa.SpatialAttack, max_translation=8, grid_search=False, random_steps=10), 2048
    ),
    "fgsm:eps=2/255": Comparison("foolbox", by_foolbox(fa.FGSM), 2048),
}


def compare(spec: str, rows: str, first: int, count: int, device: torch.device) -> dict[str, Any]:
    bench = common.load("cifar10", str(device))
    classifier = bench.classifier
    attack = Attack.parse(spec)
    pixels, labels = common.rows(bench.test if rows == "test" else bench.holdout, slice(first, first + count))

    x = _floats(pixels, device)
    y = torch.from_numpy(labels).to(device)
    batch_size = classifier.profile(x.shape[1:]).batch_size

    def right(images: Tensor, truth: Tensor) -> Tensor:
        return torch.cat([classifier(part).argmax(1) for part in images.split(batch_size)]) == truth

    def ours() -> Tensor:
        return torch.from_numpy(dg.attack(classifier, (to_uint8(x), y), spec, rounded=False).x).to(device)

    def theirs() -> Tensor:
        """Like ours, it first asks which images the model has right, and takes batches of our size."""
        kept = right(x, y)
        batches = zip(x[kept].split(batch_size), y[kept].split(batch_size), strict=True)
        parts = [COMPARISONS[spec].oracle(classifier, attack, *batch) for batch in batches]
        return torch.cat(parts).cpu().to(device)

    known = right(x, y)
    x = x[known]
    y = y[known]

    _warm_up(classifier, attack, x[:2], y[:2])
    torch.manual_seed(0)
    np.random.seed(0)
    clock = time.process_time if x.is_cpu else time.perf_counter

    result: dict[str, Any] = {"images": len(x)}
    for name, run in (("theirs", theirs), ("ours", ours)):
        start = clock()
        found = run()
        seconds = clock() - start

        fooled = ~right(found, y)
        result[name] = {"seconds": seconds, "fooled": int(fooled.sum())}
        if attack.method.kind == "minimal":
            result[name]["distances"] = size(found - x, attack.norm)[fooled].tolist()

    if attack.method.kind == "minimal":
        problem = Problem(classifier, x, y, Noise.of(x, 0), discrete=True)
        with classifier.in_use():
            saved = round_outwards(problem[fooled], found[fooled])
        result["ours"]["survived"] = int((~right(saved, y[fooled])).sum())

    return result


def _warm_up(classifier: dg.Classifier, attack: Attack, x: Tensor, y: Tensor) -> None:
    """Keep imports and compilation out of both timings."""
    dg.attack(classifier, (x, y), "brendel-bethge:steps=2" if attack.name == "brendel-bethge" else "fgsm")
    if attack.name == "square":
        by_art_square(classifier, attack.with_options(steps=1), x, y)


def _floats(pixels: np.ndarray, device: torch.device) -> Tensor:
    return from_levels(torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2).contiguous())


def _row(spec: str, parts: list[dict[str, Any]]) -> list[Any]:
    def total(side: str, key: str) -> float:
        return sum(part[side][key] for part in parts)

    def median_distance(side: str) -> float:
        return np.median(np.concatenate([part[side]["distances"] for part in parts]))

    comparison = COMPARISONS[spec]
    images = sum(part["images"] for part in parts)
    ours = 100 * total("ours", "fooled") / images
    theirs = 100 * total("theirs", "fooled") / images
    slowness = total("ours", "seconds") / total("theirs", "seconds")
    held = {"success": ours >= theirs - comparison.slack, "time": slowness <= 1}

    distance = None
    survival = None
    if "survived" in parts[0]["ours"]:
        distance = f"{median_distance('ours'):.3g} / {median_distance('theirs'):.3g}"
        survival = 100 * total("ours", "survived") / max(total("ours", "fooled"), 1)
        held["distance"] = median_distance("ours") <= 1.1 * median_distance("theirs")
        held["8-bit"] = survival >= 98

    missed = ", ".join(name for name, kept in held.items() if not kept) or "none"
    success = f"{ours:.1f} / {theirs:.1f}"
    return [
        f"`{spec}`",
        comparison.oracle_name,
        images,
        success,
        distance,
        f"{slowness:.2f}",
        survival,
        missed,
    ]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of images")
    parser.add_argument("--few", action="store_const", dest="scale", const=0, help="a trial run, on 4 images")
    parser.add_argument("--rows", choices=["test", "fitting"], default="test")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="specs that start with this")
    options = parser.parse_args()

    cases = []
    for spec, comparison in COMPARISONS.items():
        if spec.startswith(tuple(options.only)):
            count = max(round(comparison.images * options.scale), 4)
            for index in range(comparison.cases):
                cases.append((spec, options.rows, index * count, count, torch.device(options.device)))

    results = common.measure(compare, cases, options.out / "attacks" / options.device, options.jobs)
    by_spec: dict[str, list[dict[str, Any]]] = {}
    for case, result in zip(cases, results, strict=True):
        by_spec.setdefault(case[0], []).append(result)

    common.table(
        [
            "Attack",
            "Oracle",
            "Images",
            "Success %, ours / oracle",
            "Median distance, ours / oracle",
            "Time, ours ÷ oracle",
            "Still fool as 8-bit %",
            "Targets missed",
        ],
        [_row(spec, parts) for spec, parts in by_spec.items()],
        "Oracles",
    )
