"""``--model SOURCE`` to a Classifier."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from depthguard import specs
from depthguard.errors import DepthguardError, first_line, warn
from depthguard.models.checkpoints import load_weights, read_checkpoint
from depthguard.models.classifier import Classifier, Source, checked_stand_in, is_function
from depthguard.models.hf_models import load_hf, turns_to_bgr
from depthguard.models.locations import anchored, kind_of
from depthguard.models.model_files import load_onnx, load_torchscript
from depthguard.models.named_code import named_in_code
from depthguard.models.outputs import Outputs
from depthguard.models.picture_functions import PictureFunction
from depthguard.models.preprocessing import Preprocessing
from depthguard.models.remote_models import load_remote
from depthguard.models.resizing import Interpolation, Mode
from depthguard.models.runtime import Runtime
from depthguard.models.timm_models import load_timm
from depthguard.models.zoo import ZOO

_FORMS = (
    "path/to/file.py:factory, package.module:factory, zoo:NAME, timm:NAME, hf:NAME, FILE.onnx, "
    "a TorchScript file, or http://HOST/v2/models/NAME"
)


def must_be_named(source: str) -> bool:
    """Code is run, and an address is connected to, only when the caller names it, never for a guard file."""
    return kind_of(source) not in ("zoo", "timm", "hf", "onnx")


def why_it_must_be_named(source: Source | None) -> str:
    """Completes "the model is ..."."""
    if source is None:
        return "Python code, which a guard file never imports"

    kind = kind_of(source.name)
    if kind == "address":
        return f"behind an address ({source.name}), which a guard file never connects to"
    if kind == "file":
        return f"TorchScript code ({source.name}), which a guard file never loads"

    return f"Python code ({source.name}), which a guard file never imports"


def for_second_model(error: DepthguardError, role: str) -> DepthguardError:
    """An error of ``load_classifier``, with the flags of the witness or the stand-in."""
    reason = re.sub(r"--(weights|mean|std)\b", rf"--{role}-\1", str(error)).replace("--model", f"--{role}")
    return DepthguardError(f"cannot load the {role}: {reason}")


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
    device = _usable_device(device)
    outputs = Outputs.given(output, probabilities)
    source = _canonical(os.fspath(source))
    if weights is not None and kind_of(source) in ("onnx", "address"):
        raise DepthguardError("an ONNX file or an endpoint has its own weights: leave out --weights")

    weights_path = None if weights is None else Path(weights).expanduser().resolve()
    state = None if weights_path is None else read_checkpoint(weights_path)

    # Building a model draws its initial weights, which must not move the caller's random stream.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        classifier = _build(source, state, outputs)
        bgr = bgr and not turns_to_bgr(classifier.model)
        classifier.preprocessing = classifier.preprocessing.overridden(
            mean,
            std,
            size,
            resize=resize,
            interpolation=interpolation,
            preprocess=preprocess,
            bits=bits,
            bgr=bgr,
        )
        _warn_of_no_normalisation(source, classifier.preprocessing)
        if isinstance(classifier.model, Runtime):
            classifier.preprocessing = _as_declared(classifier.preprocessing, classifier.model)
        if weights_path is not None and state is not None:
            load_weights(classifier.model, state, weights_path)
        _freeze(classifier.model.to(device))

    classifier.outputs = classifier.outputs_given(output, probabilities)
    classifier.stand_in = checked_stand_in(stand_in)
    classifier.source = Source(source, None if weights_path is None else str(weights_path))
    return classifier


def _build(source: str, state: Mapping[str, Tensor] | None, outputs: Outputs) -> Classifier:
    kind = kind_of(source)
    name = source.partition(":")[2]

    if kind == "zoo":
        return _from_zoo(name, state)
    if kind == "timm":
        return load_timm(name, state)
    if kind == "hf":
        return load_hf(name, trusts_logits=outputs.probabilities is False)
    if kind == "onnx":
        return Classifier(load_onnx(Path(source)))
    if kind == "file":
        return Classifier(load_torchscript(Path(source)))
    if kind == "address":
        return Classifier(load_remote(source))

    return Classifier(_call_factory(source))


def _as_declared(given: Preprocessing, model: Runtime) -> Preprocessing:
    """With what the model's input says of its images."""
    declared = replace(given, channels=model.channels, size=given.size or model.size)
    if not model.takes_levels:
        return declared

    if any(given.mean or ()) or any(value != 1 for value in given.std or ()):
        raise DepthguardError(
            "the model takes uint8 pixels, which cannot be normalised: "
            "leave out --mean and --std, or give --mean 0 --std 1"
        )

    return replace(declared, mean=(0.0,), std=(1.0,))


def _freeze(model: nn.Module) -> None:
    """Not by eval() or requires_grad_(), which exported and scripted models refuse."""
    for module in model.modules():
        module.training = False
    for parameter in model.parameters():
        parameter.requires_grad = False


def _canonical(source: str) -> str:
    """The source as a guard remembers it."""
    source = source.strip()
    kind = kind_of(source)
    if kind in ("onnx", "file"):
        return str(anchored(Path(source).expanduser()))

    return f"{kind}:{_hub_name(source.partition(':')[2])}" if kind in ("timm", "hf") else source


def _hub_name(name: str) -> str:
    """A folder is remembered by its full path, so that a guard finds it from anywhere."""
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return str(folder.resolve())

    if not name or folder.is_absolute() or name.startswith(".") or folder.is_file():
        raise DepthguardError(
            f"there is no model folder {name!r}: give a model's name, or the folder with its config.json"
        )

    return name


def _from_zoo(name: str, state: Mapping[str, Tensor] | None) -> Classifier:
    entry = specs.lookup(name.lower().replace("-", ""), ZOO, "zoo model")
    if state is None:
        raise DepthguardError(f"zoo:{name} is only an architecture: give its weights with --weights")

    classifier = Classifier(entry.build(state))
    classifier.preprocessing = Preprocessing().for_shape(entry.shape)

    return classifier


def _warn_of_no_normalisation(source: str, preprocessing: Preprocessing) -> None:
    if kind_of(source) == "zoo" and preprocessing.channels == 3 and preprocessing.mean is None:
        warn(
            f"{source} was given no normalisation, and most weights for it need one: "
            "give --mean and --std as in its training, or --mean 0 --std 1 if it had none"
        )


def _call_factory(source: str) -> nn.Module | Callable[..., Any]:
    with named_in_code(source, "model", _FORMS) as factory:
        try:
            model = factory()
        except Exception as error:
            raise DepthguardError(
                f"{source} raised {type(error).__name__} ({first_line(error)}): "
                "it must build the model with no arguments"
            ) from error

    if model is None or not is_function(model):
        raise DepthguardError(
            f"{source} returned a {type(model).__name__}: return a torch.nn.Module or a function"
        )

    return model


def _usable_device(name: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DepthguardError(f"cannot use device '{name}' ({first_line(error)[:80]}): try cpu") from error
