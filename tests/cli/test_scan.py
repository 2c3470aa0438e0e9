import csv
import io
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import depthguard as dg
from depthguard.api.guard import fitted
from depthguard.detectors.registry import DETECTORS
from depthguard.scan import output, run, scoring
from depthguard.scan.listing import list_inputs

COLUMNS = ["input", "label", "score", "p_value", "flagged", "error"]
DISPUTE = ["disputed", "second_label"]
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "=seven", "eight, 8", "nine"]


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch, digits):
    """A working folder with 40 digits as an array, and the first 6 as files."""
    monkeypatch.chdir(tmp_path)
    x = digits[0][1000:1040]
    np.savez_compressed("digits.npz", x=x)
    Path("folder").mkdir()
    for i, image in enumerate(x[:6]):
        Image.fromarray(image[..., 0]).save(f"folder/{i}.png")
    Path("names.txt").write_text("\n".join(NAMES))
    return x


@pytest.fixture
def scan(cli, digit_guard_file):
    return lambda *arguments: cli("scan", digit_guard_file, *arguments)


def parse(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def load(name):
    if name.endswith(".parquet"):
        return pytest.importorskip("pyarrow.parquet").read_table(name).to_pylist()
    text = Path(name).read_bytes().decode()
    return parse(text) if name.endswith(".csv") else [json.loads(line) for line in text.splitlines()]


def column(rows, name, kind=str):
    return [kind(row[name]) for row in rows]


def assert_same(rows, others):
    assert column(rows, "input") == column(others, "input")
    assert column(rows, "error") == column(others, "error")
    scores = ([float(row["score"] or 0) for row in part] for part in (rows, others))
    assert next(scores) == pytest.approx(next(scores), abs=1e-3)


def test_rows_are_the_librarys_verdicts_in_input_order(scan, digit_guard, inputs):
    status, out, _ = scan("folder/5.png", "digits.npz", "folder", "--fpr", 0.5)
    rows, wanted = parse(out), digit_guard.check(np.concatenate([inputs[5:6], inputs, inputs[:6]]), fpr=0.5)
    assert (status, list(rows[0])) == (0, COLUMNS + DISPUTE)
    names = ["folder/5.png", *(f"digits.npz[{i}]" for i in range(40)), *(f"folder/{i}.png" for i in range(6))]
    assert column(rows, "input") == names
    assert column(rows, "label", int) == wanted.label.tolist()
    assert column(rows, "score", np.float32) == wanted.score.tolist()
    assert column(rows, "p_value", float) == wanted.p_value.tolist()
    assert column(rows, "flagged") == ["true" if flagged else "false" for flagged in wanted.flagged]
    assert set(column(rows, "error")) == {""}


def test_tables_and_published_files_are_inputs(scan, inputs):
    Path("folder/list.csv").write_text("File;Label\n3.png;whatever\n1.png;\n")
    Path("t10k-images-idx3-ubyte").write_bytes(
        np.array([2051, 4, 28, 28], ">u4").tobytes() + inputs[:4].tobytes()
    )
    scores = column(parse(scan("t10k-images-idx3-ubyte", "folder/list.csv")[1]), "score", float)
    assert scores[4:] == pytest.approx([scores[3], scores[1]], abs=1e-4)


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_typed_formats(scan, name):
    Path("folder/6.png").touch()
    assert scan("folder", "--out", name, "--classes", "names.txt")[0] == 1
    *rows, failed = load(name)
    assert list(failed) == [*COLUMNS, "class_name", *DISPUTE, "second_class_name"]
    assert [type(value) for value in rows[0].values()] == [
        str,
        int,
        float,
        float,
        bool,
        type(None),
        str,
        bool,
        int,
        str,
    ]
    assert column(rows, "class_name") == [NAMES[row["label"]] for row in rows]
    assert [key for key, value in failed.items() if value is not None] == ["input", "error"]


def test_csv_has_eight_columns_unless_more_are_asked_for(scan):
    assert list(parse(scan("folder", "--classes", "names.txt")[1])[0]) == COLUMNS + DISPUTE
    rows = parse(scan("digits.npz", "--classes", "names.txt", "--names")[1])
    assert {7, 8} <= set(column(rows, "label", int))
    assert column(rows, "class_name") == [NAMES[int(row["label"])].replace("=", "'=") for row in rows]


def test_explain_adds_each_signal_and_the_largest(scan, monkeypatch):
    def explained(self, classifier, x):
        scored = self.score(classifier, x)
        label = scored.logits.argmax(1)
        return replace(scored, signals={"a": label - 4.5, "b": 4.5 - label})

    monkeypatch.setattr(DETECTORS["hamper"], "explain", explained)
    failed, *rows = parse(scan("missing.png", "digits.npz", "--explain")[1])
    assert list(failed) == [*COLUMNS, "driver", "signal_a", "signal_b", *DISPUTE]
    assert column(rows, "driver") == ["a" if label > 4 else "b" for label in column(rows, "label", int)]
    assert column(rows, "signal_a", float) == [label - 4.5 for label in column(rows, "label", int)]


def test_bad_inputs_fail_alone_and_strays_are_counted(scan, inputs):
    x = inputs[:4].transpose(0, 3, 1, 2) / 255
    x[0, 0, 0, 0], x[2] = np.nan, x[2] * 255
    np.save("floats.npy", x)
    np.save("wrong.npy", inputs[:, :9])
    Path("folder/1.png").write_bytes(Path("folder/1.png").read_bytes()[:90])
    for name in ("2.png", "9.HEIC", ".DS_Store", "Thumbs.db"):
        Path("folder", name).write_bytes(b"" if name == "2.png" else b"something")
    status, out, err = scan("floats.npy", "missing.png", "wrong.npy", "folder")
    rows = parse(out)
    causes = [
        "NaN",
        "",
        "0–255",
        "",
        "not exist",
        "wrong size",
        "",
        "truncated",
        "empty",
        "",
        "",
        "",
        "format",
    ]
    for row, cause in zip(rows, causes, strict=True):
        assert cause in row["error"]
        assert bool(row["error"]) == bool(cause) == (row["flagged"] == row["score"] == "")
    assert float(rows[3]["score"]) == pytest.approx(float(rows[9]["score"]), abs=1e-4)
    assert status == 1
    assert "2 stray files" in err


def test_an_archive_that_breaks_midway_still_gives_a_row_for_each_image(scan):
    np.savez("broken.npz", x=np.zeros((40, 28, 28, 1), np.uint8))
    content = bytearray(Path("broken.npz").read_bytes())
    content[20_000] = 1
    Path("broken.npz").write_bytes(content)
    status, out, _ = scan("broken.npz", "folder")
    assert (status, ["CRC" in row["error"] for row in parse(out)]) == (1, [True] * 40 + [False] * 6)


def test_awkward_names_stay_text_and_still_open(scan):
    names = ["=1+1.png", "+a.png", "@a.png", "-a.png", " =a.png", 'a;=b,"c"\r\n.png', "é ü.PNG"]
    for name in [*names, os.fsdecode(b"folder/\xff.png")]:
        shutil.copy("folder/0.png", name)
    assert scan("--out", "out.csv", "--", *names, "folder")[0] == 0
    written = column(load("out.csv"), "input")
    assert written[:7] == [f"./{name}" for name in names[:5]] + names[5:]
    assert written[-1] == "folder/\\xff.png"
    whole = Path("out.csv").read_bytes()
    Path("out.csv").write_bytes(whole[: whole.index(b"\r\n") + 2])
    assert "kept 5 earlier rows" in scan("--out", "out.csv", "--resume", "--", *names, "folder")[2]
    assert column(load("out.csv"), "input") == written


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.png"], "does not exist"),
        (["empty"], "no images"),
        (["folder", "--fpr", 1e-6], "too few calibration images"),
        (["folder", "--fpr", 5], "not a rate"),
        (["folder", "--names"], "--classes"),
        (["folder", "--resume"], "was edited or written with other options"),
        (["out.csv"], "also an input"),
        (["link.csv"], "also an input"),
    ],
)
def test_a_scan_that_cannot_run_leaves_the_output_alone(scan, arguments, cause):
    Path("empty").mkdir()
    earlier = "input,label,score,p_value,flagged,error,edited\n"
    Path("out.csv").write_text(earlier)
    os.link("out.csv", "link.csv")
    status, _, err = scan(*arguments, "--out", "out.csv")
    assert (status, err.count("\n"), Path("out.csv").read_text()) == (2, 1, earlier)
    assert cause in err


