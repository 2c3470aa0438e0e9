"""Every table of HAMPER and AttackDist, with the published figures in brackets and `fusion` beside them.

A model that is no download is trained first. A data set that is missing is named, and left out. HAMPER's
Figures 2, 4 and 5 are drawn in OUT/papers/hamper.png.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks import common
from benchmarks.common import data
from benchmarks.common.options import count
from benchmarks.papers import attackdist, hamper
from benchmarks.papers.plan import TITLES, Plan
from benchmarks.tools import data as building
from benchmarks.tools import train

PAPERS = {"hamper": hamper, "attackdist": attackdist}


def is_ready(name: str, options: argparse.Namespace) -> bool:
    """Builds the data set and trains its model, where that is needed and possible."""
    for part in building.PARTS:
        if part.result.startswith(f"{name}/") and not (data.DATA / part.result).exists():
            outcome = building.build(part, options.downloads, data.DATA)
            if outcome != building.BUILT:
                print(f"{TITLES[name]} has no figure: it {outcome}.\n")
                return False

    model = data.MODELS[name]
    if not any((folder / name / model.weights).exists() for folder in (data.DATA, data.TRAINED)):
        with redirect_stdout(sys.stderr):
            train.main(training_options(name, model, options))

    return True


def training_options(name: str, model: data.Model, options: argparse.Namespace) -> list[str]:
    arguments = [model.network, *model.training, f"--device={options.device}"]
    arguments += [f"--data={data.DATA / name / 'train.npz'}", f"--out={data.TRAINED / name / model.weights}"]
    if model.mean:
        arguments += ["--mean", *map(str, model.mean), "--std", *map(str, model.std)]

    return arguments


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--paper", action="append", choices=PAPERS, help="(default: both)")
    parser.add_argument("--data", action="append", choices=TITLES, help="may be repeated (default: all)")
    parser.add_argument(
        "--downloads", type=Path, default=Path(), help="holds the files of a missing data set"
    )
    parser.add_argument("--clean", type=count, help="test images, which are the negatives")
    parser.add_argument("--images", type=count, help="of the test images, to attack")
    parser.add_argument(
        "--fitting", type=count, help="holdout images to attack, for a detector to learn from"
    )
    parser.add_argument("--few", action="store_true", help="a trial run, on a few images")
    parser.add_argument(
        "--regression", action="store_true", help="in place of the tables, try HAMPER's authors' regression"
    )
    options = parser.parse_args()

    if options.regression:
        options.data = ["cifar10"]
        hamper.print_regression_control(Plan.of(options, hamper.SIZES))
        return

    papers = [PAPERS[name] for name in options.paper or PAPERS]
    wanted = [name for name in options.data or TITLES if any(name in paper.SIZES for paper in papers)]
    options.data = [name for name in wanted if is_ready(name, options)]

    summary = [row for paper in papers if (row := paper.print_all(Plan.of(options, paper.SIZES)))]
    if summary:
        common.table(
            ["Paper", "Its attacks", "Its detector", "`fusion`"], summary, "Both papers, on CIFAR-10"
        )
