from dataclasses import replace

import pytest
import torch

import depthguard as dg
from depthguard.attacks.deepfool import deepfool
from depthguard.attacks.registry import Attack, Method
from depthguard.attacks.run import attack_batch


@pytest.mark.parametrize("norm", ["2", "inf"])
@pytest.mark.parametrize("rounded", [False, True])
def test_a_targeted_attack_reaches_its_class_with_its_confidence(linear, norm, rounded):
    delta, success = linear.attack(f"cw:norm={norm},target=2,confidence=3", rounded=rounded)
    top = linear.classifier(linear.x + delta).topk(2)
    assert torch.equal(success, linear.y != 2) and not success.all() and not delta[~success].any()
    assert (top.indices[:, 0] == 2).all() and (top.values[:, 0] - top.values[:, 1])[success].min() >= 3


def test_reaching_another_wrong_class_is_not_a_success(linear):
    careless = Method(lambda problem, target: deepfool(replace(problem, target=None)), "minimal", "minimal")
    attack = Attack("careless", careless, {"target": 2})
    found, success = attack_batch(linear.classifier, linear.x, linear.y, attack, 0, False)
    label = linear.classifier(found).argmax(1)
    assert ((label != linear.y) & (label != 2)).any() and success.any()
    assert torch.equal(success, (label == 2) & (linear.y != 2))


def test_rules_that_choose_a_target(linear):
    def reached(rule):
        return linear.classifier(linear.x + linear.attack(f"cw:target={rule}")[0]).argmax(1)

    assert torch.equal(reached("next"), (linear.y + 1) % 4)
    assert torch.equal(reached("likeliest"), linear.classifier(linear.x).topk(2).indices[:, 1])
    assert set(((reached("random") - linear.y) % 4).tolist()) == {1, 2, 3}


def test_a_target_beyond_the_classes_is_refused(linear):
    with pytest.raises(dg.DepthguardError, match="give 0 to 3"):
        linear.attack("cw:target=4")


@pytest.mark.parametrize("scale", [1e-2, 1e3])
def test_the_scale_of_the_logits_does_not_matter(binary, scale):
    with torch.no_grad():
        for parameter in binary.classifier.model.parameters():
            parameter *= scale
    binary.weight = binary.weight * scale
    ratio = binary.attack("cw")[0].flatten(1).norm(dim=1) / binary.distances(2).amin(1)
    assert 1 <= ratio.median() < 1.04


@pytest.mark.parametrize("norm", ["2", "inf"])
def test_it_is_a_counter_attack(norm):
    dg.check_detector(f"attackdist:attack=cw,norm={norm},steps=3")
