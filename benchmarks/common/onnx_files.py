"""ONNX files, made as users make them."""

import os
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def export(model: nn.Module, examples: Tensor, path: Path, *, dynamo: bool) -> Path:
    """With a free batch size, by either of torch's exporters."""
    if dynamo:
        free = {"dynamic_shapes": [{0: torch.export.Dim("batch")}]}
    else:
        free = {"dynamic_axes": {"images": {0: "batch"}}}

    with warnings.catch_warnings(action="ignore"):
        arguments = (examples[:2].contiguous(),)
        torch.onnx.export(
            model, arguments, path, input_names=["images"], dynamo=dynamo, verbose=False, **free
        )

    return path


def quantise(source: Path, examples: Tensor, path: Path) -> Path:
    """Statically, to int8, in the QDQ format."""
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    batches = iter(examples.cpu().contiguous().split(8))

    class Reader(CalibrationDataReader):
        def get_next(self) -> dict | None:
            batch = next(batches, None)
            return None if batch is None else {"images": batch.numpy()}

    quantize_static(source, path, Reader(), per_channel=True)
    return path
