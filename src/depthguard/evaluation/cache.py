"""Generated attacks, kept on disk a chunk at a time, so that a killed run resumes.

A file is named by a digest of all that decides its content, so a changed setting finds no file. Files
appear whole or not at all, and a process waits for a chunk that another one is making.
"""

import hashlib
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from depthguard.atomic import replacing
from depthguard.attacks.attacked import ARRAYS, Attacked
from depthguard.attacks.registry import Attack
from depthguard.attacks.run import attack_images, images_at_once
from depthguard.data.imageset import ImageSet
from depthguard.data.uploads import file_preprocessing, open_files
from depthguard.evaluation import cache_keys
from depthguard.models.classifier import Classifier

_SMALLEST_CHUNK = 16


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
    def _run_key(self) -> tuple[Any, ...]:
        return cache_keys.model_key(self.classifier), self.seed, self.rounded, _source_digest()

    def _chunk(self, images: ImageSet, attack: Attack) -> Attacked:
        if self.folder is None:
            return attack_images(self.classifier, images, attack, self.seed, self.rounded)

        key = (
            self._run_key,
            attack.canonical,
            cache_keys.plugin_digest(attack.method.function),
            images.shape,
        )
        digest = hashlib.sha256(repr(key).encode())
        for part in images.chunks(_SMALLEST_CHUNK):
            digest.update(part.load().numpy().tobytes())
        digest.update(images.y.numpy().tobytes())
        if attack.upload:
            for image in open_files(images, file_preprocessing(self.classifier, images), attack.upload.side):
                digest.update(repr(image.shape).encode() + image.numpy().tobytes())
        path = self.folder / f"{attack.name}-{digest.hexdigest()[:32]}.npz"

        probe = images[: cache_keys.PROBE_IMAGES].load(self.classifier.device)
        logits = self.classifier(probe).cpu().numpy()

        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            attacked = _read(path, logits)
            if attacked is None:
                attacked = attack_images(self.classifier, images, attack, self.seed, self.rounded)
                with replacing(path) as file:
                    np.savez(file, logits=logits, **attacked.arrays)

        return attacked


def _read(path: Path, logits: np.ndarray) -> Attacked | None:
    """None for a file that is missing, damaged, or from a model that behaves otherwise."""
    try:
        with path.open("rb") as stream, np.load(stream, allow_pickle=False) as file:
            if not cache_keys.behaves_alike(file["logits"], logits):
                return None

            return Attacked(*(file[key] for key in ARRAYS))
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
        return None


def _source_digest() -> str:
    return cache_keys.source_digest("attacks", "data", "models", "numerics")
