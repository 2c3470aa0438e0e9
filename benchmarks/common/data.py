"""The models and images of the data folder, divided by the rule on rows."""

import csv
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import depthguard as dg
from depthguard.models.zoo import ZOO

ROOT = Path(__file__).parents[2]
DATA = Path(os.environ.get("DEPTHGUARD_DATA", ROOT.parent / "shared" / "data"))
TRAINED = ROOT / "runs"  # the models that are trained here, in a folder for each data set

FITTING_ROWS = 4000  # of test.npz: these fit and calibrate a guard, and later rows test it
REFERENCE_ROWS = 10_000  # of train.npz

# The second CIFAR-10 model, for the attacks that need one.
TRANSFER = f"transfer:model=zoo:resnet56,weights={DATA / 'cifar10/resnet56.safetensors'}"

Pair = tuple[np.ndarray, np.ndarray]  # images and labels


@dataclass(frozen=True)
class Model:
    network: str
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    training: tuple[str, ...] | None = None  # the options of `train`, for a model that is no download

    @property
    def weights(self) -> str:
        """A file, or the folder of a model that came from the hub."""
        return f"{self.network}.safetensors" if self.network in ZOO else self.network.rpartition("/")[2]


_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

MODELS = {
    "cifar10": Model("resnet20", *_IMAGENET),
    "cifar100": Model("resnet56", (0.507, 0.4865, 0.4409), (0.2673, 0.2564, 0.2761)),
    "tiny-imagenet": Model("hf:microsoft/resnet-18", *_IMAGENET, training=("--images=40000",)),
    "svhn": Model("resnet18", training=("--no-flip",)),
    "mnist": Model("lenet5", training=()),
}


@dataclass(frozen=True)
class Bench:
    classifier: dg.Classifier
    holdout: Pair
    reference: Pair
    test: Pair
    witness: dg.Classifier | None = None


def load(name: str, device: str = "cpu", test_images: int | None = None) -> Bench:
    """The model and images of ``name``, which is a key of ``MODELS``."""
    unseen = _read(find(f"{name}/test.npz"))
    reference = first(_read(find(f"{name}/train.npz")), REFERENCE_ROWS)
    test = rows(unseen, slice(FITTING_ROWS, None))

    return Bench(
        load_model(name, device),
        holdout=first(unseen, FITTING_ROWS),
        reference=(reference[0].copy(), reference[1]),  # so that the other rows are freed
        test=first(test, test_images),
    )


def load_model(name: str, device: str, weights: str | None = None) -> dg.Classifier:
    """The data set's usual network, or another file of weights, which may be named after its network."""
    model = MODELS[name]
    path = find(f"{name}/{weights or model.weights}")
    options = {"device": device, "mean": model.mean or 0, "std": model.std or 1}
    if path.is_dir():
        return dg.load_classifier(f"hf:{path}", **options)

    return dg.load_classifier(f"zoo:{path.stem if path.stem in ZOO else model.network}", path, **options)


def find(name: str) -> Path:
    """A file of the data folder. Weights that you trained may lie under `runs` instead."""
    for folder in (DATA, TRAINED):
        if (folder / name).exists():
            return folder / name

    raise dg.DepthguardError(f"{DATA / name} is missing: benchmarks/README.md says how to make it")


def rows(pair: Pair, which: slice | np.ndarray) -> Pair:
    return pair[0][which], pair[1][which]


def first(pair: Pair, count: int | None) -> Pair:
    return rows(pair, slice(count))


def _read(path: Path) -> Pair:
    with np.load(path) as file:
        return file["x"], file["y"]


def photos() -> list[tuple[Path, int]]:
    """Each photograph's file and ImageNet label."""
    table = find("photos/labels.csv")

    with table.open(newline="", encoding="utf-8") as file:
        return [((table.parent / row["file"]).resolve(), int(row["label"])) for row in csv.DictReader(file)]


def write_table(path: Path, header: Sequence[str], lines: Iterable[Sequence[object]]) -> Path:
    """A CSV file, such as depthguard reads a list of images from."""
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *lines])

    return path
