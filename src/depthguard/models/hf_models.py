"""``hf:NAME``: a transformers image classifier, from Hugging Face or a folder. No remote code runs."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from depthguard.errors import DepthguardError, first_line, import_extra
from depthguard.models.classifier import Classifier
from depthguard.models.hub_resizing import HfProcessor, to_bgr
from depthguard.models.outputs import Outputs, multi_label
from depthguard.models.preprocessing import Preprocessing

# Plain attention has second derivatives, and keeps a config from naming a kernel to download.
_MODEL_OPTIONS = {"trust_remote_code": False, "attn_implementation": "eager", "output_loading_info": True}
# Backbones that the library has no classifier for, each with the class that runs it. MAE's own class hides
# and shuffles patches at random, and its encoder is a plain ViT.
_HEADLESS = {
    "clip_vision_model": "AutoModel",
    "dinov3_convnext": "AutoModel",
    "dinov3_vit": "AutoModel",
    "siglip_vision_model": "AutoModel",
    "vit_mae": "ViTModel",
}
_HEAD = re.compile(r"classifier(\.\d+)?\.weight$")


def load_hf(name: str, *, trusts_logits: bool = False) -> Classifier:
    """The model in float32, with its processor's preprocessing and its config's class names.

    With ``trusts_logits``, it does not matter which task the config names.
    """
    transformers = import_extra("transformers", "hub")

    is_backbone = False
    with _loading(name, transformers):
        if transformers.utils.find_adapter_config_file(name) is not None:
            model, processor = _adapted(name, transformers)
        else:
            settings, _ = transformers.PretrainedConfig.get_config_dict(name)
            _refuse_timm(name, settings)
            if settings.get("model_type") in _HEADLESS:
                return _headless(name, transformers, settings["model_type"])
            if not trusts_logits:
                _refuse_other_tasks(name, settings)

            model, processor, is_backbone = _published(name, transformers)

    channels = getattr(model.config, "num_channels", 3)
    resize = HfProcessor(json.loads(processor.to_json_string()), "L" if channels == 1 else "RGB")
    try:
        with _quiet(transformers.logging):
            preprocessing = _preprocessing(resize, channels)
    except Exception as error:
        raise DepthguardError(
            f"cannot use the {type(processor).__name__} of hf:{name} ({first_line(error)[:120]}): "
            "build the model in a function, and give --model file.py:factory with --preprocess"
        ) from error

    if resize.gives_bgr:
        model.register_forward_pre_hook(to_bgr)

    outputs = Outputs(features=True) if is_backbone else Outputs(classes=_class_names(model.config))

    return Classifier(model.float()).replace(preprocessing=preprocessing, outputs=outputs)


def _published(name: str, transformers: Any) -> tuple[Any, Any, bool]:
    """The model, its processor, and whether its head has no trained weights and was left out."""
    model, report = transformers.AutoModelForImageClassification.from_pretrained(name, **_MODEL_OPTIONS)
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)

    is_backbone = any("classifier" in key for key in report["missing_keys"])
    if not is_backbone:
        _require_trained(name, report["missing_keys"])
        return model, processor, False

    # Some heads have a norm of their own. What is missing outside the body does not matter.
    body = "vision_model" if hasattr(model, "vision_model") else model.base_model_prefix
    _require_trained(name, [key for key in report["missing_keys"] if key.startswith(f"{body}.")])

    return model.get_submodule(body), processor, True


def _headless(name: str, transformers: Any, kind: str) -> Classifier:
    """A witness sees the model's pixels, so it needs no processor, and DINOv3's would need torchvision."""
    model, report = getattr(transformers, _HEADLESS[kind]).from_pretrained(name, **_MODEL_OPTIONS)
    _require_trained(name, [key for key in report["missing_keys"] if not key.startswith("pooler.")])

    settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
    side = model.config.image_size
    backbone = Classifier(model.float(), settings["image_mean"], settings["image_std"], size=side)

    return backbone.replace(outputs=Outputs(features=True))


def _adapted(name: str, transformers: Any) -> tuple[Any, Any]:
    """The base model with a PEFT adapter merged in. The head is the adapter's, or else the base's."""
    peft = import_extra("peft", "hub")
    config = peft.PeftConfig.from_pretrained(name)
    base = config.base_model_name_or_path

    head = _adapters_head(name, transformers, peft)
    model, report = transformers.AutoModelForImageClassification.from_pretrained(
        base, **head, **_MODEL_OPTIONS
    )
    _require_trained(name, [key for key in report["missing_keys"] if not (head and "classifier" in key)])

    adapted = peft.PeftModel(model, config)
    loaded = adapted.load_adapter(name, "default", torch_device="cpu")
    if unmatched := [*loaded.unexpected_keys, *loaded.missing_keys]:
        raise DepthguardError(
            f"{len(unmatched)} weights of the adapter hf:{name} do not match {base}, such as {unmatched[0]}: "
            "with the release of transformers that trained it, save merge_and_unload(), and give that folder"
        )

    home = name if transformers.utils.has_file(name, "preprocessor_config.json") else base
    processor = transformers.AutoImageProcessor.from_pretrained(home, trust_remote_code=False)

    return adapted.merge_and_unload(), processor


def _adapters_head(name: str, transformers: Any, peft: Any) -> dict[str, Any]:
    """The options that make room for it, if it has one. Class names come from a config beside the adapter."""
    weights = peft.load_peft_weights(name, device="cpu")
    heads = [value for key, value in weights.items() if _HEAD.search(key) and value.ndim == 2]
    if not heads:
        return {}

    n_classes = len(heads[-1])
    has_config = transformers.utils.has_file(name, "config.json")
    names = transformers.PretrainedConfig.get_config_dict(name)[0].get("id2label") if has_config else None
    if len(names or {}) != n_classes:
        names = {index: f"LABEL_{index}" for index in range(n_classes)}

    return {
        "id2label": {int(index): label for index, label in dict(names or {}).items()},
        "num_labels": n_classes,
        "ignore_mismatched_sizes": True,
    }


def _require_trained(name: str, missing_keys: Iterable[str]) -> None:
    missing = sorted(key for key in missing_keys if not key.endswith("num_batches_tracked"))
    if missing:
        raise DepthguardError(
            f"hf:{name} has no trained weights for {missing[0]}: choose a model fine-tuned for classification"
        )


@contextmanager
def _loading(name: str, transformers: Any) -> Iterator[None]:
    """Quietly, and with the library's errors as one line."""
    try:
        with _quiet(transformers.logging):
            yield
    except DepthguardError:
        raise
    except Exception as error:
        raise DepthguardError(
            f"cannot load hf:{name} ({first_line(error)[:160]}): give an image classifier that needs no code "
            "of its own, as a name such as microsoft/resnet-50 or a folder with the saved model and processor"
        ) from error


