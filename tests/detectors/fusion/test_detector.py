from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import depthguard as dg
from depthguard.api.guard import fitted
from depthguard.attacks.problem import margin
from depthguard.detectors.fusion import examples
from depthguard.detectors.fusion.combiner import Combiner
from depthguard.detectors.fusion.groups.counter import curvature_along
from depthguard.detectors.fusion.renders import attacks
from depthguard.detectors.fusion.training_set import Rows, TrainingSet
from depthguard.progress import reporting_to

GROUPS = ["confidence", "depth", "texture", "views"]  # too few digits for the pixel network


def first(pair, count, start=0):
    return tuple(part[start : start + count] for part in pair)


def auroc(guard, clean, attacked):
    scores = guard.check(clean).score, guard.check(attacked.x[attacked.success]).score
    return roc_auc_score(np.repeat([0, 1], list(map(len, scores))), np.concatenate(scores))


def random_model(*layers):
    model, rng = nn.Sequential(*layers), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3, generator=rng)
    return dg.Classifier(model)


def random_images(count, *shape):
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="module")
def guard(lenet, digits):
    return dg.Guard(lenet).fit(first(digits, 800))


@pytest.mark.parametrize("spec", ["pgd:eps=0.2", "deepfool", "cw:norm=2,steps=15", "square:eps=0.3,steps=60"])
def test_it_catches_attacks_on_digits(guard, lenet, digits, spec):
    assert auroc(guard, digits[0][1000:], dg.attack(lenet, first(digits, 60, 1000), spec)) > 0.97


def test_digits_are_not_mirrored(lenet, digits):
    details = dg.Guard(lenet, "fusion-clean").fit(first(digits, 800)).describe()["details"]
    assert details["signals"] == ["confidence", "depth", "texture", "counter", "views"]
    assert not any("mirrored" in view for view in details["views"])


def test_photographs_are_mirrored_and_no_attack_is_needed(resnet20, cifar10, monkeypatch):
    monkeypatch.setattr(examples, "listed_batches", None)
    guard = dg.Guard(resnet20, "fusion-clean").fit(first(cifar10, 400))
    assert guard.describe()["details"]["views"][0] == "mirrored"
    attacked = dg.attack(resnet20, first(cifar10, 30, 500), "pgd:norm=2,eps=0.5,steps=10")
    assert auroc(guard, cifar10[0][600:700], attacked) > 0.95


def test_explanations_add_up_to_the_score(guard, lenet, digits):
    noisy = dg.attack(lenet, first(digits, 20, 1000), "fgsm:eps=0.3")
    verdicts = guard.check(np.concatenate([digits[0][1000:1020], noisy.x]), explain=True)
    assert list(verdicts.signals) == GROUPS
    assert np.ptp(verdicts.score - sum(verdicts.signals.values())) < 1e-2
    assert max(GROUPS, key=lambda name: verdicts.signals[name][20:].mean()) == "texture"


def test_a_family_stays_out_and_given_attacks_come_in(lenet, digits):
    holdout = first(digits, 100)
    given = dg.attack(lenet, holdout, "fgsm:eps=0.3")
    guard = dg.Guard(lenet).fit(holdout, adversarial=given, without=["iterated", "query"])
    families = fitted(guard).detector.trained_families()
    assert not families & {"iterated", "query"}
    assert families >= {"one-step", "minimal", "diverse", "spatial", "given"}


def test_the_cheap_setting_checks_without_a_gradient(lenet, digits, monkeypatch):
    guard = dg.Guard(lenet, "fusion-clean:gradients=false").fit(first(digits, 100))
    monkeypatch.setattr(torch.autograd, "grad", None)
    assert np.isfinite(guard.check(digits[0][1000:1010]).score).all()


