"""Guard files that were written earlier still load, and give the verdicts that they gave then."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import depthguard as dg
from depthguard.api.guard import fitted
from depthguard.attacks.registry import ATTACKS, Attack
from depthguard.detectors.fusion.signals import GROUPS
from depthguard.detectors.registry import DETECTORS
from depthguard.guard.file.migrations import VERSION

SCRIPT = runpy.run_path(str(Path(__file__).with_name("make_stored.py")))
FILES = sorted(SCRIPT["STORED"].glob("v*/*.safetensors"))


def test_every_detector_has_a_stored_file():
    stored = {path.stem for path in FILES if path.parent.name == f"v{VERSION}"}
    assert stored >= set(DETECTORS), "run python tests/guard/make_stored.py, and commit what it writes"


def test_every_group_of_signals_is_in_a_stored_file():
    fusions = [SCRIPT["stored_guard"](path) for path in FILES if path.match(f"v{VERSION}/fusion*")]
    stored = {group.name for guard in fusions for group in fitted(guard).detector.signals.groups}

    assert stored == set(GROUPS)


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_stored_guard_gives_its_recorded_verdicts(path):
    _, images = SCRIPT["stored_problem"]()
    expected = {key: np.array(v) for key, v in json.loads(path.with_suffix(".json").read_text()).items()}
    guard = SCRIPT["stored_guard"](path)
    verdicts = guard.check(images)
    slack = 0.02 * expected["score"].std()  # another processor rounds differently
    clear = np.abs(expected["score"] - guard.thresholds[verdicts.label]) > slack
    assert np.array_equal(verdicts.label, expected["label"])
    assert np.allclose(verdicts.score, expected["score"], rtol=0, atol=slack)
    assert np.allclose(verdicts.p_value, expected["p_value"], rtol=0, atol=0.05)
    assert np.array_equal(verdicts.flagged[clear], expected["flagged"][clear])

    if "second_label" in expected:
        assert np.allclose(verdicts.dispute_p_value, expected["dispute_p_value"], rtol=0, atol=0.05)
        assert (verdicts.second_label == expected["second_label"]).mean() > 0.9
    else:
        assert verdicts.disputed is verdicts.second_label is None


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_stored_guard_can_be_saved_in_the_current_format(path, tmp_path):
    old = SCRIPT["stored_guard"](path)
    old.save(tmp_path / "guard")

    assert dg.Guard.load(tmp_path / "guard", old.classifier, old.witness).describe() == old.describe()


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_new_defaults_of_the_counter_attack_change_no_stored_attackdist(version, monkeypatch):
    classifier, images = SCRIPT["stored_problem"]()
    path = SCRIPT["STORED"] / f"v{version}" / "attackdist.safetensors"
    before = dg.Guard.load(path, classifier).check(images).score

    for option, default in {"norm": np.inf, "steps": 1, "overshoot": 0.5}.items():
        monkeypatch.setitem(ATTACKS["deepfool"].function.__kwdefaults__, option, default)

    assert Attack.parse("deepfool").options["overshoot"] == 0.5
    assert np.array_equal(dg.Guard.load(path, classifier).check(images).score, before)
