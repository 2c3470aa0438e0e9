"""The main job on real data: fit on CIFAR-10 with ResNet-20, then scan in a new process."""

import json
import subprocess
import sys

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import depthguard as dg

PGD = "pgd:eps=8/255,steps=10"


@pytest.mark.parametrize("detector", ["fusion:effort=quick", "hamper:halfspaces=2000"])
def test_fit_save_and_scan(detector, resnet20, cifar10, data_folder, tmp_path):
    x, y = cifar10
    with np.load(data_folder / "cifar10/train.npz") as train:
        reference = train["x"][:400], train["y"][:400]
    known = None if detector.startswith("fusion") else dg.attack(resnet20, (x[:100], y[:100]), PGD)
    guard = dg.Guard(resnet20, detector).fit((x[:500], y[:500]), reference, adversarial=known)
    guard.save(tmp_path / "guard.safetensors")
    assert guard.describe()["model"]["accuracy"] > 0.85

    attacked = dg.attack(resnet20, (x[4400:4430], y[4400:4430]), PGD)
    images = np.concatenate([x[4000:4400], attacked.x[attacked.success]])
    np.save(tmp_path / "new.npy", images)
    scan = [sys.executable, "-m", "depthguard", "scan", "guard.safetensors", "new.npy", "--out", "rows.jsonl"]
    subprocess.run(scan, cwd=tmp_path, check=True)
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    scores, flagged = (np.array([row[key] for row in rows]) for key in ("score", "flagged"))

    assert roc_auc_score(np.arange(len(rows)) >= 400, scores) > 0.98
    assert 0.01 < flagged[:400].mean() < 0.11 and flagged[400:].mean() > 0.9
    alone = [guard.check(image[None]).score[0] for image in images[::40]]
    assert np.allclose(alone, scores[::40], atol=0.01 * scores[:400].std())
