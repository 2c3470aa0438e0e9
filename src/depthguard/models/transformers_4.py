"""Version 5 of transformers renamed and reordered the modules of ViT and its kin, which guards remember."""

import math
import re
from collections.abc import Callable
from importlib import import_module

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from depthguard.errors import DepthguardError

_PART = re.compile(r".*\.(blocks|layers)\.\d+\.|[^.]*\.embeddings\.")
_ATTENTION = ("q_proj", "k_proj", "v_proj")
_ORDER = (
    *("cls_token", "distillation_token", "mask_token", "position_embeddings", "lambda"),
    *(*_ATTENTION, "bias_table", "o_proj", "fc1", "fc2"),
)
_SWIN_ORDER = ("layernorm_before", "bias_table", "position_index", *_ATTENTION, "o_proj", "layernorm_after")


def hook_layer(model: nn.Module, name: str, hook: Callable[..., None]) -> RemovableHandle:
    """Swin's `attention.self` is gone. What it gave is what the next projection now takes."""
    if name.endswith(".attention.self") and name not in dict(model.named_modules()):
        projection = layer_named(model, f"{name.removesuffix('self')}output.dense")
        return projection.register_forward_hook(lambda module, inputs, _: hook(module, inputs, inputs))

    return layer_named(model, name).register_forward_hook(hook)


def layer_named(model: nn.Module, name: str) -> nn.Module:
    """By its name today, or by the one that the library's table for old checkpoints turns into that."""
    try:
        return model.get_submodule(name)
    except AttributeError as error:
        renamed = name
        if hasattr(model, "_weight_conversions"):
            for rule in import_module("transformers.conversion_mapping").get_model_conversion_mapping(model):
                renamed, _ = rule.rename_source_key(renamed)

        if (layer := dict(model.named_modules()).get(renamed)) is None:
            raise DepthguardError(
                f"the model has no layer {name!r}: load the code that the guard was fitted on"
            ) from error

        return layer


def state_in_old_order(model: nn.Module) -> list[Tensor]:
    """For guard files of version 1, which know a model by its fingerprint alone."""
    state = model.state_dict()
    for key, index in model.named_buffers():
        if key.endswith("position_index") and type(model).__name__.startswith("Swin"):
            state[key] = index.view(math.isqrt(index.numel()), -1)

    order = _SWIN_ORDER if type(model).__name__.startswith("Swin") else _ORDER
    parts = list(dict.fromkeys(map(_part, state)))

    def place(key: str) -> tuple[int, int]:
        return parts.index(_part(key)), next((i for i, word in enumerate(order) if word in key), len(order))

    return [state[key] for key in sorted(state, key=place)]


def _part(key: str) -> str:
    """The block or the embeddings that a weight belongs to. Any other weight is a part of its own."""
    found = _PART.match(key)

    return found[0] if found else key
