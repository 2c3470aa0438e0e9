"""The history file. It holds tables of named arrays."""

from pathlib import Path

import numpy as np
import torch

from depthguard.container import Container

HISTORY_FILE = Container(
    "depthguard-history", 1, "history file", "restore a copy, or delete it to start with an empty history"
)

Tables = dict[str, dict[str, np.ndarray]]  # within a table, the last axes are equally long


def encode(tables: Tables) -> bytes:
    tensors = {}
    for table, fields in tables.items():
        for name, values in fields.items():
            tensors[f"{table}/{name}"] = torch.from_numpy(np.ascontiguousarray(values))

    return HISTORY_FILE.encode(None, tensors)


def read(path: Path, layout: Tables) -> Tables:
    """The tables of a file that is whole. They must be like those of ``layout`` but for their lengths."""
    tensors = HISTORY_FILE.read(path).tensors

    tables: Tables = {}
    for table, fields in layout.items():
        tables[table] = {}
        for name, expected in fields.items():
            values = tensors.get(f"{table}/{name}")
            if values is None or not _is_like(values.numpy(), expected):
                raise HISTORY_FILE.damaged(path, f"it has no valid {table}/{name}")
            tables[table][name] = values.numpy()

        if len({values.shape[-1] for values in tables[table].values()}) > 1:
            raise HISTORY_FILE.damaged(path, f"its arrays of {table} differ in length")

    return tables


def _is_like(values: np.ndarray, expected: np.ndarray) -> bool:
    has_shape = values.ndim == expected.ndim and values.shape[:-1] == expected.shape[:-1]
    return has_shape and values.dtype == expected.dtype
