"""Training needs no precision, so it runs in bfloat16 where the hardware has it. Verdicts never do."""

from dataclasses import replace

import torch

from depthguard.models.gradients import is_out_of_memory
from depthguard.models.patterns import pattern_images
from depthguard.models.stand_ins import AnyClassifier

_SMALLEST_IMAGE = 32 * 32  # pixels; under this, converting costs more than it saves
_TOLERANCE = 0.1  # of the range of the outputs


def has_bfloat16(device: torch.device) -> bool:
    """Other hardware emulates it, several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)

    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def for_training(classifier: AnyClassifier) -> AnyClassifier:
    """The same model in bfloat16, if it then gives nearly its own outputs. Its shape must be settled."""
    backend = classifier.backend
    _, height, width = classifier.preprocessing.shape
    if not has_bfloat16(backend.device) or backend.is_coarse or height * width < _SMALLEST_IMAGE:
        return classifier

    quick = classifier.replace(backend=replace(backend, in_bfloat16=True))
    x = pattern_images(classifier.preprocessing.shape).to(backend.device)
    exact = classifier(x)
    try:
        error = (quick(x) - exact).abs().max()
    except (RuntimeError, TypeError) as failure:
        if is_out_of_memory(failure):
            raise
        return classifier

    return quick if error <= _TOLERANCE * (exact.max() - exact.min()) else classifier
