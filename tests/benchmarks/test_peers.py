import torch

import depthguard as dg
from benchmarks.evasion import peers


def test_the_libraries_attack_the_verdicts_that_judge_them(lenet, digits):
    guard = dg.Guard(lenet, "softmax").fit((digits[0][:600], digits[1][:600]))
    x = torch.from_numpy(digits[0][600:]).permute(0, 3, 1, 2) / 255
    verdicts = guard.check(x)
    assert (verdicts.disputed & ~verdicts.flagged).any()

    wrong_labels = torch.from_numpy(verdicts.label + 1) % 10
    module = peers.Watched(peers.Task(guard, x, wrong_labels, 2, steps=1))
    module(x)

    assert module.found.size.isfinite().tolist() == (~verdicts.flagged & ~verdicts.disputed).tolist()
