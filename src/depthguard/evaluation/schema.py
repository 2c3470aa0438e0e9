"""The layout of results.json. docs/evaluation.md defines each figure.

Format 1 only gains keys. Rates are shares from 0 to 1, and intervals are 95% ones.
"""

from typing import Any, NotRequired, TypedDict

FORMAT = 1

# The groups that attacks are averaged in, besides "all".
GROUPS = ("L1", "L2", "L∞", "no norm", "supplied")


def rate_key(fpr: float) -> str:
    """How a false-alarm rate is written as a key, such as "0.01"."""
    return str(float(fpr))


class Count(TypedDict):
    count: int
    of: int
    rate: float | None  # None if there was nothing to count
    interval: list[float]


class EditCount(Count):
    """False alarms after an honest edit."""

    trained_on: bool


class AttackFacts(TypedDict):
    """What an attack did to the model, whichever guard looks on."""

    spec: str | None  # None for the user's own images, like `method`
    method: str | None
    family: str
    norm: str
    eps: float | None
    success: Count
    median_size: dict[str, float] | None  # by norm


class Separation(TypedDict):
    """The metrics that need no threshold."""

    auroc: float
    aupr: float
    fpr_at_95_tpr: float
    tnr_at_90_tpr: float
    tnr_at_99_tpr: float
    best_accuracy: float
    intervals: dict[str, list[float]]


class AttackResult(Separation):
    detected: Count  # at the guard's own rate, like `evaded`
    evaded: Count
    caught: dict[str, Count]  # by rate, for those that the calibration resolves
    trained_on: bool | None  # whether the guard learnt from this family; None if that is not known
    signals: dict[str, float]


class WorstCase(TypedDict):
    """Each image's most successful attack. It has a Separation's keys too, if one guard gave all scores."""

    success: Count
    detected: Count
    evaded: Count
    caught: dict[str, Count]
    auroc: NotRequired[float]
    aupr: NotRequired[float]
    fpr_at_95_tpr: NotRequired[float]
    tnr_at_90_tpr: NotRequired[float]
    tnr_at_99_tpr: NotRequired[float]
    best_accuracy: NotRequired[float]
    intervals: NotRequired[dict[str, list[float]]]


class Group(TypedDict):
    attacks: int
    mean: dict[str, float]  # by metric
    std: dict[str, float]


class Family(TypedDict):
    attacks: list[str]  # those with successes
    successes: int
    trained_on: bool | None


class ClassCounts(TypedDict):
    """Lists by predicted class."""

    attacks: list[int]
    detected: list[int]
    clean: list[int]
    false_alarms: list[int]


class Stopped(TypedDict):
    """What one verdict, or either of the two, stops at one rate."""

    clean: Count
    right_answers: Count  # among the clean images that the model has right
    edits: dict[str, Count]  # likewise, after each honest edit
    honest: dict[str, Count]  # of all the images in each set of the user's own
    attacks: dict[str, Count]
    families: dict[str, float]  # each set of the user's attacks is a family of its own
    mean_caught: float | None  # over the families; None if no attack succeeded, like the next two
    worst_family: str | None
    any_attack_passes: Count | None


class SecondLabel(TypedDict):
    attacks: dict[str, Count]  # on which it is the true label
    accuracy: Count | None  # on clean images, of a service that takes it where the answer is disputed


class AtRate(TypedDict):
    """A guard at one false-alarm rate that its calibration resolves."""

    fpr: float
    false_alarms: Count
    benign: dict[str, Count]  # by honest edit
    mean_caught: float | None  # over the attacks; None if none succeeded, like the next three
    worst_family: str | None
    worst_family_caught: float | None
    any_attack_passes: Count | None
    families: dict[str, float]  # the mean share caught
    classes: ClassCounts
    stopped: dict[str, Stopped]  # under "flagged", "either" and, if the guard can tell, "disputed"


class Advice(TypedDict):
    decision: str  # "block", "review" or "do not rely"
    fpr: float | None  # None if it caught nothing at any rate
    text: list[str]


class Time(TypedDict):
    guard_ms: float
    model_ms: float


class Attacker(TypedDict):
    evaded: list[float]  # for each budget
    median: float
    price: float
    price_is_lower_bound: bool


class NormStudy(TypedDict):
    budgets: list[float]
    bare_median: float
    fooled: list[float]
    attackers: dict[str, Attacker]


class AdaptiveStudy(TypedDict):
    fpr: float
    images: int
    steps: int
    full: bool
    norms: dict[str, NormStudy]


class QueryRuns(TypedDict):
    evaded: Count  # images that end with a wrong label, no flag and no mark
    median_queries: float | None  # of the successes; None if there were none


class ProbingStudy(TypedDict):
    fpr: float
    images: int
    queries: int  # the most for one attack on one image
    eps: float  # in L∞
    without_monitor: QueryRuns
    with_monitor: QueryRuns


class GuardFigures(TypedDict):
    detector: str
    checksum: str | None  # None for a detector that cannot be saved
    fpr: float
    images: dict[str, int]
    fits: int
    has_witness: bool
    headline: AtRate
    rates: dict[str, AtRate]  # from the highest rate down
    unresolved_rates: dict[str, int]  # the calibration images that each would need
    protected: list[str]
    false_alarms: Count
    mistakes_among_false_alarms: Count | None  # those that the model had wrong anyway; None without labels
    benign: dict[str, EditCount]
    clean_against_clean_auroc: float
    attacks: dict[str, AttackResult | None]  # None for an attack with no successes
    families: dict[str, Family]
    groups: dict[str, Group]
    worst_case: WorstCase | None
    classes: ClassCounts  # at the guard's own rate
    second_label: SecondLabel | None
    weights: dict[str, list[float]] | None
    time: Time
    adaptive: AdaptiveStudy | None
    probing: ProbingStudy | None


class GuardResult(GuardFigures):
    """The figures, and the sentences that follow from them."""

    verdict: list[str]
    advice: Advice


class Model(TypedDict):
    source: str | None
    fingerprint: str
    classes: int
    input: list[int]
    class_names: list[str] | None
    accuracy: float | None
    device: str


class LimitsResult(TypedDict):
    min_caught: float | None
    max_false_alarms: float | None
    passed: bool
    failures: list[str]


class Results(TypedDict):
    format: int
    depthguard: str
    date: str
    command: str
    suite: str
    setting: str | None
    rounded: bool
    seed: int
    model: Model
    images: dict[str, int]
    attacks: dict[str, AttackFacts]
    guards: dict[str, GuardResult]
    findings: list[dict[str, Any]]  # the fields of a Finding
    gate: LimitsResult | None
