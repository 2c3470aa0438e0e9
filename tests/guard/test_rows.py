import csv
import io
from dataclasses import replace

import numpy as np
import pytest

from depthguard.data.batch import Input
from depthguard.guard.verdicts import Verdicts
from depthguard.pipeline.rows import Row

COLUMNS = [
    "input",
    "label",
    "score",
    "p_value",
    "flagged",
    "error",
    "cluster",
    "signal_depth",
    "signal_views",
]


def test_a_row_comes_back_from_csv_with_the_same_32_bits():
    signals = {"depth": np.float32([0.1]), "views": np.float32([np.nan])}
    verdicts = Verdicts(np.array([7]), np.float32([1 / 3]), np.array([0.25]), np.array([False]), signals)
    cells = replace(Row.of(Input(name="007"), verdicts, None, 0, 0.05), cluster=2**62 + 1).cells(COLUMNS)

    text = io.StringIO()
    csv.writer(text).writerows([cells.keys(), cells.values()])
    (written,) = csv.DictReader(text.getvalue().splitlines())
    row = Row.parse(written | {"my notes": "kept out"})

    assert row.cells(COLUMNS) == cells
    assert (row.input, row.flagged, row.driver, np.float32(row.score)) == (
        "007",
        False,
        "depth",
        verdicts.score[0],
    )


def test_a_flag_that_is_neither_true_nor_false_is_no_pass():
    with pytest.raises(ValueError, match="neither true nor false"):
        Row.parse({"flagged": "0.0"})
