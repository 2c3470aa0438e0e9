"""``fusion`` and ``fusion-clean``: groups of signals, combined with attacks to learn from or without them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import torch
from torch import Tensor

from depthguard import specs
from depthguard.detectors.base import Detector, FitContext, Scored
from depthguard.detectors.fusion import examples
from depthguard.detectors.fusion.combiner import Combiner, shapley_values
from depthguard.detectors.fusion.dispute import Dispute, SupportTest, second_opinion
from depthguard.detectors.fusion.feedback import FeedbackEffect, most_suspicious_readings
from depthguard.detectors.fusion.forecast import announce
from depthguard.detectors.fusion.groups.base import Observation
from depthguard.detectors.fusion.groups.counter import curvature_along
from depthguard.detectors.fusion.groups.depth import FEWEST_PER_CLASS
from depthguard.detectors.fusion.held_out import HeldOut
from depthguard.detectors.fusion.honest_edits import TRAINED_EDITS
from depthguard.detectors.fusion.patches import PatchBasis
from depthguard.detectors.fusion.renders.attacks import render_batches
from depthguard.detectors.fusion.renders.render import family_of
from depthguard.detectors.fusion.setup import Setup
from depthguard.detectors.fusion.signals import GROUPS, Signals, groups_for, measure
from depthguard.detectors.fusion.stages import Gate, Stages
from depthguard.detectors.fusion.training_set import FEEDBACK, TrainingSet, gather
from depthguard.detectors.mix import nothing_to_learn
from depthguard.errors import DepthguardError, warn
from depthguard.models.classifier import Classifier
from depthguard.models.gradients import input_gradient
from depthguard.models.guarded import guarded
from depthguard.progress import following, is_reported
from depthguard.specs import Count, Index, Names, Reader

_MOST_IMAGES = 5000
_BASIS_IMAGES = 512
_SUPPORT = 0.1  # the support test's share of the false alarms
_EFFORTS = {"quick": 0.2, "normal": 1.0, "thorough": 3.0}

_WEAKER = (
    "so the guard cannot train on gradient attacks and will be much weaker. "
    "Name a similar PyTorch model with --stand-in (stand_in=), or add --adversarial files"
)

Effort = Literal["quick", "normal", "thorough"]
Support = Annotated[float, Reader("a number from 0 to 0.95", specs.number, lambda share: 0 <= share <= 0.95)]
Doubt = Annotated[float, Reader("a number over 0, up to 1", specs.number, lambda share: 0 < share <= 1)]


@dataclass
class FusionClean(Detector):
    signals: Signals
    combiner: Combiner
    trained_on: dict[str, int]  # the number of attacked images of each family
    left_out: list[str]
    families: list[str]  # all that the training attacks are, or resemble
    edits: list[str]
    held_out: HeldOut | None
    gates: list[Gate]
    feedback: FeedbackEffect | None
    dispute: Dispute | None

    fewest_per_class = FEWEST_PER_CLASS
    uses_witness = True
    uses_earlier = True

    @classmethod
    def fit(
        cls,
        context: FitContext,
        *,
        gradients: bool | None = None,
        signals: Names | None = None,
        views: Count | None = None,
        steps: Index = 0,
        effort: Effort = "normal",
        support: Support | None = None,
        doubt: Doubt | None = None,
    ) -> Self:
        context = replace(context, clean=context.clean[:_MOST_IMAGES])
        no_gradients = None if context.stand_in else GROUPS["counter"].obstacle(context)

        groups, left_out = _usable_groups(context, cls._asked_groups(context, signals, gradients, steps))

        has_support = cls.uses_attacks and not {"views", "witness"}.isdisjoint(groups)
        if support is None:
            support = _SUPPORT if has_support else 0
        if support and not has_support:
            raise DepthguardError("support= needs fusion, with the views or the witness among its signals")

        if cls.uses_attacks and no_gradients:
            left_out.append(
                f"gradient attacks in training, as {no_gradients}; add --stand-in or --adversarial"
            )
            if context.adversarial is None:
                warn(f"{no_gradients}, {_WEAKER}")

        # A guard from before there were disputes has a frozen witness, and a pixel network that saw less.
        earlier = context.earlier
        if isinstance(earlier, FusionClean) and earlier.dispute is not None:
            basis = earlier.signals.basis
            kept = {group.name: group for group in earlier.signals.groups if group.outlives_model}
        else:
            basis = PatchBasis.fit(context.clean[:_BASIS_IMAGES].batches(context.classifier))
            kept = {}

        has_gradients = cls.uses_attacks and not no_gradients
        setup = Setup(
            context,
            basis,
            views or (1 if "witness" in groups else 2),
            steps,
            _EFFORTS[effort],
            support,
            None if doubt == 1 else doubt,
            has_gradients,
        )
        batches = cls._batches(setup)

        kinds = groups_for(context.classifier)
        with following(announce(setup, groups, kept, batches) if is_reported() else {}):
            fitted = Signals(basis, [kept.get(name) or kinds[name].fit(setup) for name in groups])
            data = gather(setup, fitted, batches)

        return cls._learn(setup, fitted, data, left_out)

    @classmethod
    def _batches(cls, setup: Setup) -> list[examples.Batch]:
        batches = list(examples.honest_batches(setup))
        if cls.uses_attacks:
            batches += examples.hand_batches(setup)
            batches += examples.listed_batches(setup)
        if setup.has_gradients:
            batches += render_batches(setup)

        return [*batches, *examples.users_batches(setup)]

    @classmethod
    def _asked_groups(
        cls, context: FitContext, signals: Sequence[str] | None, gradients: bool | None, steps: int
    ) -> list[str]:
        if signals is not None:
            return [name for name in signals if name != "counter" or gradients is not False]

        names = ["confidence", "depth", "texture", "views"]
        if cls.uses_attacks:
            names.append("pixels")
        if cls.uses_attacks and context.has_photographs and not GROUPS["tones"].obstacle(context):
            names.append("tones")
        if context.classifier.witness is not None:
            names.append("witness")

        # With attacks to learn from, the counter-attack does not earn its backward pass.
        if gradients is None:
            gradients = steps > 0 or not cls.uses_attacks

        return [*names, "counter"] if gradients else names

    @classmethod
    def _learn(cls, setup: Setup, signals: Signals, data: TrainingSet, left_out: list[str]) -> Self:
        if not all(part.values.isfinite().all() for part in data.parts if part.kind == "clean"):
            raise DepthguardError("some clean images score NaN: check that the model's outputs are finite")

        counts: Counter[str] = Counter()
        families: set[str] = set()
        for part in data.parts:
            if part.resembles:
                counts[family_of(part.resembles)] += len(part.values)
                families |= part.resembles
        if cls.uses_attacks and not counts:
            raise nothing_to_learn()

        unmarked = replace(data, parts=[part for part in data.parts if part.kind not in FEEDBACK])
        stages, scores = Stages.fit(unmarked, setup)

        effect = None
        if len(unmarked.parts) < len(data.parts):
            data = most_suspicious_readings(data, stages)
            before = stages(data.values).masked_scatter(~data.of_kind(*FEEDBACK).to(scores.device), scores)
            stages, scores = Stages.fit(data, setup)
            effect = FeedbackEffect.of(data, setup.context.fpr, before, scores)

        return cls(
            signals,
            stages.combiner,
            dict(counts),
            left_out,
            sorted(families),
            list(TRAINED_EDITS),
            HeldOut.of(data, scores) if counts else None,
            stages.gates,
            effect,
            Dispute.fit(
                data.of_first_groups(stages.gates[0].n_groups) if stages.gates else data, scores, setup
            ),
        )

    def score(self, classifier: Classifier, x: Tensor) -> Scored:
        seen = self.signals.observe(guarded(classifier), x)
        stages = Stages(self.gates, self.combiner)
        first = stages.first_signals(self.signals.groups, seen)
        score = stages.score(self.signals.groups, seen, first)

        if x.requires_grad and seen.gradient is not None:
            # The chain rule through the gradient itself, as a term whose value is zero.
            pull = input_gradient(score, seen.gradient, keep=True)
            bend = curvature_along(classifier, x, seen.label, pull)
            score = score + (bend * (x - x.detach())).sum((1, 2, 3))

        return self._scored(seen, first, score)

    def explain(self, classifier: Classifier, x: Tensor) -> Scored:
        """Each group's Shapley value, against the mean signals of clean images."""
        seen = self.signals.observe(guarded(classifier), x)
        stages = Stages(self.gates, self.combiner)
        first = stages.first_signals(self.signals.groups, seen)
        groups = [*first, *measure(self.signals.groups[len(first) :], seen[:]).values()]

        rows = torch.cat(groups, 1)
        values = shapley_values(stages, rows, self.combiner.centre, [group.shape[1] for group in groups])
        names = [group.name for group in self.signals.groups]

        return replace(self._scored(seen, first, stages(rows)), signals=dict(zip(names, values, strict=True)))

    def _scored(self, seen: Observation, first: list[Tensor], score: Tensor) -> Scored:
        if self.dispute is None:
            return Scored(seen.logits, score)

        dispute = self.dispute(torch.cat(first, 1), score)
        return Scored(seen.logits, score, dispute=dispute, opinion=second_opinion(seen))

    def first_stage(self) -> tuple[Detector, float] | None:
        if not self.gates:
            return None

        gate = self.gates[0]
        signals = Signals(self.signals.basis, self.signals.groups[: gate.n_groups])

        return replace(self, signals=signals, combiner=gate.combiner, gates=[], dispute=None), gate.cut

    def hardest_dispute(self) -> Detector | None:
        if self.dispute is None or self.dispute.tests.support is None:
            return None

        witness = [group for group in self.signals.groups if group.name == "witness"]
        return SupportTest(Signals(self.signals.basis, witness), self.dispute)

    def describe(self) -> dict[str, Any]:
        details: dict[str, Any] = {
            "signals": [group.name for group in self.signals.groups],
            "only in doubt": [
                group.name for gate in self.gates[:1] for group in self.signals.groups[gate.n_groups :]
            ],
            "layers": [],
            "views": [],
        }
        for group in self.signals.groups:
            details |= group.describe()

        return details | {"training attacks": self.trained_on or None, "left out": self.left_out}

    def trained_families(self) -> frozenset[str]:
        return frozenset(self.families)

    def trained_edits(self) -> frozenset[str]:
        return frozenset(self.edits)

    def summary(self) -> list[str]:
        return [line for part in (self.feedback, self.held_out) if part for line in part.lines()]

    def attack_scores(self) -> Tensor | None:
        return self.held_out.scores if self.held_out else None


@dataclass
class Fusion(FusionClean):
    uses_attacks = True
    makes_attacks = True
    uses_feedback = True


def _usable_groups(context: FitContext, asked: Sequence[str]) -> tuple[list[str], list[str]]:
    """The groups that can be measured here, in their fixed order, and a note on each of the others."""
    kinds = groups_for(context.classifier)
    obstacles = {name: specs.lookup(name, kinds, "group of signals").obstacle(context) for name in asked}

    usable = [name for name in GROUPS if name in obstacles and not obstacles[name]]
    if not usable:
        raise DepthguardError("none of the chosen signals can be used here: choose others")

    return usable, [f"the {name} signals, as {obstacle}" for name, obstacle in obstacles.items() if obstacle]