def _refuse_timm(name: str, settings: Mapping[str, Any]) -> None:
    if "pretrained_cfg" in settings or settings.get("model_type") == "timm_wrapper":
        raise DepthguardError(f"hf:{name} is a timm model: name it as timm:{name}")


def _refuse_other_tasks(name: str, settings: Mapping[str, Any]) -> None:
    task = settings.get("problem_type")
    if task == "multi_label_classification":
        raise multi_label(f"the config of hf:{name} says so")
    if task == "regression":
        raise DepthguardError(
            f"hf:{name} is a regression model, by its config: give a classifier, "
            "or --logits (probabilities=False) if its outputs are the logits of one"
        )


def _class_names(config: Any) -> tuple[str, ...] | None:
    names = [config.id2label.get(index) for index in range(config.num_labels)]
    if len(names) < 2 or None in names or names[0] == "LABEL_0":
        return None

    return tuple(names)


def _preprocessing(resize: HfProcessor, channels: int) -> Preprocessing:
    given = len(resize.measured.on_patterns(resize.mode)[0])
    if given != channels:
        raise ValueError(f"it gives {given} channel(s), and the model takes {channels}")

    mean, std = resize.measured.normalisation or ((0.0,), (1.0,))
    repeats = channels // len(mean)

    return Preprocessing(mean * repeats, std * repeats, channels, resize.size, resize)


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Hold back the library's notes, and its progress bars unless a terminal shows them."""
    with ExitStack() as undo:
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled() and not sys.stderr.isatty():
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