def test_a_model_without_gradients_is_told_what_was_left_out(lenet, digits):
    class Detached(nn.Sequential):
        def forward(self, x):
            return super().forward(x).detach()

    guard = dg.Guard(dg.Classifier(Detached(*lenet.model)), "fusion:gradients=true").fit(first(digits, 100))
    details = guard.describe()["details"]
    assert set(details["training attacks"]) <= {"query", "spatial", "edits"}
    assert sum("no gradients" in note for note in details["left out"]) == 2


@pytest.mark.parametrize(("outputs", "depth"), [(1, True), (2, True), (1000, False)])
def test_it_uses_the_signals_that_unlabelled_data_supports(outputs, depth):
    classifier = random_model(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 7 * 5, outputs))
    guard = dg.Guard(classifier).fit(random_images(120, 3, 9, 7))
    facts = guard.describe()
    assert ("depth" in facts["details"]["signals"]) == depth == (facts["images"]["reference"] > 0)
    assert any("depth" in note for note in facts["details"]["left out"]) != depth
    assert np.abs(guard.check(random_images(5, 3, 9, 7) / 2).score).max() < 1e30


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("fusion:signals=colour", "unknown group of signals"),
        ("fusion:signals=counter,gradients=false", "none of"),
        ("fusion:signals=texture,support=0.5", "support= needs"),
    ],
)
def test_bad_signals_are_refused(lenet, digits, spec, message):
    with pytest.raises(dg.DepthguardError, match=message):
        dg.Guard(lenet, spec).fit(first(digits, 60))


def smooth_model():
    return random_model(nn.Flatten(), nn.Linear(36, 8), nn.Softplus(), nn.Linear(8, 2))


