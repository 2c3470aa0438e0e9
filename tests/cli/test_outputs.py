"""No command loses a file, or leaves one that others can read."""

import os
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import pytest

import depthguard as dg

ATTACK = ("attack", "--against", "guard", "--data", "data.npz", "--attack", "fgsm", "--out")
EVALUATE = ("evaluate", "guard", "--data", "data.npz", "--suite", "none", "--attack", "fgsm", "--no-adaptive")
# Each command up to its output, that output, and the files that it writes.
COMMANDS = {
    "fit": (("fit", "--like", "guard", "--data", "data.npz", "--out"), "new", ["new"]),
    "calibrate": (("calibrate", "guard", "--data", "data.npz", "--force", "--out"), "new", ["new"]),
    "attack": (ATTACK, "a.npz", ["a.npz"]),
    **{
        kind: (("scan", "guard", "data.npz", "--out"), f"a.{kind}", [f"a.{kind}"])
        for kind in ("csv", "jsonl", "parquet")
    },
    "export": (("export", "guard", "--out"), "a.onnx", ["a.onnx"]),
    "review": (("review", "rows.csv", "--out"), "out", ["out/index.html"]),
    "evaluate": ((*EVALUATE, "--out"), "out", ["out/results.json", "out/scores.npz", "out/report.html"]),
}

pytestmark = [
    pytest.mark.filterwarnings("ignore::depthguard.DepthguardWarning"),
    pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes"),
]


@pytest.fixture(autouse=True)
def here(cli, lenet_weights, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(lenet_weights, "weights.pt")
    np.savez("data.npz", x=digits[0][400:460], y=digits[1][400:460])
    dg.Guard(dg.load_classifier("zoo:lenet5", "weights.pt"), "softmax").fit(digits[0][:400]).save("guard")
    cli("scan", "guard", "data.npz", "--out", "rows.csv")

    umask = os.umask(0o022)
    yield
    os.umask(umask)


def foreign(name):
    """A user's own file in the format that the name suggests."""
    if name.endswith(".parquet"):
        pytest.importorskip("pandas").DataFrame({"input": [1]}).to_parquet(name)
    elif name.endswith(".npz"):
        shutil.copy("data.npz", name)
    elif "." in name:
        Path(name).write_text({"csv": "input,label,price\n"}.get(name[-3:], '{"input": 1}\n'))
    else:
        shutil.copy("weights.pt", name)


@pytest.mark.parametrize("name", COMMANDS)
def test_an_output_is_private_and_replaces_only_its_own_kind(cli, name):
    command, out, files = COMMANDS[name]
    for _ in range(2):
        assert cli(*command, out)[0] == 0
        assert [stat.S_IMODE(Path(file).stat().st_mode) for file in files] == [0o600] * len(files)

    for file in map(Path, files):
        foreign(str(file))
        before = file.read_bytes()

        status, _, error = cli(*command, out)
        assert status == 2 and "exists, and is not" in error and file.read_bytes() == before
        file.unlink()


@pytest.mark.parametrize("name", ["fit", "attack", "export"])
@pytest.mark.parametrize("given", ["weights.pt", "guard", "data.npz"])
def test_no_input_is_replaced_under_any_name(cli, name, given):
    before = Path(given).read_bytes()
    Path("link").symlink_to(given)

    assert cli(*COMMANDS[name][0], "link")[0] == 2 and Path(given).read_bytes() == before


def test_the_demo_keeps_out_of_a_folder_in_use(cli):
    status, _, error = cli("demo", "--out", ".")
    assert status == 2 and "new folder" in error


def test_a_renewed_guard_keeps_its_owner_and_mode(cli, digits):
    np.save("fresh.npy", digits[0][500:900])
    Path("guard").chmod(0o640)
    if os.geteuid() == 0:
        os.chown("guard", 1234, 5678)
    before = Path("guard").stat()

    assert cli("calibrate", "guard", "--data", "fresh.npy")[0] == 0

    after = Path("guard").stat()
    assert after.st_ino != before.st_ino
    assert (after.st_uid, after.st_gid, after.st_mode) == (before.st_uid, before.st_gid, before.st_mode)


@pytest.mark.parametrize(("batch", "cause"), [("small", "far fewer"), ("passed", "flags none")])
def test_a_batch_that_would_spoil_the_guard_is_refused(cli, digits, batch, cause):
    guard = dg.Guard.load("guard")
    fresh = digits[0][500:900]
    np.save("fresh.npy", fresh[:25] if batch == "small" else fresh[~guard.check(fresh).flagged])
    before = Path("guard").read_bytes()

    for out in ((), ("--out", "new")):
        status, _, error = cli("calibrate", "guard", "--data", "fresh.npy", *out)
        assert status == 1 and cause in error
    assert Path("guard").read_bytes() == before and not Path("new").exists()

    threshold = guard.threshold
    with pytest.raises(dg.DepthguardError, match=cause):
        guard.calibrate("fresh.npy")
    assert guard.threshold == threshold != guard.calibrate("fresh.npy", force=True).threshold
