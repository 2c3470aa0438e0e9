"""How `uploads` leaves families out. The fits on photographs are too long for a test."""

from argparse import Namespace

from benchmarks import uploads
from depthguard.evaluation.metrics import share


def test_each_family_meets_one_guard_which_was_fitted_without_it(monkeypatch, tmp_path):
    met = []

    def left_out(service, without, tested, *_):
        met.extend((family, specs, family in without) for family, specs in tested.items())
        families = {family: share(len(without), 10) for family in tested}
        return {"families": families, "false_alarms": share(len(without), 100)}

    monkeypatch.setattr(uploads, "left_out", left_out)
    results = {"attacks": {family: {"family": family, "spec": f"{family}:"} for family in uploads.FAMILIES}}
    options = Namespace(device="cpu", out=tmp_path, jobs=1)

    column = uploads.left_out_column("crop", results, (), options)

    assert sorted(met) == [(family, [f"{family}:"], True) for family in sorted(uploads.FAMILIES)]
    assert {family: caught["count"] for family, caught in column["families"].items()} == {
        "iterated": 7,
        "minimal": 7,
        "transfer": 7,
        "smooth": 1,
        "flow": 2,
        "colour": 1,
        "patch": 2,
    }
    assert (column["false_alarms"]["count"], column["false_alarms"]["of"]) == (13, 500)
