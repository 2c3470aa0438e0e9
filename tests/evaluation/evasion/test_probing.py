"""The query attacker in `evaluate`."""

import re
from dataclasses import replace

import pytest

import depthguard as dg
from depthguard.api.guard import fitted, guard_of
from depthguard.data.loading import open_images
from depthguard.evaluation.evasion import probing


@pytest.fixture(scope="module")
def guard(lenet, digits):
    return dg.Guard(lenet, "softmax").fit(digits[0][:400])


@pytest.fixture
def test_images(digits):
    return digits[0][1000:1030], digits[1][1000:1030]


def test_the_report_gives_the_attacker_with_and_without_the_monitor(
    guard, test_images, tmp_path, monkeypatch
):
    monkeypatch.setattr(probing, "_SMALL_IMAGES", 6)
    monkeypatch.setattr(probing, "_SMALL_QUERIES", 200)
    monkeypatch.setattr("depthguard.evaluation.guard_scores._adaptive_study", lambda *_: (None, []))
    figures = dg.evaluate(guard, test_images, suite="none", queries=True, out=tmp_path)["guards"]["softmax"]

    study = figures["probing"]
    alone = study["without_monitor"]["evaded"]["count"]
    monitored = study["with_monitor"]["evaded"]["count"]
    assert (study["images"], study["queries"], study["eps"]) == (6, 200, 64 / 255)
    assert alone > monitored
    assert f"on {alone} of 6 images, and on {monitored} with the monitor" in figures["verdict"][-2]

    page = (tmp_path / "report.html").read_text("utf-8")
    assert re.search(rf'the guard alone</th>\s*<td title="{alone} of 6"', page)
    assert re.search(rf'with the monitor</th>\s*<td title="{monitored} of 6"', page)


def test_it_runs_only_on_request(guard, test_images):
    results = dg.evaluate(guard, test_images, suite="bare", adaptive=False)

    assert results["guards"]["softmax"]["probing"] is None


def test_a_study_is_cached_with_the_monitors_warning_as_a_finding(guard, test_images, tmp_path, monkeypatch):
    old = guard_of(replace(fitted(guard), record=replace(fitted(guard).record, likeness=None)))
    images = open_images(test_images, guard.classifier)
    first = probing.probing_study(old, images, full=False, cache=tmp_path)

    (finding,) = first["findings"]
    assert "does not say how alike clean images are" in finding["text"]

    monkeypatch.setattr(probing, "_run", lambda *_: "afresh")
    assert probing.probing_study(old, images, full=False, cache=tmp_path) == first
    assert probing.probing_study(old, images, full=False, cache=tmp_path, seed=1) == "afresh"
    assert probing.probing_study(guard, images, full=False, cache=tmp_path) == "afresh"
