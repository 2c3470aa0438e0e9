"""What a user says of how a model is fed and read, and the one function that merges it with what is known.

What is known comes from the model's source, such as a hub's config, or from a guard that remembers the model.
"""

import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, get_args

import numpy as np
import torch

from depthguard.errors import DepthguardError
from depthguard.models.backend import Backend
from depthguard.models.hub_resizing import turns_to_bgr
from depthguard.models.outputs import Outputs
from depthguard.models.picture_functions import OwnFunction
from depthguard.models.preprocessing import DEPTHS, Preprocessing
from depthguard.models.resizing import BuiltIn, Interpolation, Mode, Resize, Size
from depthguard.models.runtime import Runtime


@dataclass(frozen=True)
class ModelOptions:
    """Arguments of ``Classifier``, not yet checked. None says nothing."""

    mean: Any = None
    std: Any = None
    size: Any = None
    resize: Any = None
    interpolation: Any = None
    preprocess: Any = None
    bits: Any = None
    bgr: Any = False
    output: Any = None
    probabilities: Any = None
    classes: Any = None


def resolve_options(
    backend: Backend, preprocessing: Preprocessing, outputs: Outputs, given: ModelOptions
) -> tuple[Preprocessing, Outputs]:
    """The known ``preprocessing`` and ``outputs``, with whatever is ``given`` in their place."""
    if (given.mean is None) != (given.std is None):
        raise DepthguardError("only one of mean and std was given: give both, or neither")
    if given.preprocess is not None and (given.resize is not None or given.interpolation is not None):
        raise DepthguardError("--preprocess does all the resizing: leave out --resize and --interpolation")

    size = None if given.size is None else _height_and_width(given.size)
    preprocessing = replace(
        preprocessing,
        mean=channel_values(given.mean, "mean") or preprocessing.mean,
        std=channel_values(given.std, "std") or preprocessing.std,
        size=size or preprocessing.size,
        bits=preprocessing.bits if given.bits is None else _depth(given.bits),
        bgr=(switch(given.bgr, "bgr") and not turns_to_bgr(backend.module)) or preprocessing.bgr,
    )

    if given.preprocess is not None:
        preprocessing = _with_function(preprocessing, given)
    elif resize := _chosen_resize(preprocessing.resize, given.resize, given.interpolation):
        preprocessing = replace(preprocessing, resize=resize.at_size(size) if size else resize)

    probabilities = outputs.probabilities
    if given.probabilities is not None:
        probabilities = switch(given.probabilities, "probabilities")
    outputs = replace(
        outputs,
        name=outputs.name if given.output is None else _output_name(given.output),
        probabilities=None if backend.traits.gives_logits else probabilities,
        classes=outputs.classes if given.classes is None else _class_names(given.classes),
    )

    return _as_declared(preprocessing, backend.traits), outputs


def _with_function(preprocessing: Preprocessing, given: ModelOptions) -> Preprocessing:
    """The function settles the size, and any normalisation. What the user gave must agree."""
    own = OwnFunction.of(given.preprocess)
    if given.size is not None and own.size not in (None, preprocessing.size):
        assert own.size is not None
        raise DepthguardError(f"{own} gives {own.size[0]}×{own.size[1]} pixels: leave out --size")

    # One that gives colour may only be passing on what it gets.
    channels = preprocessing.channels if own.channels == 3 else own.channels
    result = replace(preprocessing, resize=own, size=own.size or preprocessing.size, channels=channels)

    assert own.measured is not None
    if own.measured.gives_bgr and not result.bgr:
        # The pixels are turned to RGB, and the model turns them back. The user's values were for BGR.
        mean, std = (values and values[::-1] for values in (result.mean, result.std))
        result = replace(result, mean=mean, std=std, bgr=True)
    if own.measured.normalisation is None:
        return result

    mean, std = own.measured.normalisation
    if result.mean and not (same_values(mean, result.mean) and same_values(std, result.std)):
        fix = (
            "give those as --mean and --std, if they are right"
            if given.mean is None
            else "leave out --mean and --std"
        )
        raise DepthguardError(
            f"{own} normalises with mean={mean} and std={std}, and the model has mean={result.mean} and "
            f"std={result.std}: {fix}, or make the function return pixels in [0, 1]"
        )

    return replace(result, mean=mean, std=std)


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


