"""Many image files, with labels from their folders or from a table, as an ImageSet."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from depthguard.data import tables
from depthguard.data.files import THREADS, from_picture, read_image
from depthguard.data.folders import Strays, walk
from depthguard.data.imageset import ImageSet
from depthguard.data.labels import match_labels
from depthguard.errors import DepthguardError, warn
from depthguard.models.classifier import Classifier
from depthguard.models.preprocessing import Preprocessing

Picture = Path | str | Image.Image


@dataclass(frozen=True)
class _Labelled:
    paths: list[Path]
    labels: list[str] | None = None
    places: dict[str, str] | None = None  # where each distinct label stands
    wordnet: Sequence[str] = ()


def open_files(path: Path, classifier: Classifier, preprocessing: Preprocessing, labelled: bool) -> ImageSet:
    """A folder, a table or one image. Unless ``labelled``, labels are not looked at."""
    if not path.exists():
        raise DepthguardError(f"{path} does not exist: check the path")
    if path.is_dir():
        found = (labelled and _tiny_imagenet(path)) or _folder(path, labelled)
    elif path.suffix.lower() in tables.SUFFIXES:
        found = _table(path, labelled)
    else:
        found = _Labelled([path])
    if not found.paths:
        raise DepthguardError(f"there are no images in {path}: give a folder or a table of image files")
    images = open_pictures(found.paths, classifier, preprocessing)
    if found.labels is None or found.places is None:
        return images
    n_classes = classifier.profile(images.shape).n_classes
    index = match_labels(found.places, classifier.classes, n_classes, found.wordnet)
    return replace(images, labels=torch.tensor([index[label] for label in found.labels]))


def open_pictures(
    pictures: Sequence[Picture], classifier: Classifier, preprocessing: Preprocessing
) -> ImageSet:
    """If the model's size is not known, the first picture settles it."""
    preprocessing = replace(preprocessing, channels=preprocessing.channels or classifier.input_channels)
    channels, height, width = read_picture(pictures[0], preprocessing).shape
    sample = () if preprocessing.size else pictures[:: len(pictures) // 8 + 1]
    if any(read_picture(picture, preprocessing).shape[1:] != (height, width) for picture in sample):
        warn(f"the images differ in size, so all get the first one's, {height}×{width}: set --size to choose")
    settled = replace(preprocessing, size=(height, width))

    def read(rows: Tensor) -> Tensor:
        with ThreadPoolExecutor(THREADS) as pool:
            return torch.stack(list(pool.map(lambda i: read_picture(pictures[i], settled), rows.tolist())))

    return ImageSet(read, torch.arange(len(pictures)), (channels, height, width))


def read_picture(picture: Picture, preprocessing: Preprocessing) -> Tensor:
    if isinstance(picture, Image.Image):
        return from_picture(picture, preprocessing)
    return read_image(picture, preprocessing)


def _folder(folder: Path, labelled: bool) -> _Labelled:
    strays = Strays()
    paths = list(walk(folder, strays))
    if strays.count:
        warn(f"{strays} in {folder}")
    loose = [path for path in paths if path.parent == folder]
    if not labelled or len(loose) == len(paths):
        return _Labelled(paths)
    if loose:
        raise DepthguardError(
            f"{loose[0]} is beside the class folders, so it has no label: move it into one, or away"
        )
    labels = [path.relative_to(folder).parts[0] for path in paths]
    table = folder / "labels.csv"
    hint = f" (to use the table instead, give {table})" if table.is_file() else ""
    return _Labelled(paths, labels, {label: f"the folder {label!r} in {folder}{hint}" for label in labels})


def _table(table: Path, labelled: bool) -> _Labelled:
    entries = list(tables.read_table(table))
    paths = [entry.path for entry in entries]
    for entry in entries:
        if not entry.path.is_file():
            raise DepthguardError(
                f"{table}, line {entry.line}: the file {entry.path} does not exist; give paths from the "
                "table's folder, and no other rows"
            )
    if not labelled or not entries:
        return _Labelled(paths)
    if entries[0].label is None:
        warn(f"{table} has no 'label' column, so the model's predictions stand in")
        return _Labelled(paths)
    first: dict[Path, tables.Entry] = {}
    for entry in entries:
        if not entry.label:
            raise DepthguardError(f"{table}, line {entry.line} has no label: fill it in or delete the row")
        if (other := first.setdefault(entry.path, entry)).label != entry.label:
            raise DepthguardError(
                f"{table}, lines {other.line} and {entry.line} give one file two labels: keep one"
            )
    places = {str(e.label): f"{table}, line {e.line}: the label {e.label!r}" for e in reversed(entries)}
    return _Labelled(paths, [str(entry.label) for entry in entries], places)


def _tiny_imagenet(folder: Path) -> _Labelled | None:
    """Its ``train`` is class folders named by WordNet id, and its ``val`` has a list of annotations."""
    if (folder / "wnids.txt").is_file() and (folder / "val").is_dir():
        warn(
            f"using the validation images of {folder}: write {folder / 'val'} or {folder / 'train'} to choose"
        )
        folder = folder / "val"
    ids, annotations = folder.resolve().parent / "wnids.txt", folder / "val_annotations.txt"
    if annotations.is_file():
        rows = [line.split() for line in _lines(annotations)]
        if any(len(row) < 2 for row in rows):
            raise DepthguardError(f"{annotations} has a line without a class: unpack the data set again")
        # A common script moves these images into one folder for each class.
        present = {path.name: path for path in walk(folder, Strays())}
        paths = [present.get(row[0], folder / "images" / row[0]) for row in rows]
        labels = [row[1] for row in rows]
    elif ids.is_file() and folder.resolve().name in ("train", "test"):
        paths = list(walk(folder, Strays()))
        labels = [path.relative_to(folder).parts[0] for path in paths]
        if set(labels) == {"images"}:  # the test images come without labels
            return _Labelled(paths)
    else:
        return None
    places = {label: f"the class {label!r} in {folder}" for label in labels}
    return _Labelled(paths, labels, places, _lines(ids) if ids.is_file() else ())


def _lines(path: Path) -> list[str]:
    return list(filter(None, map(str.strip, path.read_text("utf-8-sig", errors="replace").splitlines())))
