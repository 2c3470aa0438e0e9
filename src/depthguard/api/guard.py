"""A detector with a calibrated threshold."""

import os
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch

from depthguard.attacks.direction import checked_cutoff, class_names
from depthguard.attacks.registry import known_families
from depthguard.data.batch import Batch
from depthguard.data.loading import stream_batches
from depthguard.detectors.registry import parse_detector
from depthguard.errors import DepthguardError
from depthguard.guard.file.stored import StoredGuard, save_guard
from depthguard.guard.fitted import FittedGuard, Record
from depthguard.guard.fitting import FitSettings, fit_guard, recalibrate
from depthguard.guard.inspection import describe
from depthguard.guard.matching import as_loaded, restore
from depthguard.guard.refit import require_same_data
from depthguard.guard.renewal import check_batch
from depthguard.guard.verdicts import Verdicts, join
from depthguard.models.classifier import Classifier, require_classifier
from depthguard.models.description import Description
from depthguard.models.options import switch
from depthguard.numerics import conformal
from depthguard.pipeline.check import check

AnyGuard = TypeVar("AnyGuard", bound="Guard")

_DEFAULT_DETECTOR = "fusion"


class Guard:
    """Flags adversarial inputs to a classifier, and disputes answers that are probably wrong.

    On average it flags at most ``fpr`` of clean images, and disputes at most ``fpr`` of those that the
    model has right.

    Args:
        classifier: The model to guard.
        detector: The method that scores images, as ``name[:key=value,...]``.
        fpr: The share of clean images that may be flagged.
        seed: The same seed and data give the same guard.
        witness: A backbone with no head, or a second model for the same classes, for a detector that asks for
            a second opinion. Give its source, or a ``Classifier`` on the model's device. It sees the model's
            pixels, and takes the model's normalisation if it has none.
        per_class: Keep to ``fpr`` within each predicted class, and not only over all images. Classes with
            under 1/``fpr`` − 1 calibration images are pooled.
        protect: The classes that an attacker wants to get out of, by name or index. The guard trains on
            attacks out of them, and never flags an image that is predicted as one of them.
        cutoff: For a service that decides by a threshold: the answer is a protected class when their
            probabilities sum to at least this. Labels, attacks, training and evaluation all follow that.

    Example:
        >>> guard = Guard(classifier, fpr=0.01).fit(holdout)
        >>> guard.check(images).flagged
    """

    def __init__(
        self,
        classifier: Classifier,
        detector: str = _DEFAULT_DETECTOR,
        fpr: float = 0.05,
        seed: int = 0,
        *,
        witness: Classifier | str | None = None,
        per_class: bool = False,
        protect: Any = (),
        cutoff: float | None = None,
    ) -> None:
        require_classifier(classifier, "model")
        if isinstance(witness, str):
            witness = Description(witness).load("witness", classifier.device)
        if witness is not None:
            require_classifier(witness, "witness")
        if not isinstance(seed, Integral):
            raise DepthguardError(f"seed={seed!r}: give a whole number")
        parse_detector(detector)

        self.classifier: Classifier = classifier
        self.detector: str = detector
        self.fpr: float = conformal.check_rate(fpr)
        self.seed: int = int(seed)
        self.witness: Classifier | None = witness
        self.per_class: bool = switch(per_class, "per_class")
        self.protect: list[str] = class_names(protect)
        self.cutoff: float | None = checked_cutoff(cutoff, self.protect)
        self._fitted: FittedGuard | None = None

    def fit(
        self,
        holdout: Any,
        reference: Any = None,
        *,
        adversarial: Any = None,
        feedback: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None = None,
        like: str | os.PathLike[str] | None = None,
        without: Iterable[str] = (),
        cache: str | os.PathLike[str] | None = None,
        force: bool = False,
    ) -> Self:
        """Fit the detector on part of the holdout, and calibrate it on the rest. Returns the guard.

        Args:
            holdout: Clean images that the model was not trained on: an array, ``(images, labels)``, a
                Dataset, a DataLoader or a path. Without labels, the guard disputes nothing.
            reference: Images that describe each class. They may be training data.
            adversarial: Attacks to learn from: the output of ``attack``, a path to one, or a list of these.
            feedback: One or more tables of reviewed images, with the columns ``file`` and ``verdict``, which
                is ``honest`` or ``attack``. They train the detector, and never calibrate it.
            like: The file of an earlier guard with these settings, as for the model's last weights. The fit
                takes over what does not depend on the model, such as the trained witness.
            without: Attack families to keep out of the detector's own training mix.
            cache: A folder where a long fit keeps its work, so that it resumes when it is run again after
                a kill. It is made if need be, and left in place. Keep it as secret as the guard.
            force: With ``like``, go on without a reference, attacks or feedback that the earlier guard had.

        Example:
            >>> guard.fit("holdout.npz", reference=(train_images, train_labels))
        """
        settings = FitSettings(
            spec=self.detector,
            fpr=self.fpr,
            seed=self.seed,
            per_class=self.per_class,
            witness=self.witness,
            protect=class_names(self.protect),
            cutoff=self.cutoff,
            withheld=known_families(without),
            cache=None if cache is None else Path(cache),
            feedback=list(
                map(Path, [feedback] if isinstance(feedback, str | os.PathLike) else feedback or ())
            ),
            like=None if like is None else StoredGuard(like),
        )

        if settings.like is not None and not force:
            given = {"reference": reference, "adversarial": adversarial, "feedback": feedback or None}
            require_same_data(settings.like, {part for part, data in given.items() if data is not None})

        self._fitted = fit_guard(self.classifier, settings, holdout, reference, adversarial)
        return self

    def calibrate(
        self, data: Any, *, fpr: float | None = None, per_class: bool | None = None, force: bool = False
    ) -> Self:
        """Renew the threshold, and keep the detector as it is. Returns the guard.

        It warns if the images score unlike the old calibration images, as when attacks are among them.
        It refuses far fewer images than the guard has, and many of which the guard flags none.

        Args:
            data: Fresh clean images. Any that the detector learnt from are left out.
            fpr: A new false-alarm rate.
            per_class: Turns calibration within each predicted class on or off.
            force: Takes such images all the same.

        Example:
            >>> guard.calibrate("last_week/", fpr=0.01).save("guard.safetensors")
        """
        fpr = self.fpr if fpr is None else fpr
        per_class = self.per_class if per_class is None else switch(per_class, "per_class")

        renewed, labels = recalibrate(fitted(self), data, fpr, per_class)
        check_batch(fitted(self), renewed, labels, force=force)

        self._fitted = renewed
        self.fpr = renewed.record.fpr
        self.per_class = per_class
        return self

    def check(self, images: Any, *, fpr: float | None = None, explain: bool = False) -> Verdicts:
        """Give a verdict for each image.

        Args:
            images: A file's bytes, an open file, a path, a PIL picture, or a list of these. Or a batch of
                uint8 pixels or of floats in [0, 1], a Dataset or a DataLoader. A file is flagged if any of
                its frames is, with or without its transparency, upright or as it is stored.
            fpr: Overrides the guard's false-alarm rate for this call. The p-values do not depend on it,
                except by rounding at the threshold.
            explain: Also report what each group of signals added to the score.

        Example:
            >>> verdicts = guard.check(images, fpr=0.01)
            >>> images[verdicts.flagged]
        """
        return check_batches(self, stream_batches(images, fitted(self).classifier), fpr, explain)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the guard, without its models. Keep the file secret: it helps an attacker.

        Args:
            path: The safetensors file to write. A save that fails leaves an earlier file whole.

        Example:
            >>> guard.save("guard.safetensors")
        """
        parts = fitted(self)
        save_guard(path, as_loaded(_current_record(self), parts.classifier), parts.detector)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        classifier: Classifier | None = None,
        witness: Classifier | None = None,
        *,
        device: str | torch.device | None = None,
    ) -> Self:
        """Open a saved guard. Models with other weights than at the fit are refused.

        Args:
            path: A file that ``save`` or ``depthguard fit`` wrote.
            classifier: The model that it was fitted on. A zoo:, timm: or hf: model loads itself.
            witness: Likewise, its witness, if it has one. That loads itself on the model's device.
            device: Where a model that loads itself goes, such as "cuda". By default it is the CPU.

        Example:
            >>> guard = Guard.load("guard.safetensors", classifier)
        """
        if device is not None and classifier is not None:
            raise DepthguardError("a classifier that is given stays where it is: leave out device=")

        return guard_of(restore(StoredGuard(path), classifier, witness, device or "cpu"), cls)

    def describe(self) -> dict[str, Any]:
        """What ``depthguard inspect`` shows, as JSON values.

        ``checksum`` identifies the guard: it is the same before ``save`` and after ``load``.

        Example:
            >>> guard.describe()["model"]["accuracy"]
        """
        return describe(_current_record(self), fitted(self).detector)

    @property
    def threshold(self) -> float:
        """Scores above this are flagged. For a per-class guard it is the highest of ``thresholds``."""
        return float(self.thresholds.max())

    @property
    def thresholds(self) -> np.ndarray:
        """For each predicted class, the score above which an image is flagged.

        Example:
            >>> excess = verdicts.score - guard.thresholds[verdicts.label]
        """
        return fitted(self).calibration.thresholds(self.fpr)


def fitted(guard: Guard) -> FittedGuard:
    """The package's way into a guard. It is not part of the public API."""
    if guard._fitted is None:
        raise DepthguardError("this guard is not fitted: call fit(holdout), or Guard.load(path, classifier)")

    return guard._fitted