def same_values(a: tuple[float, ...], b: tuple[float, ...] | None) -> bool:
    """Of a mean or a std. A single value stands for every channel."""
    if b is None or (len(a) != len(b) and 1 not in (len(a), len(b))):
        return False

    return np.allclose(a, b, atol=1e-6)


def channel_values(values: Any, name: str) -> tuple[float, ...] | None:
    """A mean or a standard deviation, however it was given, as one number for each channel."""
    if values is None:
        return None

    try:
        array = np.asarray(values.detach().cpu() if torch.is_tensor(values) else values, float).ravel()
    except (TypeError, ValueError):
        array = np.empty(0)

    are_numbers = array.size > 0 and np.isfinite(array).all()
    if not are_numbers or (name == "std" and (array <= 0).any()):
        kind = "positive numbers" if name == "std" else "numbers"
        raise DepthguardError(f"{name}={values!r} is not valid: give {kind}, one for each channel")
    if name == "mean" and array.max() > 1:
        raise DepthguardError(f"mean={values!r} is not for pixels in [0, 1]: divide mean and std by 255")

    return tuple(array.tolist())


def _height_and_width(size: Any) -> Size:
    sides = np.asarray(size)
    if sides.shape not in ((), (2,)) or sides.dtype.kind not in "iu" or sides.min() < 1:
        raise DepthguardError(f"size={size!r}: give a number of pixels from 1 up, or (height, width)")

    height, width = np.broadcast_to(sides, 2).tolist()
    return height, width


def _chosen_resize(current: Resize | None, mode: Any, interpolation: Any) -> Resize | None:
    if interpolation is not None:
        interpolation = _one_of(interpolation, get_args(Interpolation), "interpolation")

    if mode is not None:
        usual = "bilinear" if current is None else current.interpolation_for_built_in()
        return BuiltIn(_one_of(mode, get_args(Mode), "resize"), interpolation or usual)
    if interpolation is None:
        return current
    if current is None:
        raise DepthguardError("--interpolation needs --resize (resize=): give crop, stretch or letterbox")

    return current.with_interpolation(interpolation)


def _one_of(value: Any, choices: tuple[str, ...], name: str) -> Any:
    word = value.strip().lower() if isinstance(value, str) else None
    if word not in choices:
        raise DepthguardError(f"{name}={value!r}: give {', '.join(choices[:-1])} or {choices[-1]}")

    return word


def _depth(bits: Any) -> int:
    if not isinstance(bits, Integral) or int(bits) not in DEPTHS:
        raise DepthguardError(f"bits={bits!r}: give a whole number from {DEPTHS[0]} to {DEPTHS[-1]}")

    return int(bits)


def switch(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise DepthguardError(f"{name}={value!r}: give True or False")

    return bool(value)


def _output_name(output: Any) -> str:
    is_position = isinstance(output, Integral) and not isinstance(output, bool) and int(output) >= 0
    is_key = isinstance(output, str) and output != ""
    if not (is_position or is_key):
        raise DepthguardError(f"output={output!r}: give a position from 0 up, or a key")

    return str(output)


def _class_names(classes: Any) -> tuple[str, ...]:
    """A list, or a dict from each index to its name, as ``config.id2label`` is."""
    if isinstance(classes, Mapping):
        by_index = {str(index): name for index, name in classes.items()}
        indices = [str(index) for index in range(len(classes))]
        if by_index.keys() != set(indices):
            raise DepthguardError(
                "classes= is a dict whose keys are not the indices from 0 up: give the names as a list"
            )
        return tuple(str(by_index[index]) for index in indices)

    if isinstance(classes, str | bytes | Set) or not isinstance(classes, Iterable):
        raise DepthguardError(f"classes= is a {type(classes).__name__}: give a list of the names, in order")

    return tuple(map(str, classes))
