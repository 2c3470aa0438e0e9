"""A guard learns from a reviewer's marks."""

import numpy as np
import pytest
import torch
from PIL import Image

import depthguard as dg
from depthguard.api.guard import fitted
from depthguard.guard.feedback import open_feedback

DETECTOR = "fusion:effort=quick,signals=confidence+texture+views"


def stamped(images):
    """An honest edit that looks like a sticker."""
    images = images.copy()
    images[:, 1:6, 1:12] = np.random.default_rng(0).integers(0, 256, (5, 11, 1))

    return images


def written(folder, name, images):
    for number, image in enumerate(images):
        Image.fromarray(image[..., 0]).save(folder / f"{name} é{number}.png")

    return [f"{name} é{number}.png" for number in range(len(images))]


def table(folder, rows):
    (folder / "marks.csv").write_text("file,verdict\n" + "".join(f"{file},{mark}\n" for file, mark in rows))
    return folder / "marks.csv"


@pytest.fixture(scope="module")
def turned(lenet, digits):
    made = dg.attack(lenet, digits[0][1000:1200], "flow:shift=1.5,steps=20")
    return made.x[made.success]


@pytest.fixture(scope="module")
def marks(digits, turned, tmp_path_factory):
    folder = tmp_path_factory.mktemp("marks")
    rows = [(file, "honest") for file in written(folder, "stamp", stamped(digits[0][900:930]))]
    rows += [(file, "attack") for file in written(folder, "flow", turned[:30])]

    return table(folder, rows)


def test_marks_teach_both_ways_and_never_calibrate(lenet, digits, turned, marks, tmp_path):
    def fit(**options):
        guard = dg.Guard(lenet, DETECTOR)
        return guard.fit(digits[0][:800], without=["flow", "spatial"], cache=tmp_path, **options)

    before, after = fit(), fit(feedback=marks)
    stamps = stamped(digits[0][1200:1500])

    assert before.check(stamps).flagged.mean() > 0.2 and after.check(stamps).flagged.mean() < 0.1
    assert after.check(turned[30:]).flagged.mean() > before.check(turned[30:]).flagged.mean()
    assert 0.02 < after.check(digits[0][1200:]).flagged.mean() < 0.09

    ids = fitted(after).record.images
    assert torch.equal(ids["calibration"], fitted(before).record.images["calibration"])
    assert not torch.isin(ids["feedback"], ids["calibration"]).any() and len(ids["feedback"]) > 50

    _, was_flagged, is_flagged = fitted(after).detector.feedback.counts["marked honest"]
    assert is_flagged < was_flagged
    assert any("marked honest, each held out" in line for line in fitted(after).detector.summary())

    after.save(tmp_path / "guard")
    assert dg.Guard.load(tmp_path / "guard", lenet).describe() == after.describe()


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n").replace(",", ";"),
        lambda text: (
            text.replace("honest", " Honest ").replace("attack", "ATTACK").replace("verdict", "Verdict")
        ),
        lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]),
        lambda text: text.replace("\n", ",,\n,,,\n") + "unseen.png,\n" + text.splitlines()[1],
    ],
)
def test_a_table_from_a_spreadsheet_gives_the_same_feedback(digit_guard, marks, edit):
    marks.with_name("saved.csv").write_bytes(edit(marks.read_text()).encode())
    classifier = fitted(digit_guard).classifier
    plain, saved = (open_feedback([path], classifier) for path in (marks, marks.with_name("saved.csv")))

    assert torch.equal(plain.attacks.load(), saved.attacks.load()) and len(plain.attacks) == 30
    assert torch.equal(plain.honest.load(), saved.honest.load()) and len(plain.honest) == 30


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([("a é0.png", "honest"), ("gone.png", "attack")], "line 3: the file .*gone.png does not exist"),
        ([("a é0.png", "maybe")], "line 2: 'maybe' is no verdict"),
        ([("a é0.png", "honest"), ("a é0.png", "attack")], "line 2 and .*line 3 give one image two verdicts"),
        (
            [("a é0.png", "honest"), ("copy é0.png", "attack")],
            "line 2 and .*line 3 give one image two verdicts",
        ),
        ([("a é0.png", "honest"), ("broken.png", "attack")], "line 3: cannot read"),
        ([("several.npy", "attack")], "line 2: .* holds several images"),
        ([("a é0.png", "")], "holds no mark"),
    ],
)
def test_a_bad_mark_is_named_with_its_line(lenet, digits, rows, cause, tmp_path):
    for name in ("a", "copy"):
        written(tmp_path, name, digits[0][900:901])
    (tmp_path / "broken.png").write_text("no image")
    np.save(tmp_path / "several.npy", digits[0][:3])

    with pytest.raises(dg.DepthguardError, match=cause):
        dg.Guard(lenet).fit(digits[0][:100], feedback=table(tmp_path, rows))


def test_marks_on_the_holdout_neither_bias_nor_enter_the_calibration(lenet, digits, tmp_path):
    files = written(tmp_path, "own", digits[0][:40])
    marks = table(tmp_path, [(file, "honest" if number else "attack") for number, file in enumerate(files)])

    with pytest.warns(dg.DepthguardWarning) as caught:
        guard = dg.Guard(lenet, "fusion:effort=quick,signals=confidence").fit(digits[0][:100], feedback=marks)
    ids = fitted(guard).record.images

    assert all(any(text in str(item.message) for item in caught) for text in ("1 holdout", "not learnt from"))
    assert not torch.isin(ids["feedback"], ids["calibration"]).any()
    assert sum(len(ids[part]) for part in ("reference", "fitting", "calibration")) == 99


def test_marks_are_no_attacks_and_only_fusion_takes_them(lenet, digits, marks):
    with pytest.raises(dg.DepthguardError, match="--feedback"):
        dg.Guard(lenet, "nss").fit(digits[0][:100], adversarial=marks)
    with pytest.raises(dg.DepthguardError, match="hamper cannot learn from marks"):
        dg.Guard(lenet, "hamper").fit(digits[0][:100], feedback=marks)
