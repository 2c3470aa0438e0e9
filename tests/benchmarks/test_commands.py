"""The entry point, on a data folder of digits."""

import os
import subprocess
import sys
from importlib import import_module

import pytest

from benchmarks import common
from benchmarks.common import cases
from benchmarks.runs import RUNS


def test_help_lists_every_command_and_each_can_be_imported():
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "--help"], cwd=common.ROOT, capture_output=True, text=True
    )

    assert {"attacks", "data", "fusion", "papers", "publish"} <= set(RUNS)
    for name, line in RUNS.items():
        assert f"\n{name} " in done.stdout
        assert callable(import_module(f"benchmarks.{line.split()[0]}").main)


def test_a_rerun_resumes_unless_the_sizes_the_code_or_the_data_changed(run, folder, monkeypatch):
    command = ["fusion", "--data=mnist", "--few", "--suite=quick", "--detector=softmax"]
    printed, measured = run(*command)
    assert measured == 1
    assert run(*command) == (printed, 0)
    assert run(*command, "--clean=21")[1] == 1

    os.utime(folder / "mnist/test.npz", (1, 1))
    assert run(*command) == (printed, 1)

    monkeypatch.setattr(cases, "_code_digest", lambda: "edited")
    assert run(*command) == (printed, 1)


def test_a_guard_beside_another_has_the_figures_of_its_own_run(run, cells):
    command = ["fusion", "--data=mnist", "--few", "--suite=quick"]
    alone, _ = run(*command, "--detector=kd")
    both, measured = run(*command, "--detector=softmax", "--detector=kd")

    assert measured == 1
    assert cells(both, "Caught, %") == ["Flagged", "Disputed", "`kd`"]
    for row in ("Mean over families", "Clean images stopped"):
        assert cells(both, row)[-1] == cells(alone, row)[0]


def test_missing_data_is_one_line(run):
    with pytest.raises(SystemExit, match=r"error: .*cifar100/test.npz is missing"):
        run("fusion", "--data=cifar100")


def test_a_guard_can_only_raise_the_price_of_evasion(run, cells):
    printed, _ = run("adaptive", "--data=mnist", "--few", "--detector=softmax", "--norm=2", "--file-only")
    *_, price = cells(printed, "`softmax` | file")

    assert float(price.strip("≥ ×")) >= 1


def test_the_monitor_marks_a_plain_attack_and_not_the_traffic_around_it(run, cells):
    sizes = ["--data=mnist", "--few", "--detector=softmax", "--runs=2"]
    printed, _ = run("probing", *sizes, "--part=plain", "--defence=monitor")

    assert cells(printed, "`nes`, all 2 runs") == ["100.0"]
    assert cells(printed, "Honest images marked, the most in a stream") == ["0"]


def test_the_load_benchmark_gets_right_answers_from_the_service(run, cells):
    printed, _ = run("load", "--data=mnist", "--few", "--seconds=1", "--detector=softmax", "--abuse")
    *_, right, wrong, crossed, lost = cells(printed, "softmax")

    assert int(right) > 0 and [wrong, crossed, lost] == ["0", "0", "0"]
