"""Which detectors meet which attacks in each table."""

from depthguard.attacks.registry import Attack
from depthguard.evaluation.suites import attackdist_paper, hamper_paper

FUSIONS = ("fusion", "fusion-clean")
AWARE = ("hamper", "lid", "mahalanobis", "kd-bu")
BLIND = (*FUSIONS, "hamper", "nss", "jtla", "attackdist", "softmax")

HARDER_CW = {"CW, κ = 30": "cw:confidence=30", "CW, targeted": "cw:target=next"}

SQUARE = "square:eps=0.125,steps=200"
AGAINST_SQUARE = ("nss", "hamper", *FUSIONS)
ALPHAS = (0.1, 1, 10)

TIMED_ATTACK = "pgd:eps=0.0315,steps=20"
TIMED = (
    *(("aware", detector) for detector in AWARE),
    *(("blind", detector) for detector in ("nss", "jtla", "hamper", "attackdist", *FUSIONS)),
)

COUNTER_ATTACKS = {"L2": ("brendel-bethge", "cw", "deepfool"), "L∞": ("pgd", "bim", "fgsm")}


def hamper_attacks(data: str) -> list[str]:
    """The `hamper-paper` suite. On CIFAR-100, only each attack's smallest budget."""
    if data == "cifar10":
        return hamper_paper((3, 32, 32), 10)
    first: dict[tuple[str, float | None], str] = {}
    for spec in hamper_paper((3, 32, 32), 100):
        attack = Attack.parse(spec)
        first.setdefault((attack.name, attack.norm), spec)
    return list(first.values())


def two_draw_attacks() -> list[str]:
    """Attacks of the suite that one draw finds hard, and one that it finds easy."""
    wanted = [("pgd", 2, 0.125), ("pgd", 1, 10), ("deepfool", 2, None), ("pgd", 2, 0.5)]
    wanted += [(name, float("inf"), 0.0315) for name in ("fgsm", "pgd")]
    known = {
        (a.name, a.norm, a.eps): spec for spec in hamper_attacks("cifar10") for a in [Attack.parse(spec)]
    }
    return [known[key] for key in wanted]


def attackdist_attacks(data: str, norm: str) -> list[str]:
    suite = attackdist_paper((1, 28, 28) if data == "mnist" else (3, 32, 32), 10)
    return [spec for spec in suite if Attack.parse(spec).name in COUNTER_ATTACKS[norm]]


def attackdist_rivals(data: str) -> list[str]:
    """The paper's four baselines with its settings, the two-sided score, and our detectors."""
    mahalanobis = "mahalanobis:supervised=false" + ("" if data == "mnist" else ",layers=pool+linear")
    return ["softmax", "mc-dropout:passes=300", "kd", mahalanobis, "attackdist:sides=2", *FUSIONS]


def counter_attack(name: str) -> str:
    return f"attackdist:attack={name}" + (",rivals=9" if name == "deepfool" else "")
