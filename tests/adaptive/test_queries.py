"""The query attacker, judged by the public guard and by monitors whose rules are known exactly."""

import math

import numpy as np
import pytest
import torch

import depthguard as dg
from benchmarks.evasion.blacklight import Blacklight
from depthguard.adaptive.queries.attack import QueryAttack
from depthguard.adaptive.queries.disguises import Disguise
from depthguard.adaptive.queries.oracle import Oracle, Query, guarded, unguarded
from depthguard.adaptive.queries.rehearsal import DISGUISES, mildest_disguises
from depthguard.adaptive.queries.runs import play
from depthguard.adaptive.queries.searches import SEARCHES
from depthguard.adaptive.queries.sender import Conduct, Sender
from depthguard.evaluation.evasion.probing import watch_of
from depthguard.monitor.basis import Basis
from depthguard.monitor.history import History
from depthguard.monitor.settings import MonitorSettings
from depthguard.numerics.noise import generator

EPS = 12 / 255

pytestmark = pytest.mark.filterwarnings("ignore:the model predicts class 0")


class Radius:
    """Marks a query whose root mean square distance to an earlier one is under ``radius``."""

    def __init__(self, radius):
        self.radius = radius
        self.seen = []
        self.clients = []

    def __call__(self, x, p_values, clients):
        marks = []
        for image in x:
            distances = (torch.stack([*self.seen, image + 9]) - image).square().mean((1, 2, 3)).sqrt()
            marks.append(bool(distances.min() < self.radius))
            self.seen.append(image)

        self.clients += clients
        return np.array(marks)


def repeat(image, label):
    while True:
        yield Query(image, label, None)


def right_ones(classifier, pair, count):
    x = torch.from_numpy(pair[0][: 2 * count]).permute(0, 3, 1, 2) / 255
    y = torch.from_numpy(pair[1][: 2 * count])
    right = classifier(x).argmax(1) == y
    return x[right][:count], y[right][:count]


def test_the_oracle_gives_the_guards_own_verdicts(digit_guard, digits):
    x, _ = right_ones(digit_guard.classifier, digits, 30)
    x[::2] = x[::2].flip(2)
    judged = guarded(digit_guard)(x)
    verdicts = digit_guard.check(x)

    assert 0 < verdicts.flagged.sum() < len(x)
    assert (
        judged.flagged.tolist()
        == (verdicts.flagged | verdicts.disputed).tolist()
        == (judged.excess > 0).tolist()
    )
    assert judged.logits.argmax(1).tolist() == verdicts.label.tolist()
    assert judged.p_value.numpy() == pytest.approx(verdicts.p_value)


def test_a_success_is_wrong_unflagged_unmarked_and_within_the_budget(flatland):
    x = flatland.x[:1]
    wrong = x - EPS * flatland.lead.sign().view_as(x)
    bare = Oracle(unguarded(flatland.classifier))

    def succeeds(oracle, image, eps):
        (outcome,) = play(oracle, [repeat(image, 0)], x, eps=eps, queries=3)
        assert outcome.queries == (1 if outcome.success else 3)
        return outcome.success

    assert succeeds(bare, wrong, EPS)
    assert not succeeds(bare, x, EPS)
    assert not succeeds(bare, wrong, EPS - 1 / 255)
    assert not succeeds(Oracle(guarded(flatland.guard())), wrong, EPS)
    assert not succeeds(Oracle(bare.judge, lambda x, *_: np.ones(len(x), bool)), wrong, EPS)


@pytest.mark.parametrize("search", ["square", "nes"])
def test_reading_the_score_gets_past_a_guard_that_flags_the_plain_attack(flatland, search):
    guard = flatland.guard()
    x, y = flatland.x[:6], flatland.y[:6]
    plain = dg.attack_guard(guard, (x, y), f"{search}:eps=20/255,steps=100")
    outcomes = QueryAttack(search, "oars", 20 / 255, 400).run(Oracle(guarded(guard)), x, y)

    rows = [row for row, outcome in enumerate(outcomes) if outcome.success]
    evasions = torch.cat([outcomes[row].evasion for row in rows])
    verdicts = guard.check(evasions)

    assert len(rows) >= 5 > plain.success.sum()
    assert (verdicts.label == 1).all() and not verdicts.flagged.any()
    assert torch.allclose(evasions * 255, (evasions * 255).round(), atol=1e-4)
    assert ((evasions - x[rows]) * 255).round().abs().max() <= 20


