"""Parquet files with a column of image files, as Hugging Face publishes data sets."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from depthguard.data.files import Encoded
from depthguard.data.parts import Part
from depthguard.data.rows import as_image, choose_columns, label_column
from depthguard.data.spool import SpooledFiles
from depthguard.errors import DepthguardError, first_line, import_extra

SUFFIX = ".parquet"

_ROWS_AT_ONCE = 64
_BUFFER_BYTES = 2**20  # without a buffer, pyarrow reads a whole row group, which may be the whole file


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX and path.is_file()


def read_parquet(path: Path) -> Part:
    """The images, still encoded, to be read in any order; and the labels, if there are any."""
    images = SpooledFiles()
    labels = []
    for image, label in iter_rows(path):
        images.append(image)
        labels.append(label)

    is_labelled = any(label is not None for label in labels)
    return Part(images, labels if is_labelled else None, names=_class_names(path))


def _class_names(path: Path) -> list[str]:
    """Hugging Face writes them into the schema."""
    with _opened(path) as file:
        schema = file.schema_arrow

    with suppress(LookupError, TypeError, ValueError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return list(map(str, features[label_column(schema.names)]["names"]))

    return []


def stream_parquet(path: Path) -> Iterator[Part]:
    """The images alone, without holding them all."""
    rows = iter_rows(path)
    while images := [image for image, _ in islice(rows, _ROWS_AT_ONCE)]:
        yield Part(images)


def count_rows(path: Path) -> int:
    """A file without a column of images is refused."""
    with _opened(path) as file:
        _columns(file.schema_arrow, path)
        return file.metadata.num_rows


def iter_rows(path: Path) -> Iterator[tuple[Encoded | Path, Any]]:
    """Each image, and its label or None. File names are relative to the Parquet file's folder."""
    with _opened(path) as file:
        image_key, label_key = _columns(file.schema_arrow, path)
        wanted = [image_key] if label_key is None else [image_key, label_key]

        index = 0
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=wanted):
            for row in batch.to_pylist():
                yield _picture(row[image_key], path, index), row.get(label_key)
                index += 1


def iter_column(path: Path, column: str) -> Iterator[Any]:
    with _opened(path) as file:
        names = file.schema_arrow.names
        if column not in names:
            raise DepthguardError(f"{path} has no column {column!r}: name one of {', '.join(names)}")

        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=[column]):
            yield from batch.column(0).to_pylist()


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    arrow = import_extra("pyarrow", "parquet")
    parquet = import_extra("pyarrow.parquet", "parquet")

    try:
        with parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (OSError, arrow.ArrowException) as error:
        raise DepthguardError(
            f"cannot read {path} as Parquet ({first_line(error)}): copy it again"
        ) from error


def _columns(schema: Any, path: Path) -> tuple[str, str | None]:
    holding_files = [field.name for field in schema if _holds_files(field.type)]
    try:
        image_key, label_key = choose_columns(schema.names, holding_files)
    except DepthguardError as error:
        raise DepthguardError(f"{path}: {error}") from error

    kind = schema.field(image_key).type
    if image_key not in holding_files and str(kind) not in ("string", "large_string"):
        raise DepthguardError(
            f"the column {image_key!r} of {path} holds {kind}: store image files there, or their paths"
        )

    return image_key, label_key


def _holds_files(kind: Any) -> bool:
    fields = {kind.field(index).name for index in range(kind.num_fields)}
    return fields == {"bytes", "path"} or str(kind) in ("binary", "large_binary")


def _picture(cell: Any, path: Path, index: int) -> Encoded | Path:
    image = as_image(cell)
    if isinstance(image, str):
        return path.parent / image

    return Encoded(b"" if image is None else image.content, f"{path}[{index}]")
