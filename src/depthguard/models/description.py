"""What a user says of a model: where it comes from, how it is fed, and how it is read.

One description serves the model, its witness and its stand-in, in Python and on the command line. What it
leaves out comes from the model's source, or from a guard that remembers the model.
"""

import copy
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from depthguard.errors import DepthguardError, warn
from depthguard.models.classifier import Classifier, checked_stand_in
from depthguard.models.hf_models import turns_to_bgr
from depthguard.models.locations import kind_of
from depthguard.models.outputs import Outputs
from depthguard.models.picture_functions import PictureFunction
from depthguard.models.preprocessing import Preprocessing
from depthguard.models.resizing import Interpolation, Mode
from depthguard.models.runtime import Runtime
from depthguard.models.sources import build

Role = Literal["model", "witness", "stand-in"]
Device = str | torch.device


@dataclass(frozen=True)
class Description:
    """The arguments of ``load_classifier``. None says nothing."""

    source: str | None = None
    weights: str | os.PathLike[str] | None = None
    mean: Any = None
    std: Any = None
    size: int | tuple[int, int] | None = None
    resize: str | None = None
    interpolation: str | None = None
    preprocess: PictureFunction | None = None
    bits: int | None = None
    bgr: bool = False
    output: int | str | None = None
    probabilities: bool | None = None
    classes: Sequence[str] | None = None

    def load(self, role: Role, device: Device) -> Classifier:
        if self.source is None:
            raise DepthguardError(f"no {role} was named: give --{role}, such as --{role} net.py:build")

        with errors_of(role):
            trusts_logits = Outputs.given(self.output, self.probabilities).probabilities is False
            classifier = self.applied_to(
                build(self.source, self.weights, device, trusts_logits=trusts_logits)
            )

        # The others take the model's normalisation if they have none.
        preprocessing = classifier.preprocessing
        if (
            role == "model"
            and kind_of(self.source) == "zoo"
            and preprocessing.channels == 3
            and not preprocessing.mean
        ):
            warn(
                f"{self.source} was given no normalisation, and most weights for it need one: "
                "give --mean and --std as in its training, or --mean 0 --std 1 if it had none"
            )

        return classifier

    def applied_to(self, classifier: Classifier) -> Classifier:
        """A wrapper around the same model, with whatever this says in the place of what it had."""
        described = copy.copy(classifier)
        described.preprocessing = classifier.preprocessing.overridden(
            self.mean,
            self.std,
            self.size,
            resize=self.resize,
            interpolation=self.interpolation,
            preprocess=self.preprocess,
            bits=self.bits,
            bgr=self.bgr and not turns_to_bgr(classifier.model),
        )
        if isinstance(classifier.model, Runtime):
            described.preprocessing = _as_declared(described.preprocessing, classifier.model)

        had = classifier.outputs
        given = classifier.outputs_given(
            had.name if self.output is None else self.output,
            had.probabilities if self.probabilities is None else self.probabilities,
        )
        described.outputs = replace(given, features=had.features)
        if self.classes is not None:
            described.classes = tuple(self.classes)

        return described


def load_classifier(
    source: str | os.PathLike[str],
    weights: str | os.PathLike[str] | None = None,
    *,
    mean: Any = None,
    std: Any = None,
    size: int | tuple[int, int] | None = None,
    resize: Mode | None = None,
    interpolation: Interpolation | None = None,
    preprocess: PictureFunction | None = None,
    device: str | torch.device = "cpu",
    bits: int | None = None,
    bgr: bool = False,
    output: int | str | None = None,
    probabilities: bool | None = None,
    stand_in: Classifier | None = None,
) -> Classifier:
    """Build the model that ``source`` names, as the command line's ``--model`` does.

    A guard remembers the source and the weights, and loads an ONNX file or a ``zoo:``, ``timm:`` or ``hf:``
    model itself.

    Args:
        source: ``path/to/file.py:factory``, ``package.module:factory``, ``zoo:NAME``, ``timm:NAME``,
            ``hf:NAME``, ``FILE.onnx``, a TorchScript file, or ``http://HOST/v2/models/NAME`` for a model
            behind the Open Inference Protocol. A factory is called with no arguments, and returns a
            ``torch.nn.Module`` or a function, as for ``Classifier``.
        weights: A safetensors file or a torch checkpoint to load into the model. No code in it runs.
        mean: As for ``Classifier``. It overrides a hub model's config, as do ``std`` and ``size``.
        std: As for ``Classifier``.
        size: As for ``Classifier``.
        resize: As for ``Classifier``. Without it or ``preprocess``, a hub model's own library resizes.
        interpolation: As for ``Classifier``. By default a hub model keeps its config's.
        preprocess: As for ``Classifier``.
        device: Where the model goes, such as ``"cpu"`` or ``"cuda:1"``.
        bits: As for ``Classifier``.
        bgr: As for ``Classifier``. An ``hf:`` model whose processor gives BGR does not need it.
        output: As for ``Classifier``.
        probabilities: As for ``Classifier``. An ONNX file that ends in a softmax does not need it.
        stand_in: As for ``Classifier``.

    Returns:
        A classifier whose model is in evaluation mode, with its weights frozen.

    Raises:
        DepthguardError: If the model cannot be built, the weights do not fit it, or the device is missing.

    Example:
        >>> classifier = load_classifier("hf:microsoft/resnet-50")
        >>> classifier = load_classifier("net.py:build", "net.safetensors", mean=0.5, std=0.25)
        >>> classifier = load_classifier("model.onnx", mean=0.5, std=0.25)
    """
    description = Description(
        os.fspath(source),
        weights,
        mean,
        std,
        size,
        resize,
        interpolation,
        preprocess,
        bits,
        bgr,
        output,
        probabilities,
    )

    return description.load("model", device).with_stand_in(checked_stand_in(stand_in))


@contextmanager
def errors_of(role: Role) -> Iterator[None]:
    """Errors name the model's flags. For a witness or a stand-in, they are given its own."""
    try:
        yield
    except DepthguardError as error:
        if role == "model":
            raise

        reason = re.sub(
            r"--(weights|mean|std|bgr|output|probabilities|logits)\b", rf"--{role}-\1", str(error)
        )
        raise DepthguardError(f"cannot load the {role}: {reason.replace('--model', f'--{role}')}") from error


def _as_declared(given: Preprocessing, model: Runtime) -> Preprocessing:
    """With what the model's input says of its images."""
    declared = replace(given, channels=model.channels or given.channels, size=given.size or model.size)
    if model.values and declared.size and not model.values % math.prod(declared.size):
        declared = replace(declared, channels=model.values // math.prod(declared.size))
    if not model.takes_levels:
        return declared

    if any(given.mean or ()) or any(value != 1 for value in given.std or ()):
        raise DepthguardError(
            "the model takes uint8 pixels, which cannot be normalised: "
            "leave out --mean and --std, or give --mean 0 --std 1"
        )

    return replace(declared, mean=(0.0,), std=(1.0,))
