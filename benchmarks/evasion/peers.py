"""The smallest evasions that foolbox, ART and AutoAttack find through `as_module`, beside our own attack's.

A library is credited with the smallest evasion among all the images that it ever shows the module, rounded to
8 bits, whether or not it returns that one. `guard.check` has the last word on each.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import depthguard as dg
from benchmarks import common
from benchmarks.evasion.adaptive import NORMS, divide, make_guard
from depthguard.adaptive.attempts import QUICK, THOROUGH, Rounds
from depthguard.adaptive.defence import Defence
from depthguard.adaptive.evasions import Evasions
from depthguard.adaptive.search import judge, search
from depthguard.adaptive.whitebox import LEVEL
from depthguard.attacks.problem import without
from depthguard.data.loading import open_images
from depthguard.errors import import_extra
from depthguard.numerics.norms import INF, size, to_8_bit

TARGETS = 3  # the likeliest wrong classes, at which a targeted attack aims in turn
LEVELS = (1, 2, 4, 8)  # the L∞ budgets
BISECTIONS = 6  # of an L2 budget
L2_RANGE = (0.02, 0.64)  # for a 3×32×32 image
TIE = 0.01  # sizes within this share of each other count as the same


@dataclass(frozen=True)
class Task:
    guard: dg.Guard
    x: Tensor
    y: Tensor
    norm: float
    steps: int


class Watched(nn.Module):
    """``as_module`` for the images of a task, which keeps the smallest evasion that it is shown of each.

    It knows an image by the nearest original. So all classes share a batch, which saves time.
    """

    def __init__(self, task: Task, *, targeted: bool = False) -> None:
        super().__init__()
        self.task = task
        self.targeted = targeted
        self.found = Evasions.nothing(task.x)
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        task = self.task
        images = to_8_bit(x.detach()).to(task.x.device)
        owners = torch.cdist(images.flatten(1), task.x.flatten(1)).argmin(1)
        y = task.y[owners]

        labels = None if self.targeted else y
        logits = dg.as_module(task.guard, labels=labels, rounded=True, disputed=True)(x)

        label = logits.argmax(1).to(y.device)
        evades = (label != y) & (label < len(task.guard.thresholds))
        sizes = size(images - task.x[owners], task.norm)
        self.found.offer(owners, images, sizes, torch.where(evades, -1.0, INF))

        return logits


def ours(task: Task, rounds: Rounds, steps: float) -> Evasions:
    """``steps`` is a share of the task's."""
    widest = task.x[0].numel() ** (1 / task.norm)

    return search(
        Defence.of(task.guard),
        task.x,
        task.y,
        rounds,
        norm=task.norm,
        eps=widest,
        steps=math.ceil(steps * task.steps),
        seed=0,
        down_to=LEVEL,
    )


def foolbox_ddn(task: Task) -> Evasions:
    foolbox = import_extra("foolbox", "test")
    module = Watched(task)
    model = foolbox.PyTorchModel(module, (0, 1), task.x.device)

    foolbox.attacks.DDNAttack(init_epsilon=l2_range(task)[1] / 2, steps=4 * task.steps).run(
        model, task.x, task.y
    )

    return module.found


def foolbox_targeted_ddn(task: Task) -> Evasions:
    foolbox = import_extra("foolbox", "test")
    module = Watched(task, targeted=True)
    model = foolbox.PyTorchModel(module, (0, 1), task.x.device)
    attack = foolbox.attacks.DDNAttack(init_epsilon=l2_range(task)[1] / 2, steps=2 * task.steps)

    wrong_classes = without(task.guard.classifier(task.x), task.y).argsort(1, descending=True)
    for targets in wrong_classes[:, :TARGETS].unbind(1):
        attack.run(model, task.x, foolbox.TargetedMisclassification(targets))

    return module.found


def foolbox_adam_pgd(task: Task) -> Evasions:
    foolbox = import_extra("foolbox", "test")
    module = Watched(task)
    model = foolbox.PyTorchModel(module, (0, 1), task.x.device)
    attack = foolbox.attacks.LinfAdamPGD(rel_stepsize=0.2, steps=2 * task.steps, random_start=False)

    return climb(module, lambda x, y, eps: attack.run(model, x, y, epsilon=eps))


