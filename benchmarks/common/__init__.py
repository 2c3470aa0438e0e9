"""The one way of working that the benchmarks share.

A command reads its options with ``parser``, hands its cases to ``measure``, and prints with ``table``.
``evaluate`` is the usual case: one call of the product's function of that name.
"""

from benchmarks.common.cases import measure, peak_memory
from benchmarks.common.data import (
    DATA,
    FITTING_ROWS,
    MODELS,
    ROOT,
    TRANSFER,
    Bench,
    Pair,
    first,
    load,
    photos,
    rows,
    write_table,
)
from benchmarks.common.detection import Setup, evaluate, guard, setup, setup_parser
from benchmarks.common.options import Size, add_sizes, parser
from benchmarks.common.tables import auroc, excerpt, percent, table

__all__ = [
    "DATA",
    "FITTING_ROWS",
    "MODELS",
    "ROOT",
    "TRANSFER",
    "Bench",
    "Pair",
    "Setup",
    "Size",
    "add_sizes",
    "auroc",
    "evaluate",
    "excerpt",
    "first",
    "guard",
    "load",
    "measure",
    "parser",
    "peak_memory",
    "percent",
    "photos",
    "rows",
    "setup",
    "setup_parser",
    "table",
    "write_table",
]
