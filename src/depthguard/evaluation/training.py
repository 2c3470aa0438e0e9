"""Which attacks the detectors of `compare` learn from, and making those attacks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from depthguard.attacks.attacked import Attacked
from depthguard.data.imageset import ImageSet
from depthguard.detectors.registry import parse_detector
from depthguard.errors import DepthguardError
from depthguard.evaluation.evaluation_set import EvaluationSet
from depthguard.evaluation.findings import Finding
from depthguard.evaluation.suites import Planned

_ATTACKS_PER_IMAGE = 2  # in a mix
_FEWEST_IN_MIX = 16  # images for each attack


@dataclass(frozen=True)
class TrainingMix:
    """One round of fitting, and the attacks that test it."""

    trained: Sequence[Planned]
    tested: Sequence[Planned]
    without: tuple[str, ...] = ()  # families that a detector must keep out of a mix of its own


def training_mixes(planned: Sequence[Planned], setting: str) -> list[TrainingMix]:
    if setting == "blind":
        return [TrainingMix(planned, planned)]
    if not planned:
        raise DepthguardError(f"the {setting} setting needs attacks: choose another suite, or add some")
    if setting == "aware":
        return [TrainingMix([item], [item]) for item in planned]

    mixes = []
    for family in dict.fromkeys(item.attack.method.family for item in planned):
        members = [item for item in planned if item.attack.method.family == family]
        others = [item for item in planned if item.attack.method.family != family]
        mixes.append(TrainingMix(others, members, (family,)))

    return mixes


def takes_attacks(spec: str, setting: str) -> bool:
    """Outside the aware setting, a detector with a mix of its own is measured as `fit` makes it."""
    kind, _ = parse_detector(spec)

    return kind.uses_attacks and (setting == "aware" or not kind.makes_attacks)


@dataclass
class TrainingAttacks:
    """Attacks made from the holdout's fitting images alone."""

    test_set: EvaluationSet
    fitting: ImageSet
    _made: dict[str, Attacked] = field(default_factory=dict)

    def successful(self, mix: TrainingMix, learners: Sequence[str]) -> list[tuple[Planned, Attacked]]:
        """Those of the mix's attacks that fool the model on some image. If none does, a finding says so."""
        if not learners or not mix.trained:
            return []

        made = [(item, self._attacked(item)) for item in mix.trained]
        successful = [(item, attacked) for item, attacked in made if attacked.success.any()]

        if not successful:
            subject = mix.trained[0].name if len(mix.trained) == 1 else "the mix"
            text = f"It fooled the model on no fitting image, so {', '.join(learners)} made a training mix."
            self.test_set.findings.append(Finding("warning", f"Nothing to learn from {subject}", text))

        return successful

    def _attacked(self, item: Planned) -> Attacked:
        cache = self.test_set.cache
        if self.test_set.settings.setting == "aware":
            return cache.attack(self.fitting, item.attack)

        # In a mix, each attack is made once for all the rounds.
        if item.name not in self._made:
            self._made[item.name] = cache.attack(self._share_of(item), item.attack)

        return self._made[item.name]

    def _share_of(self, item: Planned) -> ImageSet:
        """The attacks take the fitting images in turn."""
        names = [other.name for other in self.test_set.planned]
        n_images = len(self.fitting)

        count = math.ceil(_ATTACKS_PER_IMAGE * n_images / len(names))
        count = min(max(count, _FEWEST_IN_MIX), n_images)
        start = names.index(item.name) * count

        return self.fitting[(start + torch.arange(count)) % n_images]
