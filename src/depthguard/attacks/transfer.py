"""A transfer attack: `diverse`, run on a second model. The victim is never asked anything."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from torch import Tensor

from depthguard.attacks.diverse import diverse
from depthguard.attacks.problem import Budget, Problem
from depthguard.attacks.wrappers import route_of, victim_of, with_network
from depthguard.errors import DepthguardError
from depthguard.models.classifier import Classifier
from depthguard.models.description import load_classifier
from depthguard.models.fingerprint import fingerprint
from depthguard.models.locations import local_file
from depthguard.models.options import channel_values
from depthguard.numerics.norms import INF
from depthguard.specs import Count, Index, Norm, Reader, Share, number

Channels = Annotated[
    tuple[float, ...],
    Reader("numbers joined by +, such as 0.5+0.5+0.5", lambda text: tuple(map(number, text.split("+")))),
]


def transfer(
    problem: Problem,
    *,
    model: str,
    weights: str | None = None,
    mean: Channels | None = None,
    std: Channels | None = None,
    bgr: bool = False,
    output: str | None = None,
    probabilities: bool | None = None,
    norm: Norm = INF,
    eps: Budget | None = None,
    steps: Count = 20,
    momentum: Share = 0.9,
    shift: Index | None = None,
    flip: bool = True,
) -> Tensor:
    """``model``, ``weights``, ``bgr``, ``output`` and ``probabilities`` are as for ``load_classifier``.

    Without ``mean`` and ``std``, the second model takes the victim's, unless it is from timm or Hugging Face.
    """
    victim = victim_of(problem.model)
    route = route_of(problem.model)

    loaded = _second_model(model, weights, bgr, output, probabilities)
    second = _normalised(loaded, model, victim, mean, std)
    _check_same_task(second, model, victim, route.preprocessing.shape if route else problem.x.shape[1:])

    surrogate = replace(problem, model=with_network(problem.model, second))
    with second.in_use():
        return diverse(surrogate, norm=norm, eps=eps, steps=steps, momentum=momentum, shift=shift, flip=flip)


def _normalised(
    second: Classifier, source: str, victim: Classifier, mean: Channels | None, std: Channels | None
) -> Classifier:
    """Other specs share the loaded model, so this one's normalisation goes on a wrapper of its own."""
    if (mean is None) != (std is None):
        raise DepthguardError("transfer: only one of mean and std was given: give both, or neither")

    if mean is None:
        usual = (second if _is_published(source) else victim).preprocessing
        mean = usual.mean
        std = usual.std

    model = second.model.to(victim.device)
    wrapper = Classifier(model, channel_values(mean, "mean"), std, bgr=second.preprocessing.bgr)

    return wrapper.replace(outputs=second.outputs)


def _check_same_task(second: Classifier, source: str, victim: Classifier, shape: Sequence[int]) -> None:
    try:
        ours = second.profile(shape).n_classes
    except DepthguardError as error:
        raise DepthguardError(f"transfer, with {source}: {error}") from error

    theirs = victim.profile(shape).n_classes
    if ours != theirs:
        raise DepthguardError(
            f"transfer: {source} has {ours} classes and the victim {theirs}: give a model for the same task"
        )


def second_model_digest(options: dict[str, Any]) -> str:
    """Changes with the second model's weights, wherever they come from, and with its source file."""
    source = options["model"]
    second = _second_model(
        source, options["weights"], options["bgr"], options["output"], options["probabilities"]
    )

    digest = hashlib.sha256(fingerprint(second.model).encode())
    for path in _files(source, None):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _second_model(
    source: str, weights: str | None, bgr: bool, output: str | None, probabilities: bool | None
) -> Classifier:
    stamps = []
    for path in _files(source, weights):
        status = path.stat()
        stamps.append((path.resolve(), status.st_mtime_ns, status.st_size))

    return _load(source, weights, tuple(stamps), bgr=bgr, output=output, probabilities=probabilities)


@lru_cache(maxsize=2)
def _load(source: str, weights: str | None, stamps: tuple[object, ...], **options: Any) -> Classifier:
    """``stamps`` makes a file that has been rewritten miss the cache."""
    try:
        if _is_published(source):
            return load_classifier(source, weights, **options)
        return load_classifier(source, weights, mean=0, std=1, **options)
    except DepthguardError as error:
        message = str(error).replace("--weights", "weights=").replace("--model", "model=")
        raise DepthguardError(f"transfer: {message}") from error


def _is_published(source: str) -> bool:
    """Such a model comes with its own normalisation."""
    return source.startswith(("timm:", "hf:"))


def _files(source: str, weights: str | None) -> list[Path]:
    paths = [local_file(source), Path(weights).expanduser() if weights else None]

    return [path for path in paths if path is not None and path.is_file()]
