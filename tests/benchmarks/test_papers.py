import csv
import shutil
from functools import cache

import pytest

from benchmarks.common import Bench
from benchmarks.papers import lab, plans, protocol
from benchmarks.papers.__main__ import main
from benchmarks.papers.scoring import row
from benchmarks.papers.tables import TABLES, Results
from depthguard.attacks.registry import Attack
from depthguard.detectors.registry import parse_detector


@pytest.fixture
def run(lenet, digits, monkeypatch, tmp_path, capsys):
    """The command, with digits in the place of CIFAR-10."""

    def load(name, device, count):
        parts = (slice(500), slice(500, 1000), slice(1000, 1000 + count))
        return Bench(lenet, *((digits[0][rows], digits[1][rows]) for rows in parts))

    def run(*arguments):
        sizes = ["--holdout=160", "--reference=200", "--fitting=60", "--test=60"]
        main([*arguments, *sizes, f"--out={tmp_path}", f"--cache={tmp_path / 'cache'}", f"--save={tmp_path}"])
        with next(tmp_path.glob("holdout160-*/cifar10.csv")).open() as file:
            return capsys.readouterr().out, list(csv.DictReader(file))

    monkeypatch.setattr(lab, "load", load)
    monkeypatch.setattr(plans, "_lab", cache(lab.Lab))
    return run


def test_two_draws_separate_clean_images_from_themselves(run, monkeypatch):
    monkeypatch.setattr(protocol, "two_draw_attacks", list)
    printed, rows = run("two-draws")
    one, two = (float(found["auroc"]) for found in rows)
    assert one == 50 and two > 95
    assert f"| The same clean images | 50.0 | {two:.1f} |" in printed


def test_a_run_prints_its_figures_and_resumes_without_measuring(run, monkeypatch, tmp_path):
    monkeypatch.setattr(protocol, "hamper_attacks", lambda data: ["fgsm:eps=0.25", "fgsm:norm=1,eps=0.01"])
    monkeypatch.setattr(protocol, "AWARE", ("lid",))
    monkeypatch.setattr(protocol, "BLIND", ("softmax",))
    printed, rows = run("hamper")
    found = next(r for r in rows if r["detector"] == "softmax" and r["auroc"])
    figures = f"{float(found['auroc']):.1f} ({float(found['fpr_at_95_tpr']):.1f})"
    assert f"| `softmax` | no successes | – | {figures} | – | {figures}, 1 of 2 |" in printed
    monkeypatch.setattr(plans, "_lab", None)
    assert run("hamper") == (printed, rows)
    shutil.rmtree(tmp_path / "papers")  # as on another machine, with only the CSV file
    assert run("hamper") == (printed, rows)


@pytest.mark.parametrize("group", TABLES)
def test_tables_print_with_no_results(group, capsys):
    TABLES[group](Results([]))
    assert "| –" in capsys.readouterr().out


def test_a_norms_figure_is_the_mean_of_its_attacks(capsys):
    attacks = [spec for spec in protocol.hamper_attacks("cifar10") if "norm=1" in spec]
    rows = [
        row("cifar10", "aware", "lid", spec, auroc=60 + i, fpr_at_95_tpr=10) for i, spec in enumerate(attacks)
    ]
    TABLES["hamper"](Results(rows))
    assert "| `lid` | 63.0 (10.0) | – | – | – | 63.0 (10.0), 7 of 38 | 2.0 | 60" in capsys.readouterr().out


def test_every_planned_attack_and_detector_is_valid():
    assert list(plans.GROUPS) == list(TABLES)
    for _, name, *arguments in plans.queue(list(TABLES)):
        if name in ("fit", "aware", "blind", "square", "rival"):
            assert parse_detector(arguments[0])
        if name in ("attack", "float_attack", "aware"):
            assert Attack.parse(arguments[-1])
