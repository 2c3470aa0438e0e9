import math

import pytest

import depthguard as dg
from depthguard.attacks.registry import ATTACKS, Attack, register_attack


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


def test_which_attacks_need_no_gradients():
    without = {name for name, method in ATTACKS.items() if not method.needs_gradients}
    assert without == {"square", "nes", "hopskipjump", "spatial", "edits", "transfer", "substitute"}


def brighten(problem, *, norm: float = math.inf, eps: float | None = None):
    return problem.x + 1


def unannotated(problem, *, steps=3):
    return problem.x


def unreadable(problem, *, steps: list[int] | None = None):
    return problem.x


def reserved(problem, *, views: int = 3):
    return problem.x


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(ATTACKS, "entries", dict(ATTACKS.entries))

    def add(name="mine", function=brighten, **changes):
        register_attack(name, function, **{"family": "own", "kind": "budget", "norms": [math.inf]} | changes)

    return add


def test_a_registered_attack_is_held_to_its_budget(register, linear):
    register()
    register()  # the same entry again is no clash
    delta, _ = linear.attack("mine:eps=3/255", rounded=True)
    assert (255 * delta).round().unique().tolist() == [3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "pgd"}, "is taken"),
        ({"name": "adaptive"}, "is taken"),
        ({"function": "pgd"}, "not a function"),
        ({"function": lambda problem, eps: None}, "only keywords"),
        ({"function": lambda problem: None}, "must take the options norm and eps"),
        ({"function": unannotated}, "steps has no type"),
        ({"function": unreadable}, "which a spec cannot give"),
        ({"function": reserved}, "views belongs to depthguard"),
        ({"family": ""}, "family='' is not valid"),
        ({"kind": "bounded"}, "kind='bounded' is not valid"),
        ({"kind": "free"}, "a free attack has no norms"),
        ({"norms": [3]}, "some of 1, 2 and math.inf"),
        ({"norms": [2]}, "must default to one of"),
    ],
)
def test_a_bad_registration_names_its_cause(register, changes, message):
    with pytest.raises(dg.DepthguardError, match=message):
        register(**changes)
    assert "mine" not in ATTACKS


def test_an_attack_that_returns_the_wrong_shape_is_refused(register, linear):
    register(function=lambda problem: problem.x[0], kind="free", norms=())
    with pytest.raises(dg.DepthguardError, match="must return a tensor with the shape"):
        linear.attack("mine")
