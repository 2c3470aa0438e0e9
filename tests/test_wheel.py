"""The package as a user installs it, away from the checkout."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with the built wheel in it. The dependencies are those of this environment."""
    source, wheels, target = (tmp_path_factory.mktemp(name) for name in ("source", "wheels", "installed"))
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip, alone = (sys.executable, "-m", "pip"), ("--no-deps", "--no-index")
    run(*pip, "wheel", *alone, "--no-build-isolation", "--wheel-dir", wheels, source)
    run(*pip, "install", *alone, "--no-compile", "--target", target, *wheels.iterdir())
    return target


def test_the_wheel_holds_every_file_of_the_package(installed):
    def files(folder):
        found = (path for path in folder.rglob("[!.]*") if path.is_file())
        return {path.relative_to(folder) for path in found if "__pycache__" not in path.parts}

    assert files(installed / "depthguard") == files(ROOT / "src/depthguard")


def test_the_main_job_runs_from_the_wheel(installed, lenet_weights, digits, tmp_path):
    place = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(installed)}}
    home = run(sys.executable, "-c", "import depthguard; print(depthguard.__file__)", **place)
    assert Path(home.strip()).is_relative_to(installed)

    np.savez(tmp_path / "holdout.npz", x=digits[0][:200], y=digits[1][:200])
    np.save(tmp_path / "new.npy", digits[0][200:300])
    command, model = installed / "bin/depthguard", ("--model", "zoo:lenet5", "--weights", lenet_weights)
    run(command, "fit", *model, "--data", "holdout.npz", "--out", "guard.safetensors", **place)
    run(command, "scan", "guard.safetensors", "new.npy", "--out", "rows.csv", **place)
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text("utf-8-sig").splitlines()))
    assert np.mean([int(row["label"]) for row in rows] == digits[1][200:300]) > 0.85
    assert sum(row["flagged"] == "true" for row in rows) < 20