def check_batches(
    guard: Guard, batches: Iterable[Batch], fpr: float | None = None, explain: bool = False
) -> Verdicts:
    """``Guard.check``, for a caller who reads the images."""
    parts = fitted(guard)
    rate = parts.checked_rate(guard.fpr if fpr is None else fpr)

    return join([check(parts, batch, rate, explain=explain).verdicts for batch in batches])


def guard_of(parts: FittedGuard, kind: type[AnyGuard] = Guard) -> AnyGuard:  # type: ignore[assignment]
    """The inverse of ``fitted``."""
    guard = unfitted(parts.classifier.plain, parts.classifier.witness, parts.record, kind)
    guard._fitted = parts

    return guard


def unfitted(
    classifier: Classifier,
    witness: Classifier | None,
    record: Record,
    kind: type[AnyGuard] = Guard,  # type: ignore[assignment]
) -> AnyGuard:
    """A guard with the choices of that record."""
    guard = kind(
        classifier,
        fpr=record.fpr,
        seed=record.seed,
        per_class=record.per_class is not None,
        witness=witness,
        protect=record.protected_names,
        cutoff=record.cutoff,
    )

    # Set unchecked: an old guard may have been fitted with options that its detector no longer has.
    guard.detector = record.spec

    return guard


def _current_record(guard: Guard) -> Record:
    """The user may have set another rate since the fit."""
    return replace(fitted(guard).record, fpr=conformal.check_rate(guard.fpr))
