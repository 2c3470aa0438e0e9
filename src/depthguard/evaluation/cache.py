"""Generated attacks, kept on disk a chunk at a time, so that a killed run resumes.

A file is named by a digest of all that decides its content, so a changed setting finds no file. Files
appear whole or not at all, and a process waits for a chunk that another one is making.
"""

import hashlib
import zipfile
from dataclasses import fields
from functools import cache
from pathlib import Path

import numpy as np
from filelock import FileLock

from depthguard.atomic import replacing
from depthguard.attacks.registry import Attack
from depthguard.attacks.run import Attacked, attack_images
from depthguard.data.imageset import ImageSet
from depthguard.models.classifier import Classifier
from depthguard.models.fingerprint import fingerprint

_SMALLEST_CHUNK = 16


class AttackCache:
    """With no ``folder``, every attack is made afresh."""

    def __init__(self, folder: Path | None, classifier: Classifier, seed: int, rounded: bool) -> None:
        self.folder, self.classifier, self.seed, self.rounded = folder, classifier, seed, rounded
        normalisation = classifier.preprocessing.mean, classifier.preprocessing.std
        # The rest of the preprocessing shows in the pixels.
        self._context = fingerprint(classifier.model), normalisation, seed, rounded, _source_digest()

    def attack(self, images: ImageSet, attack: Attack) -> Attacked:
        size = max(self.classifier.profile(images.shape).batch_size, _SMALLEST_CHUNK)
        return Attacked.join([self._chunk(chunk, attack) for chunk in images.chunks(size, "Images")])

    def _chunk(self, images: ImageSet, attack: Attack) -> Attacked:
        if self.folder is None:
            return attack_images(self.classifier, images, attack, self.seed, self.rounded)
        x = images.load()
        digest = hashlib.sha256(repr((self._context, attack.canonical, x.shape)).encode())
        digest.update(x.numpy().tobytes() + images.y.numpy().tobytes())
        path = self.folder / f"{attack.name}-{digest.hexdigest()[:32]}.npz"
        # The fingerprint covers weights only. An edit to the model's code shows in its logits.
        logits = self.classifier(x[:4].to(self.classifier.device)).cpu().numpy()
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            attacked = _read(path, logits)
            if attacked is None:
                attacked = attack_images(self.classifier, images, attack, self.seed, self.rounded)
                with replacing(path) as file:
                    np.savez(file, logits=logits, **vars(attacked))
        return attacked


def _read(path: Path, logits: np.ndarray) -> Attacked | None:
    """None for a file that is missing, damaged, or from a model that behaves otherwise."""
    try:
        with path.open("rb") as stream, np.load(stream, allow_pickle=False) as file:
            if np.allclose(file["logits"], logits, rtol=1e-3, atol=1e-3):
                return Attacked(*(file[field.name] for field in fields(Attacked)))
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
        pass
    return None


@cache
def _source_digest() -> str:
    package = Path(__file__).parents[1]
    files = [
        *sorted(package.glob("attacks/**/*.py")),
        package / "numerics/norms.py",
        package / "numerics/noise.py",
    ]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