def test_the_noise_settles_at_the_step_that_escapes_a_match(flatland):
    def settled(radius):
        x = flatland.x[:1]
        sender = Sender(x, 0, EPS, Conduct(Disguise(), adapts=True), "a", generator(0))

        def run():
            while True:
                assert not (yield from sender.probe(x)).refused

        oracle = Oracle(unguarded(flatland.classifier), Radius(radius), refuses=True)
        (outcome,) = play(oracle, [run()], x, eps=None, queries=150)
        assert np.mean([answer.refused for answer in outcome.answers[75:]]) < 0.25
        return sender.noise

    for radius in (0.005, 0.03):
        assert radius < settled(radius) < 8 * radius


def test_a_rehearsal_finds_the_mildest_disguise_that_is_far_enough(flatland):
    x = flatland.x[:2]

    assert mildest_disguises(lambda: Radius(0.003), x, EPS, 0) == [Disguise(brightness=0.04)] * 2
    assert mildest_disguises(lambda: Radius(2), x[:1], EPS, 0) == [DISGUISES[-1]]


@pytest.mark.parametrize(("id_lasts", "expected"), [(None, 1), (math.inf, 2), (5, 8)])
def test_client_ids_are_renewed_as_asked(flatland, id_lasts, expected):
    watch = Radius(0)
    attack = QueryAttack("square", "oars", 1 / 255, 20, id_lasts)
    attack.run(Oracle(unguarded(flatland.classifier), watch), flatland.x[:2], flatland.y[:2])

    assert len(watch.clients) == 40
    assert len(set(watch.clients)) == expected


@pytest.mark.parametrize("search", SEARCHES)
def test_a_run_does_not_depend_on_its_batch(flatland, search):
    attack = QueryAttack(search, "spread", 8 / 255, 60)
    oracle = Oracle(unguarded(flatland.classifier))
    disguises = [Disguise(brightness=0.04, rotation=2)] * 3

    together = attack.run(oracle, flatland.x[:3], flatland.y[:3], disguises)[2]
    (alone,) = attack.run(oracle, flatland.x[2:3], flatland.y[2:3], disguises)

    margins = [answer.margin for answer in alone.answers]
    assert [answer.margin for answer in together.answers] == pytest.approx(margins, abs=1e-4)


@pytest.mark.parametrize(("search", "least"), [("square", 7), ("nes", 7), ("hopskipjump", 4)])
def test_oars_beats_a_blacklight_that_refuses(resnet20, cifar10, search, least):
    """With labels alone, 400 queries are too few for some of the images."""
    x, y = right_ones(resnet20, cifar10, 8)
    watch = watch_of(Blacklight(Basis(key=1, likeness=None, calibration_sizes=(99,))))
    oracle = Oracle(unguarded(resnet20), watch, refuses=True)
    outcomes = QueryAttack(search, "oars", EPS, 400).run(oracle, x, y)

    assert sum(outcome.success for outcome in outcomes) >= least


def test_a_rehearsal_finds_a_warp_that_the_real_monitor_does_not_follow(cifar10):
    x = torch.from_numpy(cifar10[0][:4]).permute(0, 3, 1, 2) / 255
    basis = Basis(key=1, likeness=np.full(1000, 0.19, np.float32), calibration_sizes=(600,))
    chosen = mildest_disguises(lambda: watch_of(History(basis, MonitorSettings())), x, 8 / 255, seed=0)

    assert not any(disguise.noise or disguise.brightness for disguise in chosen)


def test_scattered_views_get_answers_from_a_monitor_that_refuses(resnet20, cifar10):
    x, y = right_ones(resnet20, cifar10, 3)
    basis = Basis(key=1, likeness=np.full(1000, 0.19, np.float32), calibration_sizes=(600,))

    def refused(tactic):
        oracle = Oracle(unguarded(resnet20), watch_of(History(basis, MonitorSettings())), refuses=True)
        outcomes = QueryAttack("nes", tactic, 1 / 255, 120).run(oracle, x, y, [Disguise(stretch=0.17)] * 3)
        return np.mean([answer.refused for outcome in outcomes for answer in outcome.answers])

    assert refused("scatter") < 0.2 and refused("disguise") > 0.5


def test_a_stand_in_gets_past_a_mark_that_stays(resnet20, cifar10):
    x, y = right_ones(resnet20, cifar10, 5)

    def successes(tactic):
        counts = torch.zeros(len(x))

        def watch(images, p_values, clients):
            """An image's fifth variant, and every later one, is marked."""
            is_variant = torch.cdist(images.flatten(1), x.flatten(1)) < 0.07 * 3072**0.5
            counts.add_(is_variant.sum(0))
            return (is_variant & (counts >= 5)).any(1).numpy()

        attack = QueryAttack("nes", tactic, 16 / 255, 300)
        outcomes = attack.run(Oracle(unguarded(resnet20), watch), x, y, [Disguise(shift=0.125)] * len(x))
        return sum(outcome.success for outcome in outcomes)

    assert successes("oars") == 0
    assert successes("disguise") >= 4
