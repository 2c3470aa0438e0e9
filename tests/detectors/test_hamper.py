import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import depthguard as dg
from depthguard.api.guard import fitted


def floats(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255


def auroc(guard, clean, attacked):
    scores = guard.check(np.concatenate([clean, attacked])).score
    return roc_auc_score(np.arange(len(scores)) >= len(clean), scores)


@pytest.fixture(scope="module")
def aware(lenet, digits):
    holdout = digits[0][:400], digits[1][:400]
    guard = dg.Guard(lenet, "hamper:layers=block2+linear,halfspaces=3000")
    reference = digits[0][1000:], digits[1][1000:]
    return guard.fit(holdout, reference, adversarial=dg.attack(lenet, holdout, "fgsm:eps=0.25"))


def test_the_score_is_the_reported_weights_times_the_class_depths(aware, lenet, digits):
    weights = aware.describe()["details"]["weights"]
    x, reference = floats(digits[0][400:500]), floats(digits[0][1000:])
    depths = {}
    for name, part in (("block2", torch.nn.Sequential(*list(lenet.model)[:2])), ("linear", lenet.model)):
        estimator = dg.HalfspaceMassDepth().fit(part(reference).flatten(1), digits[1][1000:])
        depths[name] = estimator.depth(part(x).flatten(1))
    assert list(weights) == list(depths)
    verdicts = aware.check(x, explain=True)
    for name in depths:  # another draw of halfspaces, so the agreement is close but not exact
        assert np.corrcoef(depths[name] @ weights[name], verdicts.signals[name])[0, 1] > 0.9
    assert np.ptp(verdicts.score - sum(verdicts.signals.values())) < 1e-4


def test_it_learns_the_attack_that_it_is_given(aware, digit_guard, lenet, digits):
    attacked = dg.attack(lenet, digits[0][700:900], "fgsm:eps=0.25")
    assert auroc(aware, digits[0][400:700], attacked.x[attacked.success]) > 0.85
    assert aware.describe()["details"]["training"] == "attack-aware"
    assert digit_guard.describe()["details"]["training"] == "blind to the attack"
    assert fitted(aware).detector.trained_families() == {"given"}


def test_clean_images_given_as_attacks_teach_it_nothing(lenet, digits):
    # With a separate draw of halfspaces for each side, the AUROC here would be 100.
    guard = dg.Guard(lenet, "hamper:halfspaces=300").fit(digits[0][:500], adversarial=digits[0][500:700])
    assert auroc(guard, digits[0][700:1100], digits[0][1100:1500]) == pytest.approx(0.5, abs=0.07)
    assert guard.check(digits[0][700:1100]).score.mean() == pytest.approx(0.5, abs=0.1)


def test_a_subsample_too_large_to_store_is_refused(lenet, digits):
    with pytest.raises(dg.DepthguardError, match="255 or less"):
        dg.Guard(lenet, "hamper:subsample=256").fit(digits[0][:60])


def test_a_saved_guard_knows_the_families_of_its_mix(digit_guard_file, lenet):
    detector = fitted(dg.Guard.load(digit_guard_file, lenet)).detector
    assert detector.trained_families() == {"one-step", "iterated", "minimal"}
