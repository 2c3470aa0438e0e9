"""Step 3: labels as class indices. A label that fits no class, or two, is an error."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from depthguard.data.imageset import ImageSet
from depthguard.data.parts import TextLabels
from depthguard.errors import DepthguardError
from depthguard.models.classifier import Classifier

_UNLABELLED = -1  # as Hugging Face marks the rows of a test split
_WORDNET_ID = re.compile(r"n\d{8}")
_SCIENTIFIC = re.compile(r"(\d)(?:[.,](\d+))?[eE]\+0?(\d)")
_DECIMAL = re.compile(r"\+?(\d{1,9})(?:[.,](?:00?|0{4,}))?")


def label(images: ImageSet, labels: Any, classifier: Classifier, names: Sequence[str] = ()) -> ImageSet:
    """The images with a part's labels, if it has any, checked against the model's classes.

    ``names`` are those of the classes that the labels number, in the data set's own order.
    """
    n_classes = classifier.profile(images.shape).n_classes
    if labels is None:
        return images

    if not isinstance(labels, TextLabels):
        labels = _as_array(labels)
        if labels.size and labels.dtype.kind == "i" and (labels == _UNLABELLED).all():
            return images
        if labels.dtype.kind == "U" and labels.shape == (len(images),) and classifier.classes:
            texts = labels.tolist()
            labels = TextLabels(texts, {text: f"the label {text!r}" for text in texts})

    if isinstance(labels, TextLabels):
        index_of = match_labels(labels.places, classifier.classes, n_classes, labels.wordnet)
        indices = torch.tensor([index_of[text] for text in labels.texts])
    else:
        indices = _as_indices(labels, len(images), n_classes)
        indices = _in_the_models_order(indices, names, classifier.classes or ())

    if (highest := int(indices.max())) >= n_classes:
        raise DepthguardError(
            f"the data has the label {highest} but the model has {n_classes} classes: "
            f"use 0 to {n_classes - 1}"
        )

    return replace(images, labels=indices)


def _in_the_models_order(indices: Tensor, names: Sequence[str], classes: Sequence[str]) -> Tensor:
    """If no name of the data set is one of the model's, as with WordNet ids, the numbers are all there is."""
    classes_named = _name_lookup(classes)
    if int(indices.max()) >= len(names) or not any(map(classes_named, names)):
        return indices

    order = torch.arange(len(names))
    is_reordered = any(found and index not in found for index, found in enumerate(map(classes_named, names)))
    for index in indices.unique().tolist() if is_reordered else ():
        fault = _fault(sorted(classes_named(names[index])), classes, len(classes))
        if fault:
            raise DepthguardError(f"the data set's class {names[index]!r} {fault}")
        order[index] = min(classes_named(names[index]))

    return order[indices]


def _as_array(labels: Any) -> np.ndarray:
    if torch.is_tensor(labels):
        labels = labels.detach().cpu()
    elif isinstance(labels, Sequence) and not isinstance(labels, str):
        labels = [value.tolist() if torch.is_tensor(value) else value for value in labels]

    try:
        return np.asarray(labels)
    except ValueError as error:
        raise DepthguardError("the labels differ in length: give one class index for each image") from error


def _as_indices(array: np.ndarray, n_images: int, n_classes: int) -> Tensor:
    are_numbers = array.dtype.kind in "iubf"
    if are_numbers and array.shape == (n_images, n_classes):
        return _from_one_hot(array)

    if array.shape not in ((n_images,), (n_images, 1)):
        raise DepthguardError(
            f"labels of shape {array.shape} for {n_images} images: give one class index for each, "
            f"or one-hot rows of {n_classes}"
        )
    if not are_numbers or not ((array >= 0) & (array < 2**31) & (array == array.round())).all():
        raise DepthguardError(
            "the labels are not class indices: give whole numbers from 0 up, or name the classes (--classes)"
        )

    return torch.from_numpy(array.reshape(n_images).astype(np.int64))


def _from_one_hot(rows: np.ndarray) -> Tensor:
    """Smoothed rows will do, as long as one class holds most of each."""
    shares = rows.astype(np.float64)
    is_one_hot = (shares >= 0).all(1) & np.isclose(shares.sum(1), 1, atol=0.01) & (shares.max(1) > 0.5)
    if not is_one_hot.all():
        raise DepthguardError(
            "some rows of the labels are not one-hot: give each image one class, "
            "as multi-label data is not supported"
        )

    return torch.from_numpy(shares.argmax(1))


