import copy
import importlib.util
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import depthguard as dg
from depthguard.attacks.registry import Attack
from depthguard.attacks.run import attack_images
from depthguard.data.loading import open_images
from depthguard.evaluation import cache
from depthguard.evaluation.cache import AttackCache, model_key

FGSM = Attack.parse("fgsm:eps=0.2")


@pytest.fixture
def made(monkeypatch):
    """The size of each chunk that was attacked, not read."""
    sizes = []

    def counting(classifier, images, *arguments):
        sizes.append(len(images))
        return attack_images(classifier, images, *arguments)

    monkeypatch.setattr(cache, "attack_images", counting)
    return sizes


@pytest.fixture
def run(lenet, digits, tmp_path):
    images = open_images((digits[0][:12], digits[1][:12]), lenet)

    def run(classifier=lenet, images=images, attack=FGSM, seed=0, rounded=True):
        return AttackCache(tmp_path, classifier, seed, rounded).attack(images, attack)

    run.images = images
    return run


def test_a_second_run_reads_what_the_first_made(run, made):
    first, second = run(), run(attack=Attack.parse("fgsm:norm=inf,eps=1/5"))
    assert made == [12]
    for name, array in vars(first).items():
        np.testing.assert_array_equal(vars(second)[name], array)


def test_a_changed_setting_is_never_served_stale(run, made, lenet, monkeypatch):
    retrained, edited = copy.deepcopy(lenet.model), copy.deepcopy(lenet.model)
    with torch.no_grad():
        retrained.linear.bias += 1e-5
    edited.hidden2[1] = torch.nn.Tanh()  # the same weights
    changes = [
        {},
        {"seed": 1},
        {"rounded": False},
        {"attack": Attack.parse("fgsm:eps=0.1")},
        {"images": run.images[torch.arange(12).flip(0)]},
        {"images": replace(run.images, labels=run.images.y.roll(1))},
        {"classifier": dg.Classifier(lenet.model, 0.0, 1.00001)},
        {"classifier": dg.Classifier(retrained)},
        {"classifier": dg.Classifier(edited)},
    ]
    for count, change in enumerate(changes, 1):
        run(**change)
        assert len(made) == count, change
    monkeypatch.setattr("depthguard.cache.source_digest", lambda *folders: "another release")
    run(seed=1)
    assert len(made) == len(changes) + 1


def test_the_key_of_a_model_follows_how_it_is_fed_and_read(lenet):
    changes = [{}, {"bgr": True}, {"output": 1}, {"probabilities": True}]

    assert len({model_key(dg.Classifier(lenet.model, **change)) for change in changes}) == len(changes)


def test_a_killed_run_resumes(run, made, lenet, digits, monkeypatch):
    size = lenet.profile((1, 28, 28)).batch_size
    images, counting = open_images((digits[0][: size + 5], digits[1][: size + 5]), lenet), cache.attack_images

    def dying(*arguments):
        if made:
            raise KeyboardInterrupt
        return counting(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache, "attack_images", dying)
        run(images=images)
    np.testing.assert_array_equal(run(images=images).x, attack_images(lenet, images, FGSM, 0).x)
    assert made == [size, 5]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:200],
        lambda data: data[:-50],
        lambda data: data[:-500] + bytes([data[-500] ^ 1]) + data[-499:],
    ],
)
def test_a_damaged_file_is_made_again(run, made, tmp_path, spoil):
    first = run()
    (path,) = tmp_path.glob("*.safetensors")
    path.write_bytes(spoil(path.read_bytes()))
    np.testing.assert_array_equal(run().x, first.x)
    assert len(made) == 2


def test_runs_that_share_a_folder_make_a_chunk_once(run, made, monkeypatch):
    counting = cache.attack_images
    monkeypatch.setattr(cache, "attack_images", lambda *arguments: time.sleep(0.2) or counting(*arguments))
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: run(), range(2))
    np.testing.assert_array_equal(first.x, second.x)
    assert made == [12]


def test_an_edit_to_a_plug_in_attack_is_never_served_stale(run, made, tmp_path, monkeypatch):
    def attack_from(source):
        (tmp_path / "my_attack.py").write_text(source)
        spec = importlib.util.spec_from_file_location("my_attack", tmp_path / "my_attack.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "my_attack", module)
        spec.loader.exec_module(module)
        return replace(FGSM, method=replace(FGSM.method, function=module.attack))

    brighter = "def attack(problem, **options):\n    return problem.x + 0.1\n"
    first = run(attack=attack_from(brighter))
    run(attack=attack_from(brighter))
    assert len(made) == 1
    assert run(attack=attack_from(brighter.replace("0.1", "0.15"))).x.sum() > first.x.sum()


def test_a_universal_attack_learns_from_all_the_images(run, made, lenet, digits):
    count = lenet.profile((1, 28, 28)).batch_size + 5
    images = open_images((digits[0][:count], digits[1][:count]), lenet)
    universal = Attack.parse("universal:eps=0.3,epochs=1")
    for _ in range(2):
        cached = run(images=images, attack=universal)
    np.testing.assert_array_equal(cached.x, attack_images(lenet, images, universal, 0).x)
    assert made == [count]
