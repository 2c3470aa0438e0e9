import pytest
import torch
from torch import nn

import depthguard as dg
from depthguard.attacks.registry import known_families
from depthguard.detectors.fusion.honest_edits import honest_edit
from depthguard.detectors.fusion.renders import actions, fields, regions
from depthguard.detectors.fusion.renders.optimise import Optimiser, RenderAttack, run_together
from depthguard.detectors.fusion.renders.render import Render, draw_render
from depthguard.numerics.rng import Rng

SHAPES = [(3, 32, 32), (1, 28, 28), (3, 9, 7), (5, 4, 4), (3, 2, 40)]


def rng(*key):
    return Rng(key, torch.device("cpu"))


def images(shape, count=3):
    return torch.randint(30, 220, (count, *shape), generator=torch.Generator().manual_seed(0)) / 255


def random_render(x, number):
    source = rng(number)
    return draw_render(x, source, lambda: source.randn(*x.shape))


@pytest.mark.parametrize("shape", SHAPES)
def test_every_render_starts_from_the_image_and_stays_in_range(shape):
    x = images(shape)
    strength = torch.ones(3, 1, 1, 1)

    for number in range(150):
        render = random_render(x, number)
        parameters = torch.zeros(3, *render.shape, requires_grad=True)
        unchanged = render(x, parameters, strength)
        changed = render(x, rng(number, "parameters").randn(3, *render.shape).sign(), strength)

        torch.testing.assert_close(unchanged, x, atol=1e-4, rtol=0)
        assert torch.autograd.grad(unchanged.square().sum(), parameters)[0].isfinite().all()
        assert 0 <= changed.min() <= changed.max() <= 1
        assert render.resembles and render.resembles == known_families(render.resembles)


@pytest.mark.parametrize("shape", SHAPES)
def test_honest_edits_give_8_bit_images_of_the_same_shape(shape):
    x = images(shape)

    for number in range(100):
        _, edited = honest_edit(x, rng(number))
        assert edited.shape == x.shape
        torch.testing.assert_close(edited * 255, (edited * 255).round().clamp(0, 255))


def test_hardly_two_renders_share_a_shape():
    x = images((3, 32, 32), 1)

    changes = []
    for number in range(100):
        render = random_render(x, number)
        parameters = rng("the same").randn(1, *render.shape).sign()
        changes.append((render(x, parameters, torch.ones(1, 1, 1, 1)) - x).flatten())

    alike = torch.corrcoef(torch.stack(changes)).triu(1) > 0.9
    assert alike.any(0).sum() < 20


def test_on_a_linear_model_the_optimiser_reaches_the_corner_that_the_weights_point_to():
    x = images((1, 6, 6))
    linear = nn.Linear(36, 2)
    linear.bias.data = torch.tensor([50.0, 0])
    classifier = dg.Classifier(nn.Sequential(nn.Flatten(), linear))

    field = fields.pixels(x, rng())
    render = Render(field, actions.add(x, field, rng()), regions.whole(x, rng()))
    optimiser = Optimiser(steps=4, reach=2, power=0, momentum=0.5, start=0.5)
    attack = RenderAttack(x, torch.zeros(3).long(), [render], optimiser, rng())
    run_together([attack], classifier, at_once=1)
    attacked, weaker = attack.result(), attack.result(0.5)

    corner = 20 / 255 * (linear.weight[1] - linear.weight[0]).sign().view(1, 1, 6, 6)
    torch.testing.assert_close(attacked, x + corner)
    assert 0 < (weaker - x).abs().max() < 20 / 255
