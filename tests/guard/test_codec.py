"""The schema and the codec: what can be stored, and that names in the code are not names in the file."""

import json
import sys
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Literal, get_args, get_type_hints

import numpy as np
import pytest
import torch
from torch import Tensor

import depthguard as dg
from depthguard.api.guard import fitted
from depthguard.detectors.registry import DETECTORS
from depthguard.guard.file.codec import InvalidValue, UnknownPart, pack, unpack
from depthguard.guard.file.schema import SCHEMA, keys, tagged
from depthguard.guard.file.stored import save_guard
from depthguard.guard.fitted import Record


class Shape:
    pass


@dataclass
class Circle(Shape):
    radius: float


@dataclass
class Square(Shape):
    side: float


def round_trip(annotation, value):
    tensors = {}
    text = json.dumps(pack(value, "top", tensors))
    return unpack(annotation, json.loads(text), "top", tensors)


def stored_classes(annotation):
    if isinstance(annotation, type) and is_dataclass(annotation):
        yield annotation
        hints = get_type_hints(annotation)
        inner = [hints[field.name] for field in fields(annotation) if field.compare]
    else:
        inner = get_args(annotation)

    for each in inner:
        yield from stored_classes(each)


def test_the_schema_has_every_field_of_every_built_in_class():
    built_in = [kind for kind in DETECTORS.values() if kind.__module__.startswith("depthguard.")]

    for root in (Record, *built_in, *SCHEMA):
        for kind in stored_classes(root):
            assert kind in SCHEMA, f"add {kind.__name__} to guard/file/schema.py"
            stored = [field.name for field in fields(kind) if field.init and field.compare]
            if kind.__name__ == "Outputs":
                stored.remove("classes")  # the model's facts hold them
            if kind.__name__ in ("HfProcessor", "TimmTransform"):
                stored.append("patterns")  # stored, though two resizes are equal whatever it holds
            assert sorted(SCHEMA[kind].fields.values()) == sorted(stored)


def test_a_renamed_field_of_a_renamed_class_reads_and_writes_the_same_file(monkeypatch):
    @dataclass
    class Disc:
        size: float

    monkeypatch.setitem(SCHEMA, Circle, keys("radius"))
    monkeypatch.setitem(SCHEMA, Disc, keys(radius="size"))

    assert pack(Circle(2.0), "top", {}) == pack(Disc(2.0), "top", {}) == {"radius": 2.0}
    assert unpack(Disc, {"radius": 2.0}, "top", {}) == Disc(2.0)


@pytest.mark.parametrize("annotation", [Shape, Circle | Square, Shape | None])
def test_a_tag_chooses_among_the_classes_that_a_place_allows(monkeypatch, annotation):
    monkeypatch.setitem(SCHEMA, Circle, tagged("round", keys("radius")))
    monkeypatch.setitem(SCHEMA, Square, tagged("boxy", keys("side")))
    shapes = [Square(1.0), Circle(2.0)]

    assert pack(shapes, "top", {}) == [{"@type": "boxy", "side": 1.0}, {"@type": "round", "radius": 2.0}]
    assert round_trip(list[annotation], shapes) == shapes

    for tag in ("this.Zen", "Circle", None, []):
        with pytest.raises(UnknownPart):
            unpack(annotation, {"@type": tag, "radius": 1}, "top", {})
    assert "this" not in sys.modules


def test_a_plug_ins_classes_need_no_schema():
    @dataclass
    class Outside:
        weights: dict[str, Tensor]
        shapes: tuple[Circle | Square, ...]
        mode: Literal["a", "b"]
        scale: float
        notes: dict[str, Any]
        added_later: list[int] = field(default_factory=list)

    value = Outside({"w": torch.ones(1)}, (Circle(1), Square(2)), "b", np.float32(0.5), {"any": [1, "x"]})
    assert round_trip(Outside, value) == value

    tensors = {}
    older = pack(value, "top", tensors)
    del older["added_later"]
    assert unpack(Outside, older, "top", tensors) == value

    with pytest.raises(InvalidValue, match="top/mode cannot be"):
        round_trip(Outside, replace(value, mode="c"))


@pytest.mark.parametrize(
    ("annotation", "value", "cause"),
    [
        (np.ndarray, np.ones(2), "detector/state is a ndarray"),
        (dict[int, float], {1: 2.0}, "keys that are not text"),
        (int, 0.5, "detector/state cannot be 0.5"),
        (Any, torch.ones(2), "annotation"),
        (Shape, Circle(1.0), "Circle"),
    ],
)
def test_a_detector_that_would_not_open_again_is_not_saved(digit_guard, tmp_path, annotation, value, cause):
    @dataclass
    class Outside:
        state: annotation

    with pytest.raises(dg.DepthguardError, match=f"cannot be saved.*{cause}"):
        save_guard(tmp_path / "guard", fitted(digit_guard).record, Outside(value))
    assert not list(tmp_path.iterdir())
