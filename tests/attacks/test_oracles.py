"""Small comparisons with foolbox and ART. benchmarks/attacks.py makes them at full size."""

import numpy as np
import pytest
import torch

import depthguard as dg

foolbox = pytest.importorskip("foolbox")
fa = foolbox.attacks


@pytest.fixture
def model(lenet):
    return foolbox.PyTorchModel(lenet.model, (0, 1), "cpu")


@pytest.mark.parametrize(
    ("spec", "oracle", "eps"),
    [
        ("fgsm:", fa.FGSM(), 0.1),
        ("fgsm:norm=2,", fa.L2FastGradientAttack(), 1.5),
        ("bim:step=0.02,", fa.LinfBasicIterativeAttack(abs_stepsize=0.02), 0.08),
        ("pgd:", fa.LinfPGD(steps=20, rel_stepsize=0.125), 0.08),
        ("pgd:norm=2,", fa.L2PGD(steps=20, rel_stepsize=0.125), 1.2),
        ("pgd:norm=1,", fa.L1PGD(steps=20, rel_stepsize=0.125), 15),
    ],
)
def test_success_matches_foolbox(lenet, model, few_digits, spec, oracle, eps):
    ours = dg.attack(lenet, few_digits, f"{spec}eps={eps}", rounded=False).success.sum()
    theirs = int(oracle(model, *few_digits, epsilons=eps)[2].sum())
    assert 5 < theirs < 60 and ours >= theirs - 1


@pytest.mark.parametrize(
    ("spec", "oracle", "norm"),
    [
        ("deepfool", fa.L2DeepFoolAttack(), 2),
        ("deepfool:norm=inf", fa.LinfDeepFoolAttack(), np.inf),
        ("cw", fa.L2CarliniWagnerAttack(4, 60, stepsize=0.2, initial_const=1), 2),
        ("cw:norm=inf", fa.LInfFMNAttack(steps=120), np.inf),
        ("hopskipjump:steps=4,queries=50", fa.HopSkipJumpAttack(steps=4, max_gradient_eval_steps=50), 2),
    ],
)
def test_median_distance_matches_foolbox(lenet, model, few_digits, spec, oracle, norm):
    x, y = (part[:16] for part in few_digits)
    ours = dg.attack(lenet, (x, y), spec, rounded=False)
    others = few_digits[0][(few_digits[1] != y[:, None]).int().argmax(1)]
    start = {"starting_points": others} if spec.startswith("hop") else {}
    theirs, _, fooled = oracle(model, x, y, epsilons=None, **start)
    medians = [
        (found - x).flatten(1).norm(norm, dim=1)[fooled].median() for found in (torch.tensor(ours.x), theirs)
    ]
    assert ours.success.all() and fooled.sum() > 12 and medians[0] <= 1.1 * medians[1]


@pytest.mark.filterwarnings("ignore::RuntimeWarning:art")
@pytest.mark.parametrize(("norm", "eps"), [(np.inf, 0.2), (2, 4.0)])
def test_square_matches_art(lenet, few_digits, norm, eps):
    evasion = pytest.importorskip("art.attacks.evasion")
    from art.estimators.classification import PyTorchClassifier

    x, y = few_digits
    model = PyTorchClassifier(lenet.model, None, (1, 28, 28), 10, clip_values=(0, 1), device_type="cpu")
    found = evasion.SquareAttack(model, norm, max_iter=60, eps=eps, verbose=False).generate(
        x.numpy(), y.numpy()
    )
    theirs = int((lenet(torch.from_numpy(found)).argmax(1) != y).sum())
    ours = dg.attack(lenet, few_digits, f"square:norm={norm},eps={eps},steps=60", rounded=False).success.sum()
    assert 0 < theirs < 60 and ours >= theirs - 4  # both are random searches
