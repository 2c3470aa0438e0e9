import numpy as np
import pytest

import depthguard as dg
from depthguard.api.guard import fitted
from depthguard.data.loading import open_images, with_ids
from depthguard.detectors.hamper import Hamper

HAMPER = "hamper:halfspaces=100"
ATTACKS = ["fgsm:eps=0.25", "pgd:eps=0.25,steps=3", "bim:eps=0.25,steps=3"]


@pytest.fixture
def fits(monkeypatch):
    """Each guard that is fitted, with the attacks and the withheld families that it was given."""
    calls, fit = [], dg.Guard.fit

    def recording(guard, *data, adversarial, without):
        calls.append((guard, adversarial or [], without))
        return fit(guard, *data, adversarial=adversarial, without=without)

    monkeypatch.setattr(dg.Guard, "fit", recording)
    return calls


@pytest.fixture
def run(lenet, digits):
    holdout, test = (digits[0][:300], digits[1][:300]), (digits[0][1000:1050], digits[1][1000:1050])

    def run(detectors, setting, test=test, **options):
        options = {"suite": "none", "attacks": ATTACKS, "adaptive": False, "max_fitting": 40} | options
        return dg.compare(lenet, holdout, test, detectors, setting=setting, **options)

    run.holdout, run.test = holdout, test
    return run


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("aware", [(1, ()), (1, ()), (1, ())]),
        ("blind", [(3, ())]),
        ("unseen", [(2, ("one-step",)), (1, ("iterated",))]),
    ],
)
def test_each_setting_teaches_what_it_says(run, fits, lenet, setting, expected):
    results = run([HAMPER, "softmax"], setting)
    assert [(len(parts), without) for guard, parts, without in fits if guard.detector == HAMPER] == expected
    assert [parts for guard, parts, _ in fits if guard.detector == "softmax"] == [[]]
    assert [guard["fits"] for guard in results["guards"].values()] == [len(expected), 1]
    assert ("auroc" in results["guards"][HAMPER]["worst_case"]) == (setting == "blind")
    tested = with_ids(open_images(run.test, lenet)).ids
    for guard, parts, _ in fits:
        for part in parts:
            assert np.isin(part.source, fitted(guard).record.images["fitting"]).all()
            assert not np.isin(part.source, tested).any()


def test_each_attack_is_scored_by_its_own_guard(run, fits):
    results = run(HAMPER, "aware")["guards"][HAMPER]["attacks"]
    for (guard, _, _), spec, (name, found) in zip(fits, ATTACKS, results.items(), strict=True):
        alone = dg.evaluate(guard, run.test, suite="none", attacks=spec, adaptive=False)
        assert alone["guards"][HAMPER]["attacks"][name]["auroc"] == found["auroc"]


def test_a_detector_with_its_own_mix_gets_no_attacks_unless_aware(run, fits, monkeypatch):
    monkeypatch.setattr(Hamper, "makes_attacks", True)
    for setting in ("unseen", "aware"):
        run(HAMPER, setting, attacks=ATTACKS[0])
    run(HAMPER, "blind")
    assert [(len(parts), without) for _, parts, without in fits] == [(0, ("one-step",)), (1, ()), (0, ())]


def test_an_attack_that_never_succeeds_does_not_stop_the_run(run):
    results = run(HAMPER, "aware", attacks="spatial:rotation=0,shift=0,steps=1")
    assert results["guards"][HAMPER]["attacks"] == {"spatial": None}
    assert "Nothing to learn from spatial" in [finding["title"] for finding in results["findings"]]


def test_holdout_images_are_left_out_of_the_test(run, digits):
    assert run("softmax", "blind", (digits[0][280:340], digits[1][280:340]))["images"]["clean"] == 40


@pytest.mark.parametrize(
    ("detectors", "setting", "message"),
    [
        (["softmax", "hampr"], "blind", "unknown detector"),
        ("softmax", "zero-day", "unknown setting"),
        ([], "blind", "no detector"),
    ],
)
def test_bad_options_are_refused_before_any_fit(run, fits, detectors, setting, message):
    with pytest.raises(dg.DepthguardError, match=message):
        run(detectors, setting)
    assert not fits


@pytest.mark.parametrize(("setting", "expected"), [("blind", True), ("unseen", False)])
def test_the_results_know_which_families_were_given(run, setting, expected):
    guards = run([HAMPER, "softmax"], setting, attacks=ATTACKS[:2])["guards"]
    assert [result["trained_on"] for result in guards[HAMPER]["attacks"].values()] == [expected] * 2
    assert [result["trained_on"] for result in guards["softmax"]["attacks"].values()] == [False] * 2


def test_the_first_of_several_rates_is_the_guards_own(run):
    alone = run("softmax", "blind", attacks=[], fpr=0.1)["guards"]["softmax"]
    assert [*alone["rates"], *alone["unresolved_rates"]] == ["0.1", "0.05", "0.01", "0.005", "0.001"]
    several = run("softmax", "blind", attacks=[], fpr=(0.1, 0.2))["guards"]["softmax"]
    assert [*several["rates"], *several["unresolved_rates"]] == ["0.2", "0.1", "0.01"]
    assert alone["fpr"] == several["fpr"] == 0.1
