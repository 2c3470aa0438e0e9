"""A classifier that carries a second model."""

from concurrent.futures import ThreadPoolExecutor

from torch import nn

import depthguard as dg
from depthguard.models.guarded import GuardedModel


def linear(**options):
    return dg.Classifier(nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(12, 3)), **options)


def test_the_witness_is_held_with_the_model_and_left_as_found():
    paired = GuardedModel(linear(), linear())

    with paired.in_use():
        assert not paired.model.training and not paired.witness.model.training
    assert paired.model.training and paired.witness.model.training


def test_two_models_that_witness_each_other_do_not_deadlock():
    first, second = linear(), linear()

    def hold(classifier):
        for _ in range(300):
            with classifier.in_use():
                assert not classifier.witness.model.training

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(hold, [GuardedModel(first, second), GuardedModel(second, first)], timeout=60))
