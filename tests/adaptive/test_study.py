import json

import pytest
import torch

import depthguard as dg
from depthguard import cache
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import open_images
from depthguard.evaluation.evasion import study as module
from depthguard.evaluation.evasion.study import study


def test_the_price_is_the_ratio_of_the_exact_medians(flatland):
    guard = flatland.guard()
    result = study(guard, flatland.images, full=False, count=39, norms=[2], thorough=True, steps=80)
    normals, x = torch.stack([flatland.lead, flatland.weight]), flatland.x[:39].flatten(1)
    limits = torch.tensor([flatland.lead.sum() / 2, guard.threshold]) - x @ normals.T
    bare = (-limits[:, 0] / flatland.lead.norm()).median().item()
    guarded = (limits @ normals.pinverse().T).norm(dim=1).median().item()
    attackers = result["norms"]["2"]["attackers"]
    assert result["norms"]["2"]["bare_median"] == pytest.approx(bare, rel=0.02)
    assert attackers["file"]["price"] == pytest.approx(guarded / bare, rel=0.05)
    assert not attackers["file"]["price_is_lower_bound"]
    assert attackers["model"]["price_is_lower_bound"] and max(attackers["model"]["evaded"]) == 0


def test_a_good_copy_of_the_guard_does_nearly_as_well_as_the_file(flatland):
    guard = flatland.guard()
    result = study(guard, flatland.images, full=True, count=10, steps=30, norms=[2], own=guard)
    prices = {name: attacker["price"] for name, attacker in result["norms"]["2"]["attackers"].items()}
    assert prices["file"] <= prices["method"] < 2 * prices["file"] < prices["model"]


def test_the_full_study_on_digits(digit_guard, lenet, digits, monkeypatch):
    fitted, fit = [], dg.Guard.fit
    monkeypatch.setattr(
        dg.Guard, "fit", lambda self, data: fitted.append((self.seed, data)) or fit(self, data)
    )
    images = open_images((digits[0][1000:1200], digits[1][1000:1200]), lenet)
    result = study(digit_guard, images, full=True, count=6, steps=20)
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert result["images"] == 6 and list(result["norms"]) == ["inf", "2"] and len(result["findings"]) == 12
    for part in result["norms"].values():
        curves = [part["attackers"][name]["evaded"] for name in ("model", "method", "file")] + [
            part["fooled"]
        ]
        assert all(curve == sorted(curve) for curve in curves) and curves[2][-1] == 1
        assert all(list(shares) == sorted(shares) for shares in zip(*curves, strict=True))
        assert part["attackers"]["file"]["price"] >= 1
    ((seed, data),) = fitted
    assert seed != digit_guard.seed and data.rows.min() >= 6


def test_too_few_images_for_a_copy_is_a_finding(flatland):
    result = study(flatland.guard(), flatland.images[:4], full=True, steps=10, norms=[2])
    assert list(result["norms"]["2"]["attackers"]) == ["model", "file"]
    assert result["findings"][0]["title"] == "No attacker who knows the method"


def test_only_images_that_the_model_has_right_are_attacked(flatland):
    labels = (torch.arange(40) >= 3).long()
    assert study(flatland.guard(), ImageSet.of(flatland.x, labels), full=False, steps=10)["images"] == 3
    with pytest.raises(dg.DepthguardError, match="none of these images right"):
        study(flatland.guard(), ImageSet.of(flatland.x, flatland.y + 1), full=False)


def test_the_cache_serves_the_same_study_and_no_other(flatland, tmp_path, monkeypatch):
    guard, runs, run = flatland.guard(), [], module._run
    monkeypatch.setattr(module, "_run", lambda *arguments: runs.append(1) or run(*arguments))
    options = {"full": False, "count": 4, "steps": 10, "cache": tmp_path}
    assert study(guard, flatland.images, **options) == study(guard, flatland.images, **options)
    assert len(runs) == 1
    study(guard, flatland.images[1:], **options)
    study(guard, flatland.images, seed=1, **options)
    guard.fpr = 0.2
    study(guard, flatland.images, **options)
    assert len(runs) == 4


def test_the_cache_notices_a_change_to_the_code_and_a_damaged_file(flatland, tmp_path, monkeypatch):
    guard, runs = flatland.guard(), []
    monkeypatch.setattr(module, "_run", lambda *arguments: runs.append(1) or {"run": len(runs)})

    def latest():
        return study(guard, flatland.images, full=False, count=4, cache=tmp_path)["run"]

    assert (latest(), latest()) == (1, 1)

    (path,) = tmp_path.glob("adaptive-*.safetensors")
    path.write_bytes(path.read_bytes()[:-9])
    assert latest() == 2

    # The same weights and calibration, but the model's own code has changed.
    with flatland.classifier.model.register_forward_hook(lambda _, __, logits: 2 * logits):
        assert (latest(), latest()) == (3, 3)
    assert latest() == 4

    monkeypatch.setattr(cache, "source_digest", lambda *parts: "another release")
    assert latest() == 5