def test_options_that_make_no_sense(scan):
    assert ".jsonl" in scan("folder", "--out", "folder/0.png")[2]
    assert "give --out" in scan("folder", "--resume")[2]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_resuming_from_any_cut(scan, name):
    arguments = ["missing.png", "folder", "digits.npz", "--out", name, "--resume"]
    assert scan(*arguments)[0] == 1
    rows, whole = load(name), Path(name).read_bytes()
    line_end = whole.index(b"\n", len(whole) // 2)
    for cut in (0, 5, whole.index(b"\n") + 1, line_end - 4, line_end, line_end + 1, len(whole)):
        Path(name).write_bytes(whole[:cut])
        assert scan(*arguments)[0] == 1
        assert_same(load(name), rows)
        assert Path(name).read_bytes().startswith(whole[: whole.rfind(b"\n", 0, cut) + 1])


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.parquet"])
def test_an_interrupted_scan_keeps_its_rows(scan, name, monkeypatch):
    scan("digits.npz", "--out", name)
    rows, scan_items, given = load(name), scoring.scan_items, []

    def stopping(guard, items, explain):
        for row in scan_items(guard, items):
            given.append(row.input)
            if len(given) == 26:
                raise KeyboardInterrupt
            yield row

    with monkeypatch.context() as patch:
        patch.setattr(run, "scan_items", stopping)
        assert scan("digits.npz", "--out", name)[0] == 130
        assert load(name) == rows[:25]
        assert scan("digits.npz", "--out", name, "--resume")[0] == 0
    assert given[26:] == column(rows[25:], "input")
    assert_same(load(name), rows)


def test_resuming_something_else_is_refused(scan, cli, lenet, digits, inputs):
    scan("folder", "digits.npz", "--out", "out.csv")
    cut = Path("out.csv").read_bytes()[:-200]
    Path("out.csv").write_bytes(cut)
    resume = ["--out", "out.csv", "--resume"]
    dg.Guard(lenet, "hamper:halfspaces=50").fit(digits[0][:300]).save("other.safetensors")
    attempts = [
        ("another guard", cli("scan", "other.safetensors", "folder", "digits.npz", *resume)),
        ("another rate", scan("folder", "digits.npz", "--fpr", 0.5, *resume)),
        ("other inputs", scan("digits.npz", "folder", *resume)),
        ("other inputs", scan("folder", *resume)),
        ("other options", scan("folder", "digits.npz", "--classes", "names.txt", "--names", *resume)),
    ]
    Image.fromarray(255 - inputs[4, ..., 0]).save("folder/4.png")
    attempts.append(("folder/4.png or its row has changed", scan("folder", "digits.npz", *resume)))
    for cause, (status, _, err) in attempts:
        assert status == 2
        assert cause in err
    assert Path("out.csv").read_bytes() == cut


@pytest.mark.parametrize(
    ("arguments", "address"),
    [
        (["folder", "--ray"], None),
        (["--ray", "folder"], None),
        (["folder", "--ray", "--no-names"], None),
        (["folder", "--ray", "auto"], "auto"),
        (["--ray", "ray://head:10001", "folder"], "ray://head:10001"),
    ],
)
def test_ray_gets_what_can_be_sent_to_a_worker(scan, monkeypatch, arguments, address):
    def scan_rows(load_guard, items, given, explain, gpu):
        addresses.append(given)
        load_guard, items = pickle.loads(pickle.dumps((load_guard, list(items))))
        return scoring.scan_items(load_guard(), items, explain)

    addresses = []
    monkeypatch.setitem(sys.modules, "depthguard.scan.cluster", SimpleNamespace(scan_rows=scan_rows))
    assert scan("--fpr", 0.5, *arguments) == scan("--fpr", 0.5, "folder")
    assert addresses == [address]


def test_items_are_taken_only_as_rows_are(digit_guard):
    item = next(iter(list_inputs(["digits.npz"], fitted(digit_guard).classifier.preprocessing)))
    items = iter([item] * 100_000)
    assert next(scoring.scan_items(digit_guard, items)).error is None
    assert len(list(items)) > 98_000


def test_a_per_class_guard_resumes(cli, lenet, digits):
    dg.Guard(lenet, "softmax", 0.2, per_class=True).fit(digits[0][:600]).save("guard.safetensors")
    arguments = ["scan", "guard.safetensors", "digits.npz", "--out", "out.csv", "--resume"]
    assert cli(*arguments)[0] == 0
    assert "kept 40 earlier rows" in cli(*arguments)[2]


def test_the_witnesss_weights_are_not_overwritten(scan):
    Path("weights.csv").write_text("weights")
    assert "also an input" in scan("folder", "--witness-weights", "weights.csv", "--out", "weights.csv")[2]


def test_a_file_gets_the_verdict_of_its_worst_reading(scan, digit_guard, inputs):
    noise = np.random.default_rng(0).integers(0, 256, (28, 28), np.uint8)
    frames = [Image.fromarray(image) for image in (*inputs[:20, ..., 0], noise, inputs[0, ..., 0])]
    frames[0].save("long.png", save_all=True, append_images=frames[1:])
    Path("cut.png").write_bytes(Path("long.png").read_bytes()[:-400])
    Image.fromarray(np.dstack([inputs[1], noise])).save("veiled.png")

    on_black = inputs[1, ..., 0] * (noise / 255)
    flattened = np.rint([on_black, on_black + 255 - noise]).astype(np.uint8)
    hidden = [np.stack(frames), inputs[3:4], np.concatenate([inputs[1:2, ..., 0], flattened])]
    wanted = [digit_guard.check(images) for images in hidden]

    names = ["long.png", "folder/3.png", "veiled.png"]
    *rows, cut = parse(scan(*names, "cut.png")[1])
    checked = digit_guard.check(names)
    for scores in (column(rows, "score", float), checked.score):
        assert scores == pytest.approx([verdicts.score.max() for verdicts in wanted], abs=1e-3)
    for labels in (column(rows, "label", int), checked.label.tolist()):
        assert labels == [verdicts.label[0] for verdicts in wanted]
    assert checked.flagged[0]
    assert "truncated" in cut["error"]


def test_parquet_rows_fail_alone(scan):
    arrow = pytest.importorskip("pyarrow")
    cells = [{"bytes": content, "path": None} for content in (b"?", Path("folder/2.png").read_bytes())]
    cells.append({"bytes": None, "path": "folder/2.png"})
    pytest.importorskip("pyarrow.parquet").write_table(arrow.table({"image": cells}), "in.parquet")

    failed, *rows = parse(scan("in.parquet", "folder/2.png")[1])
    assert (failed["input"], "not an image" in failed["error"]) == ("in.parquet[0]", True)
    assert column(rows, "score", float) == pytest.approx([float(rows[2]["score"])] * 3, abs=1e-4)


@pytest.mark.parametrize("change", ["rewritten", "damaged", "swapped", "touched"])
def test_resuming_notices_a_change_from_before_the_last_row(scan, inputs, change):
    shutil.copytree("folder", "other")
    Image.fromarray(255 - inputs[4, ..., 0]).save("other/4.png")
    scan("folder", "--out", "out.csv")

    if change == "swapped":
        Path("folder").rename("old")
        Path("other").rename("folder")
    else:
        contents = {"rewritten": "other/4.png", "damaged": "names.txt", "touched": "folder/4.png"}
        Path("folder/4.png").write_bytes(Path(contents[change]).read_bytes())
    Path("out.csv").touch()

    status, _, err = scan("folder", "--out", "out.csv", "--resume")
    assert (status, "folder/4.png" in err and "changed" in err) == (
        (0, False) if change == "touched" else (2, True)
    )


def test_resuming_scores_no_row_again(scan, monkeypatch):
    scan("digits.npz", "folder", "--out", "out.csv")
    monkeypatch.setattr(scoring, "check", None)

    assert scan("digits.npz", "folder", "--out", "out.csv", "--resume")[0] == 0


def test_two_scans_do_not_share_an_output(scan):
    Path("out.csv").write_text("input,label,")
    Path("link.csv").symlink_to("out.csv")
    with output.locked(Path("out.csv")):
        status, _, err = scan("folder", "--out", "link.csv")
    assert (status, "another scan" in err, Path("out.csv").read_text()) == (2, True, "input,label,")
    assert scan("folder", "--out", "link.csv")[0] == 0


def test_sigterm_keeps_a_parquet_output(scan, monkeypatch):
    def terminated(guard, items, explain):
        yield from scoring.scan_items(guard, list(items)[:5])
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(run, "scan_items", terminated)
    earlier = signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray's tests leave a handler
    status = scan("digits.npz", "--out", "out.parquet")[0]
    assert signal.signal(signal.SIGTERM, earlier) == signal.SIG_DFL
    assert (status, len(load("out.parquet"))) == (143, 5)


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_full_disk_gets_one_line(scan, name):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        status, _, err = scan("digits.npz", "--out", name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert (status, err.count("\n"), "disk is full" in err) == (2, 1, True)
    assert scan("digits.npz", "--out", name, "--resume")[0] == 0
    assert len(load(name)) == 40


def test_a_closed_pipe_ends_quietly(digit_guard_file):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "depthguard", "scan", digit_guard_file, "folder"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
