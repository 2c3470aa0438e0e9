"""``depthguard export``: build the graph, check it, and write it."""

import json
import os
from typing import Any

import torch
from google.protobuf.message import EncodeError
from onnx import ModelProto, helper
from torch import Tensor

from depthguard import __version__
from depthguard.api.guard import Guard, fitted
from depthguard.atomic import replacing
from depthguard.data.loading import stream_batches
from depthguard.errors import DepthguardError, warn
from depthguard.export.assembly import assemble
from depthguard.export.coverage import check_models, detector_obstacle
from depthguard.export.graphs import STANDARD_DOMAINS
from depthguard.export.model_graphs import weight_bytes
from depthguard.export.verification import trial_images, verify
from depthguard.guard.file.codec import pack
from depthguard.guard.fitted import FittedGuard
from depthguard.models.onnx.graph import EXPORT_FORMAT

VERSION = 1  # of the file's inputs, outputs and metadata

_MOST_BYTES = 2_000_000_000  # a little under protobuf's limit of 2³¹
_MOST_IMAGES = 100
_CHUNKS_IN_BATCH = 8  # ONNX Runtime is quickest on far fewer images at once than torch is


def export_guard(
    guard: Guard,
    path: str | os.PathLike[str],
    *,
    fpr: float | None = None,
    chunk: int | None = None,
    data: Any = None,
) -> int:
    """Write a guard that is on the CPU. Gives the number of images on which the graph was checked.

    ``chunk`` is the number of images that the graph works on at once. ``data`` has more images to check on.
    """
    parts = fitted(guard)
    rate = parts.checked_rate(guard.fpr if fpr is None else fpr)

    check_models(parts.classifier)
    obstacle = detector_obstacle(parts.detector)
    if obstacle:
        raise DepthguardError(f"this {guard.detector} guard cannot be exported: {obstacle}")

    _check_size(parts)
    images = _images_to_check(parts, data)

    model = assemble(parts, rate, chunk or _chunk_for_cpu(parts))
    _describe(model, guard, rate)
    _warn_of_other_operators(model)

    content = _serialised(model)
    verify(content, parts, rate, images)

    with replacing(path, keep_access=True) as file:
        file.write(content)

    return len(images)


def _check_size(guard: FittedGuard) -> None:
    tensors: dict[str, Tensor] = {}
    pack(guard.detector, "detector", tensors)

    size = sum(tensor.nbytes for tensor in tensors.values()) + weight_bytes(guard.classifier)
    if guard.classifier.witness is not None:
        size += weight_bytes(guard.classifier.witness)

    if size > _MOST_BYTES:
        raise _too_large(f"the model and its guard hold {size / 1e9:.1f} GB of weights")


def _serialised(model: ModelProto) -> bytes:
    """The weights of a model with a fixed batch size are there once for each place that runs it."""
    try:
        content = model.SerializeToString()
    except (EncodeError, ValueError) as error:
        raise _too_large("the exported graph is too large") from error

    if len(content) > _MOST_BYTES:
        raise _too_large(f"the exported graph takes {len(content) / 1e9:.1f} GB")

    return content


def _too_large(evidence: str) -> DepthguardError:
    return DepthguardError(
        f"{evidence}, and one ONNX file holds at most 2 GB: "
        "guard a smaller or quantised model, or run this guard with `depthguard serve`"
    )


def _warn_of_other_operators(model: ModelProto) -> None:
    domains = [entry.domain for entry in model.opset_import if entry.domain not in STANDARD_DOMAINS]
    if domains:
        warn(
            f"the model's own graph has operators from {', '.join(domains)}, which the file keeps: "
            "ONNX Runtime runs them, and other runtimes may not"
        )


def _images_to_check(guard: FittedGuard, data: Any) -> Tensor:
    given: list[Tensor] = []
    if data is not None:
        for batch in stream_batches(data, guard.classifier):
            given.extend(batch.pixels)
            if len(given) >= _MOST_IMAGES:
                break

    return torch.stack([*trial_images(guard.classifier.preprocessing.shape), *given[:_MOST_IMAGES]])


def _chunk_for_cpu(guard: FittedGuard) -> int:
    profile = guard.classifier.profile(guard.classifier.preprocessing.shape)
    return max(profile.batch_size // _CHUNKS_IN_BATCH, 1)


def _describe(model: ModelProto, guard: Guard, rate: float) -> None:
    model.producer_name = "depthguard"
    model.producer_version = __version__

    metadata = {
        "format": EXPORT_FORMAT,
        "format_version": str(VERSION),
        "checksum": guard.describe()["checksum"],
        "detector": guard.detector,
        "fpr": repr(rate),
        "classes": json.dumps(guard.classifier.classes),
    }
    helper.set_model_props(model, metadata)
