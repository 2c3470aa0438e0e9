"""``timm:NAME``: a model from timm's collection, a Hugging Face repository in its format, or a folder."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from depthguard.errors import DepthguardError, first_line, import_extra
from depthguard.models.classifier import Classifier
from depthguard.models.hub_resizing import TimmTransform
from depthguard.models.preprocessing import Preprocessing


def load_timm(name: str, state: Mapping[str, Tensor] | None) -> Classifier:
    """With ``state``, the user's own weights, only the architecture is built, with a head that fits them."""
    timm = import_extra("timm", "hub")
    try:
        model = timm.create_model(_location(name), pretrained=state is None)
    except Exception as error:
        raise DepthguardError(
            f"cannot load timm:{name} ({first_line(error)[:120]}): give a name such as resnet18.a1_in1k, "
            "or a folder with config.json and model.safetensors; the first use of a name needs the network"
        ) from error

    published_classes = model.num_classes
    n_classes = _classes_in(state or {}, model.pretrained_cfg.get("classifier"))
    if n_classes not in (None, published_classes):
        model = timm.create_model(_location(name), num_classes=n_classes)
    if not model.num_classes and type(model) is timm.models.VisionTransformer:
        model = timm.create_model(_location(name), pretrained=state is None, dynamic_img_size=True)

    try:
        names = _class_names(timm, model) if model.num_classes == published_classes != 0 else None
        preprocessing = _preprocessing(timm.data.resolve_model_data_config(model))
    except (LookupError, TypeError, ValueError) as error:
        raise DepthguardError(
            f"cannot use the config of timm:{name} ({first_line(error)[:120]}): correct its pretrained_cfg, "
            "or build the model in a function and give --model file.py:factory"
        ) from error

    classifier = Classifier(model, classes=names)
    outputs = replace(classifier.outputs, features=not model.num_classes)

    return classifier.replace(preprocessing=preprocessing, outputs=outputs)


def _classes_in(state: Mapping[str, Tensor], heads: str | Sequence[str] | None) -> int | None:
    """A distilled model has two heads. The names may stand behind a prefix, such as Lightning's."""
    head = heads if isinstance(heads, str | None) else heads[0]
    found = [key for key in state if f".{key}".endswith(f".{head}.weight")]

    return len(state[min(found, key=len)]) if found else None


def _location(name: str) -> str:
    if Path(name).is_dir():
        return f"local-dir:{name}"

    return f"hf-hub:{name}" if "/" in name else name


def _preprocessing(config: Mapping[str, Any]) -> Preprocessing:
    channels, height, width = config["input_size"]
    if config["interpolation"].upper() not in Image.Resampling.__members__:
        raise ValueError(f"its interpolation is {config['interpolation']!r}")

    settings = json.loads(json.dumps(config))  # as a guard file gives them back
    resize = TimmTransform(settings, "L" if channels == 1 else "RGB")

    return Preprocessing(tuple(config["mean"]), tuple(config["std"]), channels, (height, width), resize)


def _class_names(timm: Any, model: Any) -> list[str] | None:
    """The config's own labels. timm's ImageNet models have none, as the library holds that list itself."""
    names = model.pretrained_cfg.get("label_names")
    if isinstance(names, Mapping):  # from index to name, and JSON has made the indices text
        names = [names.get(str(index), index) for index in range(model.num_classes)]

    subset = None if names else timm.data.infer_imagenet_subset(model)
    if subset:
        imagenet = timm.data.ImageNetInfo(subset)
        names = [imagenet.index_to_description(index) for index in range(imagenet.num_classes())]

    return names if names and len(names) == model.num_classes > 1 else None
