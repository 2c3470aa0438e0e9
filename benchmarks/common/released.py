"""An earlier release, as a control. It is taken from the git history, and runs in a process of its own."""

import io
import json
import os
import resource
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import depthguard as dg
from benchmarks.common.data import ROOT

COMMIT = "c83937b"

_FIT = """
import json, sys, depthguard as dg
model, data, fpr, options, out = json.loads(sys.argv[1])
dg.Guard(dg.load_classifier(**model), fpr=fpr).fit(*data, **options).save(out)
"""


def run_python(*arguments: object, released: bool) -> float:
    """With that release's source or with today's. Gives the seconds of processor time."""
    with TemporaryDirectory() as scratch:
        source = Path(dg.__file__).parents[1]
        if released:
            archive = subprocess.check_output(["git", "archive", COMMIT, "src"], cwd=ROOT)
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(scratch)
            source = Path(scratch, "src")

        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        variables = os.environ | {"PYTHONPATH": str(source)}
        subprocess.run([sys.executable, *map(str, arguments)], env=variables, stdout=sys.stderr, check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)

    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def guard(
    classifier: dg.Classifier, holdout: Any, reference: Any, fpr: float, without: Sequence[str], cache: Path
) -> dg.Guard:
    """Its default guard, which today's code opens with the same verdicts. The data are paths or arrays."""
    source = classifier.backend.source
    assert source is not None
    model: dict[str, Any] = {"source": source.name, "weights": source.weights}
    if source.weights:
        model |= {"mean": classifier.preprocessing.mean, "std": classifier.preprocessing.std}

    with TemporaryDirectory() as scratch:
        data = []
        for number, part in enumerate((holdout, reference)):
            data.append(str(part) if isinstance(part, Path) else f"{scratch}/{number}.npz")
            if not isinstance(part, Path):
                np.savez(data[-1], x=part[0], y=part[1])

        options = {"without": without, "cache": str(cache / COMMIT)}
        run_python("-c", _FIT, json.dumps([model, data, fpr, options, f"{scratch}/guard"]), released=True)

        return dg.Guard.load(f"{scratch}/guard", classifier)
