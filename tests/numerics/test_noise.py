import numpy as np
import torch
from scipy import stats

from depthguard.numerics.noise import Noise, derive_key, generator, image_ids

X = torch.randint(255, (50, 3, 4, 4), generator=generator("images")) / 255


def splitmix64(state):
    """Steele, Lea and Flood's generator, in Python's own integers."""
    while True:
        state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def test_the_stream_is_splitmix64():
    # The finaliser maps 0 to 0, so this seed starts the stream from the state 0.
    found = Noise(torch.tensor([derive_key("tag")])).uniform((100,), "tag")[0]
    stream = splitmix64(0)
    assert found.tolist() == [((next(stream) >> 41) + 0.5) / 2**23 for _ in range(100)]


def test_an_image_gets_the_same_numbers_in_any_batch():
    whole = Noise.of(X, 7).normal((5,), "a")
    assert torch.equal(Noise.of(X[[9, 3]], 7).normal((5,), "a"), whole[[9, 3]])
    assert torch.equal(Noise.of(X, 7)[3:5].normal((5,), "a"), whole[3:5])


def test_keys_tags_and_images_give_independent_streams():
    draws = [Noise.of(X[:4], key).uniform((5000,), tag) for key, tag in [(1, "a"), (2, "a"), (1, "b")]]
    assert np.abs(np.corrcoef(torch.cat(draws)) - np.eye(12)).max() < 0.06


def test_the_distributions():
    noise = Noise.of(X, 0)
    assert stats.kstest(noise.uniform((400,)).flatten(), "uniform").pvalue > 0.001
    assert stats.kstest(noise.normal((400,)).flatten(), "norm").pvalue > 0.001
    counts = noise.integers(7, (400,)).flatten().bincount()
    assert len(counts) == 7 and stats.chisquare(counts).pvalue > 0.001


def test_an_identity_sees_one_level_but_not_rounding_error():
    changed = X[0].flatten() + torch.eye(48) / 255
    assert len(torch.cat([image_ids(changed), image_ids(X)]).unique()) == 48 + 50
    assert torch.equal(image_ids(X + 1e-6), image_ids(X))
