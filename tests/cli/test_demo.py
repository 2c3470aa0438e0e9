import json
import shlex
from functools import partial

from PIL import Image

from depthguard.cli import demo_digits
from depthguard.evaluation import evaluate


def test_the_demo_ends_with_a_report_and_a_command_that_works(cli, all_digits, tmp_path, monkeypatch):
    """The real steps, on fewer digits and attacks."""
    parts = [
        tuple(array[rows] for array in all_digits) for rows in (slice(500), slice(500, 620), slice(700, 740))
    ]
    monkeypatch.setattr(demo_digits, "digits", lambda: parts)
    short = partial(evaluate.evaluate, suite="none", attacks="fgsm:eps=0.25", adaptive=False)
    monkeypatch.setattr(evaluate, "evaluate", short)
    monkeypatch.chdir(tmp_path)
    status, printed, _ = cli("demo")
    out = tmp_path / "demo-output"
    assert status == 0
    assert json.loads((out / "results.json").read_text())["model"]["accuracy"] > 0.7
    assert "Stops" in printed
    assert "Stops" in (out / "report.html").read_text("utf-8")
    with Image.open(out / "examples.png") as picture:
        assert picture.width > picture.height > 300
    assert cli(*shlex.split(printed.partition("Next, try: depthguard")[2]))[0] == 0
    assert len((out / "scan.csv").read_text().splitlines()) == 41


def test_the_demos_splits_share_no_digit(all_digits):
    parts = [{image.tobytes() for image in x} for x, _ in demo_digits.digits()]
    assert len(set.union(*parts)) == sum(map(len, parts)) == len(all_digits[0])
