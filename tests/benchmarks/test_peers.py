"""The comparison with other libraries, on a linear model."""

import pytest
import torch
from torch import nn

import depthguard as dg
from benchmarks.evasion import peers
from depthguard.adaptive.search import judge
from depthguard.numerics.norms import size, to_8_bit

for library in ("foolbox", "art", "pyautoattack"):
    pytest.importorskip(library)

CASES = [(norm, name) for norm, attacks in peers.ATTACKS.items() for name in attacks]


@pytest.fixture(scope="module")
def guard():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(192, 5, bias=False))
        return dg.Guard(dg.Classifier(model, 0.5, 0.1), "softmax", fpr=0.1).fit(torch.rand(100, 3, 8, 8))


@pytest.mark.parametrize(("norm", "name"), CASES)
def test_each_attack_is_credited_with_true_evasions_only(guard, norm, name):
    x = to_8_bit(torch.rand(6, 3, 8, 8))
    y = guard.classifier(x).argmax(1)
    found = peers.ATTACKS[norm][name](peers.Task(guard, x, y, float(norm), steps=6))

    assert found.success.any()
    assert torch.equal(judge(guard, found.images, y), found.success)
    assert torch.equal(found.images, to_8_bit(found.images))
    assert torch.equal(size(found.images - x, float(norm))[found.success], found.size[found.success])


def test_a_gradient_counts_as_a_second_pass(guard):
    passes = peers.Passes()
    with guard.classifier.model.register_forward_hook(passes):
        guard.classifier(torch.rand(3, 3, 8, 8))
        dg.as_module(guard, fpr=0.5)(torch.rand(2, 3, 8, 8).requires_grad_()).sum().backward()

    assert passes.count == 3 + 2 * 2


def test_the_libraries_attack_the_verdicts_that_judge_them(lenet, digits):
    guard = dg.Guard(lenet, "softmax").fit((digits[0][:600], digits[1][:600]))
    x = torch.from_numpy(digits[0][600:]).permute(0, 3, 1, 2) / 255
    verdicts = guard.check(x)
    assert (verdicts.disputed & ~verdicts.flagged).any()

    wrong_labels = torch.from_numpy(verdicts.label + 1) % 10
    module = peers.Watched(peers.Task(guard, x, wrong_labels, 2, steps=1))
    module(x)

    assert module.found.size.isfinite().tolist() == (~verdicts.flagged & ~verdicts.disputed).tolist()