def test_curvature_is_the_hessian_of_a_smooth_model():
    classifier, (x, vector), label = smooth_model(), random_images(8, 1, 6, 6).split(4), torch.zeros(4).long()
    exact = torch.autograd.functional.hvp(lambda z: margin(classifier.model(z), label).sum(), x, vector)[1]
    torch.testing.assert_close(curvature_along(classifier, x, label, vector), exact, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("signals", ["counter", "texture", "views"])
def test_the_surrogate_hides_no_gradient(signals):
    classifier, x = smooth_model(), 0.25 + random_images(140, 1, 6, 6) / 2
    detector = fitted(dg.Guard(classifier, f"fusion-clean:signals={signals}").fit(x[:100])).detector
    probe, step = x[100:].clone().requires_grad_(), 2e-4 * (x[:40] - 0.5).sign()
    slope = torch.autograd.grad(detector.score(classifier, probe).score.sum(), probe)[0]
    ahead, behind = (detector.score(classifier, x[100:] + way * step).score for way in (1, -1))
    error = (slope * step).sum((1, 2, 3)) / ((ahead - behind) / 2) - 1
    assert error.abs().median() < 0.05


def test_poor_support_is_flagged_whatever_the_committee_says():
    """The training attacks differ only in the second group, so the committee has no use for the first."""
    rng = torch.Generator().manual_seed(0)
    clean, benign, attacked, fresh = torch.randn(4, 600, 3, generator=rng)
    parts = {"clean": clean, "honest": benign, "listed": attacked + torch.tensor([0, 5.0, 0])}
    rows = [Rows(kind, values, torch.arange(600), torch.zeros(600).bool()) for kind, values in parts.items()]
    setup = SimpleNamespace(context=SimpleNamespace(key=0, has_photographs=False))
    judge, _ = Combiner.fit(TrainingSet({"views": 1, "texture": 2}, rows), setup, support=0.6)
    threshold = judge(fresh).quantile(0.95)
    assert judge(torch.tensor([[-2.3, -1.0, 0]])) > threshold > judge(torch.tensor([[2.3, -1.0, 0]]))


@pytest.mark.parametrize(("spec", "counter"), [("", False), ("gradients=true", True), ("steps=1", True)])
def test_a_check_pays_for_a_gradient_only_when_asked(lenet, digits, spec, counter):
    guard = dg.Guard(lenet, f"fusion:effort=quick,{spec}").fit(first(digits, 60))
    assert ("counter" in guard.describe()["details"]["signals"]) == counter


def test_a_witness_catches_what_the_other_signals_cannot(digits):
    """Two linear models, that each read half of the image, so an attack on one misses the other."""
    x, y = first(digits, 1400)
    pixels = torch.from_numpy(x).flatten(1) / 255

    def reading(columns):
        seen = pixels[:1000] * (torch.arange(784) % 2 == columns)
        targets = 10 * torch.eye(10)[y[:1000]]
        linear = nn.Linear(784, 10, bias=False)
        linear.weight.data = torch.linalg.solve(seen.T @ seen + 10 * torch.eye(784), seen.T @ targets).T
        return dg.Classifier(nn.Sequential(nn.Flatten(), linear))

    model = reading(0)
    holdout = (x[1000:], y[1000:])
    attacked = dg.attack(model, first(digits, 100, 1400), "pgd:eps=0.08,steps=5")
    alone = dg.Guard(model, "fusion:signals=confidence,effort=quick").fit(holdout)
    paired = dg.Guard(model, "fusion:signals=confidence+witness,effort=quick", witness=reading(1)).fit(
        holdout
    )

    clean = digits[0][1500:]
    assert auroc(paired, clean, attacked) > max(auroc(alone, clean, attacked) + 0.05, 0.95)


def test_a_killed_fit_resumes_and_gives_the_same_guard(lenet, digits, tmp_path, monkeypatch):
    holdout = first(digits, 100)
    attack = attacks.run_together
    calls = []

    def counted(*arguments, **options):
        calls.append(1)
        if len(calls) == limit:
            raise KeyboardInterrupt
        return attack(*arguments, **options)

    monkeypatch.setattr(attacks, "run_together", counted)
    limit = None
    whole = dg.Guard(lenet, "fusion:effort=quick").fit(holdout)
    total = len(calls)

    calls.clear()
    limit = 2
    with pytest.raises(KeyboardInterrupt):
        dg.Guard(lenet, "fusion:effort=quick").fit(holdout, cache=tmp_path)

    calls.clear()
    limit = None
    resumed = dg.Guard(lenet, "fusion:effort=quick").fit(holdout, cache=tmp_path)

    assert len(calls) == total - 1
    np.testing.assert_array_equal(resumed.check(holdout).score, whole.check(holdout).score)


def test_saved_work_serves_a_fit_that_withholds_a_family_and_is_mended(lenet, digits, tmp_path):
    holdout = first(digits, 100)
    dg.Guard(lenet, "fusion:effort=quick").fit(holdout, cache=tmp_path)

    (damaged,) = tmp_path.glob("clean-0-*.safetensors")
    damaged.write_bytes(damaged.read_bytes()[:-4000] + b"\xff" * 4000)

    fresh, reused = (
        dg.Guard(lenet, "fusion:effort=quick").fit(holdout, without=["iterated"], cache=cache)
        for cache in (None, tmp_path)
    )
    np.testing.assert_array_equal(reused.check(holdout).score, fresh.check(holdout).score)


def test_a_fit_says_how_long_it_will_take_before_the_long_work(lenet, digits):
    events = []

    class Listener:
        say = staticmethod(events.append)

        def track(self, items, description, total, forecast):
            events.append(description)
            return items

    with reporting_to(Listener()):
        dg.Guard(lenet, "fusion-clean").fit(first(digits, 60))

    (forecast,) = (index for index, event in enumerate(events) if event.startswith("The fit will take"))
    assert forecast < events.index("Making and measuring examples")


def test_the_fit_s_own_estimate_is_near_what_fresh_attacks_show(guard, lenet, digits):
    detector = fitted(guard).detector
    attacked = dg.attack(lenet, first(digits, 100, 1000), "smooth:eps=64/255,steps=10")
    caught = guard.check(attacked.x[attacked.success]).flagged.mean()

    assert abs(detector.held_out.caught["5%"]["smooth"] - caught) < 0.15
    assert [line[:5] for line in detector.summary()[:2]] == ["At 5%", "At 1%"]
