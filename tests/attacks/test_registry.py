import pytest

import depthguard as dg
from depthguard.attacks.registry import Attack


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("pdg", "unknown attack 'pdg': choose from fgsm"),
        ("adaptive", "needs --against GUARD"),
        ("Adaptive:eps=8/255", "needs --against GUARD"),
        ("pgd:epsilon=1", "no option 'epsilon'"),
        ("pgd:eps=8", "write eps=8/255"),
        ("pgd:eps=0", "above 0"),
        ("pgd:eps=nan", "above 0"),
        ("square:steps=0", "from 1 up"),
        ("square:norm=1", "choose norm=2 or norm=inf"),
        ("spatial:eps=0.1", "its options are rotation"),
        ("spatial:rotation=-5", "from 0 up"),
        ("cw:target=cat", "a class index, or one of next"),
        ("cw:target=-1", "a class index"),
        ("cw:confidence=-1", "from 0 up"),
        ("transfer", "needs the option model"),
        ("transfer:model=zoo:lenet5,mean=a+b", r"joined by \+"),
    ],
)
def test_a_bad_spec_names_its_cause(spec, message):
    with pytest.raises(dg.DepthguardError, match=message):
        Attack.parse(spec)


def test_the_cache_key_ignores_spelling_and_nothing_else():
    key = Attack.parse("pgd:eps=1/4").canonical
    assert key == "pgd:eps=0.25,norm=inf,steps=20"
    assert Attack.parse(" PGD: steps=20, norm=Linf, eps=0.25").canonical == key
    others = ["bim:eps=1/4,steps=20", "pgd:eps=0.2500001", "pgd:eps=1/4,norm=2", "cw", "cw:target=0"]
    assert len({key, *(Attack.parse(spec).canonical for spec in others)}) == 6


def test_the_customary_budget_gives_each_pixel_the_same_change():
    assert Attack.parse("pgd").for_images((3, 224, 224)).eps == 8 / 255
    assert Attack.parse("pgd:norm=2").for_images((3, 64, 64)).eps == pytest.approx(1.0)
    assert Attack.parse("cw").for_images((3, 32, 32)).eps is None
