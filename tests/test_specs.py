import math
from typing import Literal

import pytest

from depthguard import DepthguardError, specs


def method(
    problem,
    *,
    eps: specs.Positive | None = None,
    norm: specs.Norm = math.inf,
    steps: specs.Count = 10,
    layers: specs.Names = (),
    random_start: bool = False,
    fill: Literal["black", "edge"] = "black",
):
    pass


def read(spec):
    return specs.bind(*specs.split(spec), method)


@pytest.mark.parametrize(
    ("spec", "changed"),
    [
        ("pgd", {}),
        ("pgd:", {}),
        ("pgd:norm=2,eps=8/255,steps=20", {"norm": 2, "eps": 8 / 255, "steps": 20}),
        (" PGD: Norm = L1 , eps=1e-2, ", {"norm": 1, "eps": 0.01}),
        ("pgd:norm=Linf,random-start=Yes,fill=EDGE", {"random_start": True, "fill": "edge"}),
        ("pgd:layers=Block.0+pool + pool", {"layers": ("Block.0", "pool")}),
    ],
)
def test_specs_as_people_type_them(spec, changed):
    assert specs.split(spec)[0] == "pgd"
    assert read(spec) == method.__kwdefaults__ | changed


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("pgd:epsilon=1", "no option 'epsilon': its options are eps, norm"),
        ("pgd:problem=1", "no option 'problem'"),
        ("pgd:eps", "key=value"),
        ("pgd:eps=0,5", "key=value"),
        ("pgd:eps=1,eps=2", "twice"),
        *[(f"pgd:eps={text}", "above 0") for text in ("0", "-1", "1/0", "nan", "inf", "1/2/3", "2**3")],
        ("pgd:steps=2.5", "whole number"),
        ("pgd:norm=3", "1, 2 or inf"),
        ("pgd:random_start=maybe", "true or false"),
        ("pgd:fill=white", "one of black, edge"),
        ("pgd:layers=a++b", r"joined by \+"),
        (None, "a spec is text"),
    ],
)
def test_a_bad_spec_says_what_is_expected(spec, cause):
    with pytest.raises(DepthguardError, match=cause):
        read(spec)


def test_a_required_option_is_asked_for():
    def transfer(*, model: str):
        pass

    assert specs.bind(*specs.split("transfer:model=zoo:Net"), transfer) == {"model": "zoo:Net"}
    with pytest.raises(DepthguardError, match="write transfer:model="):
        specs.bind("transfer", {}, transfer)
