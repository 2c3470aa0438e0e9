"""Folder names and table cells as class indices. A label that fits no class, or two, is an error."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from depthguard.errors import DepthguardError


def match_labels(
    places: Mapping[str, str], classes: Sequence[str] | None, n_classes: int, wordnet: Sequence[str] = ()
) -> dict[str, int]:
    """The class of each label. ``places`` says where each was found, for the messages.

    ``wordnet`` is all the WordNet ids of the data set, where the labels may be only some of them.
    """
    find = _finder(classes or ())
    named = {label: find(label) for label in places}
    indices = {label: index for label in places if (index := _index(label)) is not None}
    if not all(named[label] for label in indices):  # numerals are names only if all of them are
        named |= {label: {index} for label, index in indices.items()}
    ids = sorted({*wordnet, *places})
    if not any(named.values()) and all(re.fullmatch(r"n\d{8}", label) for label in ids):
        # ImageNet and Tiny ImageNet number their classes in this order, so a subset cannot be placed.
        if len(ids) != n_classes:
            raise DepthguardError(
                f"the labels are {len(ids)} WordNet ids but the model has {n_classes} classes: "
                "list the id of each of the model's classes in a file, and give it with --classes"
            )
        return {label: index for index, label in enumerate(ids)}
    for label, found in named.items():
        if fault := _fault(sorted(found), classes, n_classes):
            raise DepthguardError(f"{places[label]} {fault}")
    return {label: min(found) for label, found in named.items()}


def _fault(found: list[int], classes: Sequence[str] | None, n_classes: int) -> str | None:
    indices = f"indices from 0 to {n_classes - 1}"
    if len(found) > 1:
        return f"fits the classes {' and '.join(map(str, found))}: use the index of the one that is meant"
    if found:
        fits = found[0] < n_classes
        return None if fits else f"is out of range, as the model has {n_classes} classes: use {indices}"
    if classes:
        return f"names no class of the model: use its class names, such as {classes[0]!r}, or {indices}"
    return f"names no class, as the model has no class names: give them with --classes, or use {indices}"


def _index(label: str) -> int | None:
    """Programs write 12 as 12.0, 12,00 or 1.20E+01 too. In 1,000 the comma may group digits instead."""
    if match := re.fullmatch(r"(\d)[.,](\d+)[eE]\+0?(\d)", label):
        whole, rest = match[1] + match[2][: int(match[3])], match[2][int(match[3]) :]
        # 1.23E+03 has lost its last digit.
        return int(whole) if len(whole) > int(match[3]) and not rest.strip("0") else None
    match = re.fullmatch(r"\+?(\d{1,9})(?:[.,](?:00?|0{4,}))?", label)
    return int(match[1]) if match else None


def _finder(classes: Sequence[str]) -> Callable[[str], set[int]]:
    """Look a name up from the strictest reading to the loosest, as 'Cardigan' is not 'cardigan'."""
    whole, synonym, first, loose = (defaultdict[str, set[int]](set) for _ in range(4))
    for index, name in enumerate(classes):
        synonyms = [part.strip() for part in name.split(",")]
        whole[name].add(index)
        for key in (name, synonyms[0]):
            first[_folded(key)].add(index)
        for part in synonyms:
            synonym[part].add(index)
            loose[_folded(part)].add(index)

    def find(label: str) -> set[int]:
        key, head = _folded(label), _folded(label.partition(",")[0])
        return whole[label] or synonym[label] or first[key] or loose[key] or first[head]

    return find


def _folded(name: str) -> str:
    return re.sub(r"[\s_]+|(?<=\w)-", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
