"""How `uploads` leaves families out. The fits on photographs are too long for a test."""

from collections import Counter

from benchmarks.detection import clothing, uploads
from depthguard.attacks.registry import Attack


def test_each_family_and_each_kind_of_edit_is_left_out_of_exactly_one_guard():
    left_out = Counter(name for case in uploads.left_out_cases(uploads.Case()) for name in case.without)
    families = {Attack.parse(spec).method.family for spec in clothing.uploads_suite()} - {"edits"}

    assert {left_out[name] for name in (*families, *uploads.BY_HAND.values())} == {1}
    assert set(uploads.FAMILIES) == families
