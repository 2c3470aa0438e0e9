from collections import Counter

import pytest

from depthguard import DepthguardError
from depthguard.attacks.budgets import whole_levels
from depthguard.attacks.registry import ATTACKS
from depthguard.evaluation import suites
from depthguard.evaluation.suites import SUITES, plan

DIGITS, CIFAR, PHOTOS = (1, 28, 28), (3, 32, 32), (3, 224, 224)


def planned(suite, shape=CIFAR, n_classes=10, extra=()):
    return {item.name: item.attack for item in plan(SUITES[suite], extra, shape, n_classes)[0]}


@pytest.mark.parametrize("suite", ["quick", "broad", "hard", "hamper-paper", "attackdist-paper"])
@pytest.mark.parametrize(("shape", "n_classes"), [(DIGITS, 10), (CIFAR, 100), (PHOTOS, 1000)])
def test_every_attack_parses_and_keeps_its_own_row(suite, shape, n_classes):
    _, findings = plan(SUITES[suite], (), shape, n_classes)
    left_out = sum("left out" in finding.title for finding in findings)
    assert len(planned(suite, shape, n_classes)) == len(SUITES[suite].attacks(shape, n_classes)) - left_out


def test_hamper_paper_has_the_rows_of_its_table_5():
    attacks = planned("hamper-paper")
    assert Counter(attack.norm for attack in attacks.values()) == {1: 7, 2: 10, float("inf"): 20, None: 1}
    assert whole_levels(attacks["pgd L∞ 0.0315"].eps) == 8 / 255
    assert {"pgd L1 5000", "pgd L2 50"} <= planned("hamper-paper", n_classes=100).keys() - attacks.keys()


def test_attackdist_paper_has_each_data_sets_budgets():
    assert {attack.eps for attack in planned("attackdist-paper", DIGITS).values()} == {3, 0.25}
    assert {attack.eps for attack in planned("attackdist-paper").values()} == {0.35, 0.015}


def test_quick_suits_the_images():
    assert "pgd L∞ 64/255" in planned("quick", DIGITS)
    assert "pgd L∞ 8/255" in planned("quick", CIFAR)
    assert "pgd L∞ 4/255" in planned("quick", PHOTOS)
    assert SUITES["quick"].sizes(PHOTOS) < SUITES["quick"].sizes(CIFAR)


@pytest.mark.parametrize("shape", [DIGITS, CIFAR, PHOTOS])
def test_broad_has_one_or_two_settings_of_every_family_but_transfer_and_edits(shape):
    attacks = planned("broad", shape).values()
    counts = Counter(attack.method.family for attack in attacks)
    assert counts.keys() == {method.family for method in ATTACKS.values()} - {"transfer", "edits"}
    assert set(counts.values()) == {1, 2}
    assert {attack.name for attack in attacks if attack.survival} >= {"smooth", "flow", "colour", "patch"}


def test_transfer_is_left_out_until_it_has_a_model(lenet_weights):
    assert [f.title for f in plan(SUITES["hard"], (), DIGITS, 10)[1]] == ["transfer was left out"]
    attacks, findings = plan(
        SUITES["hard"], [f"transfer:model=zoo:lenet5,weights={lenet_weights}"], DIGITS, 10
    )
    assert (attacks[-1].attack.name, len(attacks), findings) == ("transfer", 6, [])


def test_brendel_bethge_is_left_out_without_foolbox(monkeypatch):
    monkeypatch.setattr(suites, "find_spec", lambda name: None)
    attacks, findings = plan(SUITES["attackdist-paper"], (), CIFAR, 10)
    assert (len(attacks), [f.title for f in findings]) == (5, ["brendel-bethge was left out"])


def test_a_respelt_attack_runs_once_and_a_variant_gets_its_own_name():
    extra = ["pgd:eps=0.25", "PGD: eps=1/4, norm=Linf", "pgd:eps=0.25,steps=3"]
    assert list(planned("none", extra=extra)) == ["pgd L∞ 0.25", "pgd:eps=0.25,steps=3"]


def test_adaptive_is_a_suite_not_an_attack():
    with pytest.raises(DepthguardError, match="--suite adaptive"):
        planned("none", extra=["adaptive:eps=0.1"])
