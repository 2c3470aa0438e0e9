"""The decision with which `depthguard demo` ends."""

import json
import shutil
from pathlib import Path

from benchmarks import common
from benchmarks.common import released


def decision(folder: Path) -> list[str]:
    shutil.rmtree(folder, ignore_errors=True)
    released.run_python("-m", "depthguard", "demo", "--out", folder, released=False)
    (guard,) = json.loads((folder / "results.json").read_bytes())["guards"].values()

    return guard["advice"]["text"]


def main() -> None:
    out = common.parser(__doc__).parse_args().out / "demo"
    (lines,) = common.measure(decision, [(out / "output",)], out)

    common.excerpt(lines, "Decision")
