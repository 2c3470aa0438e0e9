"""`scan --monitor`. The library's `Monitor` says which marks are right."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import depthguard as dg
from tests.cli.test_scan import COLUMNS, DISPUTE, load, parse

MARKS = ["probing", "marked_by", "cluster"]


@pytest.fixture(autouse=True)
def traffic(tmp_path, monkeypatch, digits, probes):
    """A table in which an honest client, a prober with many accounts and a sender of noise take turns."""
    monkeypatch.chdir(tmp_path)
    noise = np.random.default_rng(0).integers(0, 256, probes.shape, np.uint8)
    x = np.stack([digits[0][1000:1050], probes, noise], 1).reshape(-1, 28, 28, 1)
    clients = [["alice", str(row), "=mallory"][row % 3] for row in range(len(x))]

    lines = ["file,Account Id", "missing.png,"]
    for row, image in enumerate(x):
        Image.fromarray(image[..., 0]).save(f"{row}.png")
        lines.append(f"{row}.png,{clients[row]}")
    Path("table.csv").write_text("\n".join(lines))

    return x, clients


@pytest.fixture
def scan(cli, digit_guard_file):
    return lambda *arguments: cli("scan", digit_guard_file, *arguments)


def marks(rows):
    return [[row[column] for column in ("input", *MARKS)] for row in rows]


def test_the_marks_are_the_librarys(scan, cli, digit_guard, traffic):
    x, clients = traffic
    for options, client in (([], None), (["--client-column", "account_id"], clients)):
        _, _, error = scan("table.csv", "--monitor", "--out", "out.jsonl", *options)
        failed, *rows = load("out.jsonl")

        wanted = dg.Monitor(digit_guard).check(x, client).probing
        assert [row["probing"] for row in rows] == wanted.tolist() and f"marked {wanted.sum()} as" in error
        assert [row["marked_by"] for row in rows[-3:]] == [None, "links", "client" if client else None]
        assert (
            list(failed) == COLUMNS + MARKS + ["client"] * bool(client) + DISPUTE
            and failed["probing"] is None
        )

    assert cli("review", "out.jsonl", "--out", "page")[0] == 0
    page = Path("page/index.html").read_text("utf-8")
    assert (
        page.split('id="probes"')[1].count("data-file") == 24
        and str(rows[-2]["cluster"]) in page
        and "=mallory" in page
    )


def test_a_parquet_table_names_clients_too(scan, traffic):
    arrow = pytest.importorskip("pyarrow")
    columns = {"file": [f"{row}.png" for row in range(2, 150, 3)], "user": [7] * 49 + [None]}
    pytest.importorskip("pyarrow.parquet").write_table(arrow.table(columns), "table.parquet")

    rows = parse(scan("table.parquet", "--monitor", "--client-column", "user")[1])
    assert [(row["client"], row["probing"]) for row in rows[-2:]] == [("7", "true"), ("", "false")]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.parquet"])
def test_a_resumed_scan_gives_the_same_marks(scan, name):
    options = ["--monitor", "--client-column", "account id", "--out", name]
    scan("table.csv", *options)
    whole = load(name)

    lines = Path("table.csv").read_text().splitlines()
    Path("start.csv").write_text("\n".join(lines[:100]))
    scan("start.csv", *options)

    Path("other.csv").write_text("\n".join(lines).replace("alice", "bob"))
    for arguments, cause in (
        (["other.csv", *options], "or its row has changed"),
        (["table.csv", "--out", name], "other options"),
    ):
        status, _, error = scan(*arguments, "--resume")
        assert status == 2 and cause in error

    assert "kept 99 earlier rows" in scan("table.csv", *options, "--resume")[2]
    assert marks(load(name)) == marks(whole)


def test_every_frame_of_a_long_file_is_seen(scan, digits, probes):
    np.save("probes.npy", probes[:-1])
    first, *others = [Image.fromarray(x[..., 0]) for x in [*digits[0][:40], probes[-1]]]
    first.save("long.tiff", save_all=True, append_images=others)

    scan("probes.npy", "long.tiff", "--monitor", "--out", "out.jsonl")
    assert json.loads(Path("out.jsonl").read_text().splitlines()[-1])["probing"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["table.csv"], "add --monitor"),
        (["0.png", "--monitor"], "needs a table"),
        (["0.png", "table.csv", "--monitor"], "no column 'who'"),
    ],
)
def test_a_client_column_that_cannot_be_read(scan, arguments, cause):
    status, out, error = scan(*arguments, "--client-column", "who")
    assert (status, out) == (2, "") and cause in error
