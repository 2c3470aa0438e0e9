import numpy as np
import torch

from benchmarks.evasion.blacklight import Blacklight, Fingerprinter
from depthguard.api.guard import fitted
from depthguard.api.monitor import monitor_of
from depthguard.monitor.basis import Basis


def test_a_fingerprint_is_the_highest_hashes_of_the_salted_windows():
    pixels = np.random.randint(256, size=(6, 7, 3))
    random = np.random.default_rng(3)
    salt = random.uniform(0, 255, pixels.size)
    weights = random.integers(0, 2**64, 20, np.uint64).tolist()

    levels = [round((pixel + grain) % 255 / 50) for pixel, grain in zip(pixels.flat, salt, strict=True)]
    hashes = set()
    for start in range(len(levels) - 19):
        window = zip(levels[start : start + 20], weights, strict=True)
        hashes.add(sum(level * weight for level, weight in window) % 2**64)

    x = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
    assert Fingerprinter(3).sign(x).bits[0].tolist() == sorted(hashes)[-50:]


def test_it_marks_variants_and_repeats_but_not_other_images(small_guard, probes):
    monitor = monitor_of(small_guard, Blacklight(Basis.of(fitted(small_guard))))
    images = np.random.randint(256, size=(50, 28, 28, 1), dtype=np.uint8)

    assert not monitor.check(images).probing.any()
    assert monitor.check(images[:5]).probing.all()
    assert monitor.check(probes(images[9], 20)).probing.mean() > 0.8
