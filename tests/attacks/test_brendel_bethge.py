import sys

import pytest
import torch

import depthguard as dg
from depthguard.attacks import brendel_bethge


def test_the_walk_improves_on_its_start(lenet, few_digits, interpreted_foolbox):
    x, y = (part[:4] for part in few_digits)
    start, end = (dg.attack(lenet, (x, y), f"brendel-bethge:steps={n}", rounded=False) for n in (1, 20))
    before, after = ((torch.from_numpy(found.x) - x).flatten(1).norm(dim=1) for found in (start, end))
    assert end.success.all() and (after <= before).all() and after.mean() < 0.95 * before.mean()


def test_the_size_of_the_batch_does_not_set_the_step(lenet, few_digits, interpreted_foolbox):
    alone, among = (
        dg.attack(lenet, few_digits[0][:n], "brendel-bethge:steps=8", rounded=False) for n in (1, 6)
    )
    assert abs(alone.x[0] - among.x[0]).max() < 1e-3


def test_an_image_with_no_start_does_not_lose_the_batch(linear, interpreted_foolbox, monkeypatch):
    def stuck_on_the_first(problem, **options):
        return torch.cat([problem.x[:1], deepfool(problem[1:], **options)])

    deepfool = brendel_bethge.deepfool
    monkeypatch.setattr(brendel_bethge, "deepfool", stuck_on_the_first)
    assert linear.attack("brendel-bethge:steps=3", rounded=True)[1].all()  # it starts from noise instead
    monkeypatch.setattr(brendel_bethge, "random_start", lambda problem: (problem.x, problem.y < 0))
    delta, success = linear.attack("brendel-bethge:steps=3")
    assert success.tolist() == [False] + [True] * 23 and not delta[0].any()


def test_nor_does_an_image_on_which_the_solver_fails(linear, interpreted_foolbox, monkeypatch):
    def failing(self, model, inputs, *arguments, **options):
        if (inputs == linear.x[5]).flatten(1).all(1).any():
            raise ZeroDivisionError
        return run(self, model, inputs, *arguments, **options)

    expected, run = linear.attack("brendel-bethge:steps=4")[0], interpreted_foolbox.BrendelBethgeAttack.run
    monkeypatch.setattr(interpreted_foolbox.BrendelBethgeAttack, "run", failing)
    delta, success = linear.attack("brendel-bethge:steps=4")
    assert success.all() and torch.allclose(delta[6:], expected[6:], atol=1e-4)


def test_without_foolbox_it_names_the_extra(linear, monkeypatch):
    monkeypatch.setitem(sys.modules, "foolbox", None)
    with pytest.raises(dg.DepthguardError, match="'foolbox' extra"):
        linear.attack("brendel-bethge")


def test_it_is_a_counter_attack(interpreted_foolbox):
    dg.check_detector("attackdist:attack=brendel-bethge,steps=2")
