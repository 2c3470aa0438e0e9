"""Our attacks against foolbox's and ART's, on CIFAR-10 with ResNet-20, at equal budgets and steps.

The targets: a success rate at most 2 points below the oracle's, a median distance at most 10% above it, no
more time, and 98% of gradient-based minimal attacks still fooling the model as 8-bit images.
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
        mean, std = classifier.preprocessing.mean, classifier.preprocessing.std
        normalise = {"mean": mean, "std": std, "axis": -3}
        model = foolbox.PyTorchModel(classifier.model, (0, 1), x.device, normalise)
        extra: dict[str, Any] = {} if attack.method.kind == "free" else {"epsilons": attack.eps}
        if attack.name in ("brendel-bethge", "hopskipjump"):
            extra["starting_points"] = _other_images(classifier, y)
        return kind(**settings)(model, x, y, **extra)[1]

    return run


def by_art_square(classifier: dg.Classifier, attack: Attack, x: Tensor, y: Tensor) -> Tensor:
    from art.attacks.evasion import SquareAttack
    from art.estimators.classification import PyTorchClassifier

    mean, std = classifier.preprocessing.mean, classifier.preprocessing.std
    model = PyTorchClassifier(
        classifier.model,
        torch.nn.CrossEntropyLoss(),
        tuple(x.shape[1:]),
        10,
        clip_values=(0, 1),
        preprocessing=tuple(np.float32(values).reshape(3, 1, 1) for values in (mean, std)),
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


_TEN, _TWENTY = {"steps": 10, "rel_stepsize": 0.25}, {"steps": 20, "rel_stepsize": 0.125}

# The budgets are small, so that no attack succeeds on every image and a weaker one would show.
COMPARISONS = {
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
    bench, attack, oracle = common.load("cifar10", str(device)), Attack.parse(spec), COMPARISONS[spec].oracle
    classifier = bench.classifier
    pixels, labels = (
        part[first : first + count] for part in (bench.test if rows == "test" else bench.holdout)
    )
    x, y = _floats(pixels, device), torch.from_numpy(labels).to(device)
    batch = classifier.profile(x.shape[1:]).batch_size

    def right(images: Tensor, truth: Tensor) -> Tensor:
        return torch.cat([classifier(part).argmax(1) for part in images.split(batch)]) == truth

    def ours() -> Tensor:
        return torch.from_numpy(dg.attack(classifier, (to_uint8(x), y), spec, rounded=False).x).to(device)

    def theirs() -> Tensor:
        """Like ours, it first asks which images the model has right, and takes batches of our size."""
        kept = right(x, y)
        pairs = zip(x[kept].split(batch), y[kept].split(batch), strict=True)
        return torch.cat([oracle(classifier, attack, *pair) for pair in pairs]).cpu().to(device)

    known = right(x, y)
    x, y = x[known], y[known]
    _warm_up(classifier, attack, x[:2], y[:2])
    torch.manual_seed(0)
    np.random.seed(0)
    clock = time.process_time if x.is_cpu else time.perf_counter
    result: dict[str, Any] = {"images": len(x)}
    for name, run in (("theirs", theirs), ("ours", ours)):
        start = clock()
        found = run()
        seconds, fooled = clock() - start, ~right(found, y)
        result[name] = {"seconds": seconds, "fooled": int(fooled.sum())}
        if attack.method.kind == "minimal":
            result[name]["distances"] = size(found - x, attack.norm)[fooled].tolist()
    if attack.method.kind == "minimal":
        with classifier.in_use():
            saved = round_outwards(Problem(classifier, x, y, Noise.of(x, 0), True)[fooled], found[fooled])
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

    images = sum(part["images"] for part in parts)
    ours, theirs = (100 * total(side, "fooled") / images for side in ("ours", "theirs"))
    slowness = total("ours", "seconds") / total("theirs", "seconds")
    held = {"success": ours >= theirs - 2, "time": slowness <= 1}
    distance = survival = None
    if "survived" in parts[0]["ours"]:
        medians = [
            np.median([d for part in parts for d in part[side]["distances"]]) for side in ("ours", "theirs")
        ]
        distance = "{:.3g} / {:.3g}".format(*medians)
        survival = 100 * total("ours", "survived") / max(total("ours", "fooled"), 1)
        held |= {"distance": medians[0] <= 1.1 * medians[1], "8-bit": survival >= 98}
    missed = ", ".join(name for name, kept in held.items() if not kept) or "none"
    oracle, success = COMPARISONS[spec].oracle_name, f"{ours:.1f} / {theirs:.1f}"
    return [f"`{spec}`", oracle, images, success, distance, f"{slowness:.2f}", survival, missed]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of images")
    parser.add_argument("--rows", choices=["test", "fitting"], default="test")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="specs that start with this")
    options = parser.parse_args()
    cases = []
    for spec, comparison in COMPARISONS.items():
        if spec.startswith(tuple(options.only)):
            count, device = max(round(comparison.images * options.scale), 4), torch.device(options.device)
            cases += [(spec, options.rows, i * count, count, device) for i in range(comparison.cases)]
    by_spec: dict[str, list[dict[str, Any]]] = {}
    results = common.measure(compare, cases, options.out / "attacks" / options.device, options.jobs)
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
    )


if __name__ == "__main__":
    main()
