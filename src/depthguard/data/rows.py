"""The image and the label in a row: of a Dataset, a loader, a list or a Parquet file."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from PIL import Image

from depthguard.data.files import Encoded, is_upload
from depthguard.data.parts import Array, Picture
from depthguard.errors import DepthguardError

# In order of preference, without case.
_IMAGE_KEYS = ("image", "img", "images", "x", "pixel_values", "file", "path", "image_path", "file_name")
_LABEL_KEYS = ("label", "labels", "y", "target", "class", "fine_label", "class_id", "category", "cls")


def split_row(row: Any) -> tuple[Any, Any]:
    """The image, and the label or None. A loader's batch has the same form."""
    if isinstance(row, Mapping) and not _is_file_cell(row):
        holding_pictures = [key for key, value in row.items() if _holds_a_picture(value)]
        image_key, label_key = choose_columns(row.keys(), holding_pictures)
        return as_image(row[image_key]), None if label_key is None else row[label_key]

    if not isinstance(row, tuple | list):
        return as_image(row), None

    return as_image(row[0]), row[1] if len(row) > 1 else None


def choose_columns(keys: Collection[Any], holding_pictures: Sequence[Any]) -> tuple[Any, Any]:
    """The images' key, and the labels' or None. A lone column of pictures may have any name."""
    named = _first_named(holding_pictures, _IMAGE_KEYS)
    if named is None and len(holding_pictures) == 1:
        named = holding_pictures[0]
    if named is None:
        named = _first_named(keys, _IMAGE_KEYS)

    if named is None:
        listed = ", ".join(map(repr, keys))
        raise DepthguardError(
            f"cannot tell which of the columns {listed} holds the images: call it 'image', or if these "
            "are splits, choose one"
        )

    return named, label_column(keys)


def label_column(keys: Collection[Any]) -> Any:
    return _first_named(keys, _LABEL_KEYS)


def as_image(value: Any) -> Any:
    """Hugging Face stores an undecoded image as its ``bytes`` or, where those are None, its ``path``."""
    if _is_file_cell(value):
        value = value["path"] if value["bytes"] is None else value["bytes"]

    return Encoded.of(value) if is_upload(value) else value


def is_row(value: Any) -> bool:
    """Whether this is one image with its label, and not an image, or several."""
    if isinstance(value, Mapping):
        return True
    if not isinstance(value, tuple | list) or len(value) < 2:
        return False

    image, label = value[:2]
    if isinstance(label, str):  # a class's name, unless both are paths
        return _is_image(image) and not isinstance(image, str | os.PathLike)

    return _is_image(image) and not _is_image(label)


def is_picture(value: Any) -> bool:
    return isinstance(value, Picture) or is_upload(value)


def _is_image(value: Any) -> bool:
    return is_picture(value) or (isinstance(value, Array) and value.ndim in (2, 3))


def _is_file_cell(value: Any) -> bool:
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}


def _holds_a_picture(value: Any) -> bool:
    one = value[0] if isinstance(value, list) and value else value
    return isinstance(one, Image.Image) or _is_file_cell(one)


def _first_named(keys: Collection[Any], names: Sequence[str]) -> Any:
    by_name = {str(key).lower(): key for key in keys}
    return next((by_name[name] for name in names if name in by_name), None)