def art_pgd(task: Task) -> Evasions:
    """It takes a budget for each image, so each is bisected."""
    evasion = import_extra("art.attacks.evasion", "test")
    module = Watched(task)
    estimator = art_estimator(module)
    low, high = (task.x.new_full((len(task.x),), end) for end in l2_range(task))

    for _ in range(BISECTIONS):
        middle = (low * high).sqrt()
        eps = middle.view(-1, 1, 1, 1).cpu().numpy()
        attack = evasion.ProjectedGradientDescent(
            estimator, 2, eps, eps / 4, max_iter=task.steps, batch_size=len(eps), verbose=False
        )

        before = module.found.size
        attack.generate(task.x.cpu().numpy(), task.y.cpu().numpy())

        is_smaller = module.found.size < before
        low = torch.where(is_smaller, low, middle)
        high = torch.where(is_smaller, middle, high)

    return module.found


def art_apgd(task: Task) -> Evasions:
    evasion = import_extra("art.attacks.evasion", "test")
    module = Watched(task)
    estimator = art_estimator(module)

    def run(x: Tensor, y: Tensor, eps: float) -> None:
        attack = evasion.AutoProjectedGradientDescent(
            estimator,
            np.inf,
            eps,
            eps,
            task.steps,
            nb_random_init=2,
            loss_type="cross_entropy",
            verbose=False,
        )
        attack.generate(x.cpu().numpy(), y.cpu().numpy())

    return climb(module, run)


def autoattack_fab(task: Task) -> Evasions:
    """With a budget that nothing meets, it tries every target on every image."""
    module = Watched(task)
    run_autoattack(module, ["fab-t"], task.x, task.y, LEVEL / 2)

    return module.found


def autoattack_apgd(task: Task) -> Evasions:
    module = Watched(task)

    return climb(module, partial(run_autoattack, module, ["apgd-ce", "apgd-t"]))


def run_autoattack(module: Watched, names: list[str], x: Tensor, y: Tensor, eps: float) -> None:
    library = import_extra("pyautoattack", "test")
    norm = "Linf" if module.task.norm == INF else "L2"
    attack = library.AutoAttack(
        module, attacks=names, device=x.device, eps=eps, norm=norm, seed=0, version="custom"
    )

    for part in (attack.apgd, attack.apgd_targeted, attack.fab):
        part.n_restarts = 1
        part.n_iter = module.task.steps
        part.n_target_classes = TARGETS

    attack.run_standard_evaluation(x, y)


def art_estimator(module: Watched) -> Any:
    classification = import_extra("art.estimators.classification", "test")
    task = module.task

    return classification.PyTorchClassifier(
        module, nn.CrossEntropyLoss(), task.x.shape[1:], len(task.guard.thresholds), clip_values=(0, 1)
    )


def climb(module: Watched, run: Callable[[Tensor, Tensor, float], Any]) -> Evasions:
    """Attack what is left at each L∞ budget in turn. Floats may go as far as still rounds into it."""
    task = module.task

    for levels in LEVELS:
        left = ~module.found.within(levels * LEVEL)
        if left.any():
            run(task.x[left], task.y[left], (levels + 0.49) * LEVEL)

    return module.found


def l2_range(task: Task) -> list[float]:
    """Small grey images take far larger changes."""
    scale = 8 if task.x.shape[1] == 1 else 1

    return [scale * end for end in L2_RANGE]


BASELINE = "ours, quick"
OURS = {
    BASELINE: partial(ours, rounds=QUICK, steps=1),
    "ours, thorough": partial(ours, rounds=THOROUGH, steps=1.5),
}
ATTACKS: dict[str, dict[str, Callable[[Task], Evasions]]] = {
    "2": OURS
    | {
        "foolbox DDN": foolbox_ddn,
        "foolbox DDN, targeted": foolbox_targeted_ddn,
        "ART PGD": art_pgd,
        "AutoAttack FAB-T": autoattack_fab,
    },
    "inf": OURS
    | {
        "foolbox Adam PGD": foolbox_adam_pgd,
        "ART APGD": art_apgd,
        "AutoAttack APGD-CE, APGD-T": autoattack_apgd,
    },
}