def match_labels(
    places: Mapping[str, str], classes: Sequence[str] | None, n_classes: int, wordnet: Sequence[str] = ()
) -> dict[str, int]:
    """The class of each label that is text. ``places`` says where each was found, for the messages.

    ``wordnet`` is all the WordNet ids of the data set, where the labels may be only some of them.
    """
    classes_named = _name_lookup(classes or ())
    matches = {text: classes_named(text) for text in places}

    numerals = {}
    for text in places:
        index = _parse_index(text)
        if index is not None:
            numerals[text] = {index}
    if not all(matches[text] for text in numerals):  # numerals are names only if all of them are
        matches |= numerals

    ids = sorted({*wordnet, *places})
    if not any(matches.values()) and all(map(_WORDNET_ID.fullmatch, ids)):
        return _number_wordnet_ids(ids, n_classes)

    for text, indices in matches.items():
        fault = _fault(sorted(indices), classes, n_classes)
        if fault:
            raise DepthguardError(f"{places[text]} {fault}")

    return {text: min(indices) for text, indices in matches.items()}


def _number_wordnet_ids(ids: Sequence[str], n_classes: int) -> dict[str, int]:
    """ImageNet and Tiny ImageNet number their classes by sorted id, so a subset cannot be placed."""
    if len(ids) != n_classes:
        raise DepthguardError(
            f"the labels are {len(ids)} WordNet ids but the model has {n_classes} classes: "
            "list the id of each of the model's classes in a file, and give it with --classes"
        )

    return {text: index for index, text in enumerate(ids)}


def _fault(indices: list[int], classes: Sequence[str] | None, n_classes: int) -> str | None:
    """What is wrong with a label that matches these classes, if anything."""
    valid = f"indices from 0 to {n_classes - 1}"

    if len(indices) > 1:
        return f"fits the classes {' and '.join(map(str, indices))}: use the index of the one that is meant"
    if indices and indices[0] < n_classes:
        return None
    if indices:
        return f"is out of range, as the model has {n_classes} classes: use {valid}"
    if classes:
        return f"names no class of the model: use its class names, such as {classes[0]!r}, or {valid}"

    return f"names no class, as the model has no class names: give them with --classes, or use {valid}"


def _parse_index(text: str) -> int | None:
    """Programs write 12 as 12.0, 12,00 or 1.20E+01 too. In 1,000 the comma may group digits instead."""
    decimal = _DECIMAL.fullmatch(text)
    if decimal:
        return int(decimal[1])

    scientific = _SCIENTIFIC.fullmatch(text)
    if not scientific:
        return None

    digits = scientific[1] + (scientific[2] or "")
    length = int(scientific[3]) + 1
    is_complete = len(digits) >= length  # 1.23E+03 has lost its last digit
    is_whole = not digits[length:].strip("0")

    return int(digits[:length]) if is_complete and is_whole else None


def _name_lookup(classes: Sequence[str]) -> Callable[[str], set[int]]:
    """Look a name up from the strictest reading to the loosest, as 'Cardigan' is not 'cardigan'."""
    by_name = defaultdict[str, set[int]](set)
    by_synonym = defaultdict[str, set[int]](set)
    by_folded_name = defaultdict[str, set[int]](set)  # the whole name, or its first synonym
    by_folded_synonym = defaultdict[str, set[int]](set)

    for index, name in enumerate(classes):
        synonyms = [synonym.strip() for synonym in name.split(",")]
        by_name[name].add(index)
        by_folded_name[_folded(name)].add(index)
        by_folded_name[_folded(synonyms[0])].add(index)
        for synonym in synonyms:
            by_synonym[synonym].add(index)
            by_folded_synonym[_folded(synonym)].add(index)

    def classes_named(text: str) -> set[int]:
        return (
            by_name[text]
            or by_synonym[text]
            or by_folded_name[_folded(text)]
            or by_folded_synonym[_folded(text)]
            or by_folded_name[_folded(text.partition(",")[0])]
        )

    return classes_named


def _folded(name: str) -> str:
    """Without case, and with one space for each run of spaces or underscores, or for a hyphen."""
    caseless = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_]+|(?<=\w)-", " ", caseless).strip()
