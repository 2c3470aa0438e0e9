import pytest

from depthguard.data.labels import match_labels
from depthguard.errors import DepthguardError

NAMES = (
    "tench, Tinca tinca",
    "crane",
    "Cardigan, Cardigan Welsh corgi",
    "cardigan",
    "crane",
    "missile",
    "projectile, missile",
    "crème brûlée",
    "T-shirt",
    "great white shark, white shark",
)


def match(labels, classes=NAMES, n_classes=10, wordnet=()):
    found = match_labels({label: label for label in labels}, classes, n_classes, wordnet)
    return [found[label] for label in labels]


@pytest.mark.parametrize(
    ("label", "index"),
    [
        ("tench, Tinca tinca", 0),
        ("tench", 0),
        ("TINCA_TINCA", 0),
        ("Cardigan", 2),
        ("cardigan", 3),
        ("missile", 5),
        ("MISSILE", 5),
        ("projectile", 6),
        ("missile, guided missile", 5),
        ("cre\u0300me bru\u0302le\u0301e", 7),
        ("t_shirt", 8),
        ("great_white_shark", 9),
        ("4", 4),
        ("004", 4),
        ("4.0", 4),
        ("4,00", 4),
        ("4.000000", 4),
        ("4.00E+00", 4),
    ],
)
def test_spellings(label, index):
    assert match([label]) == [index]


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ("crane", "classes 1 and 4"),
        ("CARDIGAN", "classes 2 and 3"),
        ("trout", "names no class"),
        ("-1", "names no class"),
        ("1.5", "names no class"),
        ("1,000", "names no class"),
        ("1.23E+03", "names no class"),
        ("4.5e+00", "names no class"),
        ("1.0e+01", "out of range"),
        ("10", "out of range"),
    ],
)
def test_a_label_that_fits_none_or_two(label, cause):
    with pytest.raises(DepthguardError, match=cause):
        match([label])


def test_some_classes_are_not_renumbered():
    assert match(["9", "2"], None) == [9, 2]
    assert match(["projectile", "tench", "4"]) == [6, 0, 4]


def test_names_need_a_model_that_has_them():
    with pytest.raises(DepthguardError, match="--classes"):
        match(["cat", "dog"], None, 2)


def test_numerals_that_are_class_names():
    assert match(["1", "2", "10"], ("1", "10", "2"), 3) == [0, 2, 1]
    assert match(["0", "1", "2"], ("1", "10", "2"), 3) == [0, 1, 2]
    with pytest.raises(DepthguardError, match=r"1\.5 names no class"):
        match(["1.5"], ("1", "10", "2"), 3)


def test_wordnet_ids():
    ids = ["n03000003", "n01000001", "n02000002"]
    assert match(ids, None, 3) == [2, 0, 1]
    assert match(ids[:1], None, 3, wordnet=ids) == [2]
    assert match(ids, ids, 3) == [0, 1, 2]
    with pytest.raises(DepthguardError, match="3 WordNet ids"):
        match(ids)
