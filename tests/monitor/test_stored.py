"""A history that was saved earlier still loads, and knows what it knew then.

To write the file for a new version of the format: python tests/monitor/test_stored.py
"""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest

import depthguard as dg
from depthguard.monitor.file import HISTORY_FILE

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "guard/make_stored.py"))
STORED = Path(__file__).with_name("stored")
FILES = sorted(STORED.glob("*.safetensors"))


def stored_guard():
    return SCRIPT["stored_guard"](SCRIPT["STORED"] / "v2/fusion-witness.safetensors")


def variants(row, numbers):
    """Of one stored image. Each has one pixel moved by a level."""
    image = SCRIPT["stored_problem"]()[1][row].numpy()
    copies = np.stack([image] * len(numbers))
    copies.reshape(len(numbers), -1)[range(len(numbers)), numbers] ^= 1

    return copies


def test_the_current_format_has_a_stored_file():
    assert STORED / f"v{HISTORY_FILE.version}.safetensors" in FILES


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_stored_history_keeps_its_marks_tenants_and_repeats(path):
    monitor = dg.Monitor.load(path, stored_guard(), lifetime=math.inf)

    def is_marked(images, client=None, tenant="shop"):
        return monitor.check(images, client, tenant=tenant).probing.tolist()

    assert is_marked(variants(0, [100])) == [True]
    assert is_marked(variants(0, [100]), tenant="bank") == [False]

    assert is_marked(variants(2, [0]), "prober") == [True]
    assert is_marked(variants(3, [0]), "customer") == [False]

    # Eleven are remembered. Sent again they count once, and eight more reach any cluster's size.
    assert not any(is_marked(variants(1, range(11))))
    assert is_marked(variants(1, range(11, 19)))[-1]


if __name__ == "__main__":
    monitor = dg.Monitor(stored_guard())
    monitor.check(variants(0, range(20)), "prober", tenant="shop")
    monitor.check(variants(1, range(11)), "customer", tenant="shop")

    STORED.mkdir(exist_ok=True)
    monitor.save(STORED / f"v{HISTORY_FILE.version}.safetensors")
