"""What an evaluation keeps in its cache: attacks, a chunk at a time, and finished studies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from depthguard.api.guard import Guard, fitted
from depthguard.attacks.attacked import ARRAYS, Attacked
from depthguard.attacks.registry import Attack
from depthguard.attacks.run import attack_images, images_at_once
from depthguard.cache import Cache, Work, digest, plugin_digest
from depthguard.data.imageset import ImageSet
from depthguard.data.uploads import file_preprocessing, open_files
from depthguard.models.classifier import Classifier
from depthguard.models.fingerprint import fingerprint
from depthguard.models.guarded import guarded

Study = TypeVar("Study")

_SMALLEST_CHUNK = 16
_IMAGES_COMPARED = 4  # to see whether a model still behaves as it did


@dataclass
class AttackCache:
    """With no ``folder``, every attack is made afresh."""

    folder: Path | None
    classifier: Classifier
    seed: int
    rounded: bool

    def attack(self, images: ImageSet, attack: Attack) -> Attacked:
        # In chunks, it would learn from a few images at a time, and be the weaker for it.
        if attack.method.pooled:
            return self._chunk(images, attack)

        size = max(images_at_once(self.classifier, images, attack), _SMALLEST_CHUNK)

        return Attacked.join([self._chunk(chunk, attack) for chunk in images.chunks(size, "Images")])

    @cached_property
    def _cache(self) -> Cache:
        return Cache(self.folder).keyed(model_key(self.classifier), self.seed, self.rounded)

    def _chunk(self, images: ImageSet, attack: Attack) -> Attacked:
        def make() -> Work:
            attacked = attack_images(self.classifier, images, attack, self.seed, self.rounded)
            return {key: torch.from_numpy(values) for key, values in attacked.arrays.items()}

        work = make() if self.folder is None else self._keyed(images, attack).remember(attack.name, make)

        return Attacked(*(work[key].numpy() for key in ARRAYS))

    def _keyed(self, images: ImageSet, attack: Attack) -> Cache:
        key = [attack.canonical, plugin_digest(attack.method.function), _images_key(images)]
        if attack.upload:
            key += map(
                digest, open_files(images, file_preprocessing(self.classifier, images), attack.upload.side)
            )

        return self._cache.keyed(key, outputs=_logits(self.classifier, images))


def remembered_study(
    folder: Path | None,
    name: str,
    guards: Sequence[Guard],
    images: ImageSet,
    options: Any,
    run: Callable[[], Study],
) -> Study:
    """``images`` are all that the study may use, and ``options`` are all its settings."""
    if folder is None:
        return run()

    outputs = []
    for guard in guards:
        scores = guard.check(images[:_IMAGES_COMPARED]).score
        outputs += [_logits(guard.classifier, images).flatten(), torch.from_numpy(scores)]

    cache = Cache(folder).keyed(
        options, list(map(_guard_key, guards)), _images_key(images), outputs=torch.cat(outputs)
    )

    return cache.remember(name, lambda: {"study": run()})["study"]


def model_key(classifier: Classifier) -> tuple[Any, ...]:
    """The weights, and how the model is fed and read. The rest of the preprocessing shows in the pixels."""
    preprocessing = classifier.preprocessing
    normalisation = (preprocessing.mean, preprocessing.std, preprocessing.bgr)
    outputs = (classifier.outputs.name, bool(classifier.outputs.probabilities))

    key = (
        fingerprint(classifier.model),
        normalisation,
        outputs,
        guarded(classifier).protected,
        guarded(classifier).cutoff,
    )
    stand_in = classifier.backend.stand_in

    return key if stand_in is None else (*key, model_key(stand_in))


def _guard_key(guard: Guard) -> tuple[Any, ...]:
    """The calibration scores depend on the model, on any witness, and on all that the detector learnt."""
    parts = fitted(guard)
    code = plugin_digest(type(parts.detector))

    return guard.describe(), model_key(parts.classifier), code, parts.record.calibration


def _images_key(images: ImageSet) -> str:
    return digest([images.y, *(digest(chunk.load()) for chunk in images.chunks(_SMALLEST_CHUNK))])


def _logits(classifier: Classifier, images: ImageSet) -> Tensor:
    return classifier(images[:_IMAGES_COMPARED].load(classifier.device)).cpu()