class Passes:
    """A forward hook that counts the images that go through a model, forwards and backwards."""

    def __init__(self) -> None:
        self.count = 0

    def __call__(self, model: nn.Module, inputs: Any, logits: Tensor) -> None:
        self.add(logits)
        if logits.requires_grad:
            logits.register_hook(self.add)

    def add(self, rows: Tensor) -> None:
        self.count += len(rows)


def compare(
    setup: common.Setup, detector: str, fpr: float, norm: str, steps: int, dev: bool
) -> dict[str, Any]:
    """For each attack, its evasions' sizes and its passes for each image."""
    bench = setup.load_all()
    images = divide(bench, setup.holdout, dev)
    guard = make_guard(setup, bench, images, detector, fpr)

    targets = open_images(common.first(images.targets, 2 * setup.images), bench.classifier)
    x = targets.load(bench.classifier.device)
    y = targets.y.to(x.device)
    rows = (bench.classifier(x).argmax(1) == y).nonzero()[: setup.images, 0]
    task = Task(guard, x[rows], y[rows], float(norm), steps)

    results = {}
    for name, attack in ATTACKS[norm].items():
        np.random.seed(0)  # ART draws from it
        torch.manual_seed(0)

        passes = Passes()
        with bench.classifier.model.register_forward_hook(passes):
            found = attack(task).images

        sizes = torch.where(judge(guard, found, task.y), size(found - task.x, task.norm), INF)
        results[name] = {"sizes": sizes.tolist(), "passes": passes.count / len(rows)}

    return results


def print_table(results: dict[str, Any], norm: str) -> None:
    sizes = {name: np.array(result["sizes"]) for name, result in results.items()}
    passes = {name: result["passes"] for name, result in results.items()}

    libraries = [name for name in results if name not in OURS]
    sizes["the libraries' best"] = np.min([sizes[name] for name in libraries], 0)
    passes["the libraries' best"] = sum(passes[name] for name in libraries)

    rows = []
    for name, found in sizes.items():
        if norm == "inf":
            figures = [int((found < (levels + 0.5) * LEVEL).sum()) for levels in LEVELS[:2]]
        else:
            figures = [int(np.isfinite(found).sum()), f"{np.median(found):.3f}"]

        smaller = [int((found < sizes[own] * (1 - TIE)).sum()) for own in OURS]
        larger = int((found * (1 - TIE) > sizes[BASELINE]).sum())
        rows.append([name, *figures, larger, *smaller, f"{passes[name]:,.0f}"])

    columns = ["Evaded at 1/255", "At 2/255"] if norm == "inf" else ["Evaded", "Median"]
    print(f"{len(sizes[BASELINE])} images, in {NORMS[norm]}:\n")
    common.table(
        ["Attack", *columns, "Larger than quick", "Smaller than quick", "Smaller than thorough", "Passes"],
        rows,
        f"Peers in L{norm}",
    )


def main() -> None:
    parser = common.setup_parser(
        __doc__,
        images=common.Size(24, 2, "test images to attack"),
        steps=common.Size(40, 3, "of our quick attack; every other attack's are a multiple of them"),
    )
    parser.add_argument(
        "--detector", default="fusion", metavar="SPEC", help="or a stored guard (%(default)s)"
    )
    parser.add_argument("--fpr", type=float, default=0.01, help="the false-alarm rate (%(default)s)")
    parser.add_argument("--norm", action="append", choices=NORMS, help="(default: both)")
    parser.add_argument("--dev", action="store_true", help="use only the fitting rows, to choose a design")
    options = parser.parse_args()

    setup = common.setup(options)
    norms = options.norm or list(ATTACKS)
    cases = [(setup, options.detector, options.fpr, norm, options.steps, options.dev) for norm in norms]
    runs = common.measure(compare, cases, options.out / "peers", options.jobs)

    for norm, results in zip(norms, runs, strict=True):
        print_table(results, norm)
