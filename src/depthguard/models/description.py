"""What a user says of a model: where it comes from, and its options.

One description serves the model, its witness and its stand-in, in Python and on the command line.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from depthguard.errors import DepthguardError, warn
from depthguard.models.classifier import Classifier, require_classifier
from depthguard.models.locations import kind_of
from depthguard.models.options import ModelOptions, resolve_options
from depthguard.models.outputs import Outputs
from depthguard.models.picture_functions import PictureFunction
from depthguard.models.preprocessing import Preprocessing
from depthguard.models.resizing import Interpolation, Mode
from depthguard.models.sources import build
from depthguard.models.stand_ins import with_stand_in

Role = Literal["model", "witness", "stand-in"]
Device = str | torch.device


@dataclass(frozen=True)
class Description:
    source: str | None = None
    weights: str | os.PathLike[str] | None = None
    options: ModelOptions = field(default_factory=ModelOptions)

    def load(self, role: Role, device: Device) -> Classifier:
        if self.source is None:
            raise DepthguardError(f"no {role} was named: give --{role}, such as --{role} net.py:build")

        with errors_of(role):
            trusts_logits = self.options.probabilities is not None and not self.options.probabilities
            built = build(self.source, self.weights, device, trusts_logits=trusts_logits)
            classifier = self.applied_to(built, built.preprocessing, built.outputs)

        # The others take the model's normalisation if they have none.
        preprocessing = classifier.preprocessing
        is_plain_colour = preprocessing.channels == 3 and not preprocessing.mean
        if role == "model" and kind_of(self.source) == "zoo" and is_plain_colour:
            warn(
                f"{self.source} was given no normalisation, and most weights for it need one: "
                "give --mean and --std as in its training, or --mean 0 --std 1 if it had none"
            )

        return classifier

    def applied_to(self, built: Classifier, preprocessing: Preprocessing, outputs: Outputs) -> Classifier:
        """The model, with the options in the place of what its source or a guard knows."""
        preprocessing, outputs = resolve_options(built.backend, preprocessing, outputs, self.options)

        return built.replace(preprocessing=preprocessing, outputs=outputs)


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
    if stand_in is not None:
        require_classifier(stand_in, "stand-in")

    options = ModelOptions(
        mean, std, size, resize, interpolation, preprocess, bits, bgr, output, probabilities
    )
    classifier = Description(os.fspath(source), weights, options).load("model", device)

    return with_stand_in(classifier, stand_in)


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
