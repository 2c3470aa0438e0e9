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
from depthguard.detectors.fusion.evidence import MARKS, Evidence, gather
from depthguard.detectors.fusion.feedback import FeedbackEffect, most_suspicious_readings
from depthguard.detectors.fusion.forecast import announce
from depthguard.detectors.fusion.groups.base import GroupSetup, fit_cache
from depthguard.detectors.fusion.groups.counter import curvature_along
from depthguard.detectors.fusion.groups.depth import FEWEST_PER_CLASS
from depthguard.detectors.fusion.held_out import HeldOut
from depthguard.detectors.fusion.honest_edits import TRAINED_EDITS
from depthguard.detectors.fusion.patches import PatchBasis
from depthguard.detectors.fusion.renders.render import family_of
from depthguard.detectors.fusion.signals import GROUPS, Signals, groups_for, measure
from depthguard.detectors.fusion.stages import Gate, Stages, Training
from depthguard.detectors.mix import nothing_to_learn
from depthguard.errors import DepthguardError, warn
from depthguard.models.classifier import Classifier, input_gradient
from depthguard.progress import following, is_reported
from depthguard.specs import Count, Index, Names, Reader

_MOST_IMAGES = 5000
_BASIS_IMAGES = 512
_SUPPORT = 0.1  # the support test's share of the false alarms
_REFIT_SHARE = 0.3  # of the training attacks, to fine-tune on
_EFFORTS = {"quick": 0.3, "normal": 1.0, "thorough": 3.0}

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

    fewest_per_class = FEWEST_PER_CLASS
    uses_witness = True

    @classmethod
    def fit(
        cls,
        context: FitContext,
        *,
        gradients: bool | None = None,
        signals: Names | None = None,
        views: Count = 2,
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

        earlier = _earlier(context, groups)
        kept = (
            {group.name: group for group in earlier.signals.groups if group.outlives_model} if earlier else {}
        )
        training = Training(
            context.key, support, doubt, context.has_photographs, _to_fine_tune(earlier, context)
        )

        batches = examples.clean_batches(context, _EFFORTS[effort])
        if cls.uses_attacks:
            share = _REFIT_SHARE if training.start else 1
            batches += examples.attack_batches(context, share * _EFFORTS[effort], gradients=not no_gradients)
        batches += examples.marked_batches(context)
        if cls.uses_attacks and no_gradients:
            left_out.append(
                f"gradient attacks in training, as {no_gradients}; add --stand-in or --adversarial"
            )
            if context.adversarial is None:
                warn(f"{no_gradients}, {_WEAKER}")

        basis = (
            earlier.signals.basis
            if earlier
            else PatchBasis.fit(context.clean[:_BASIS_IMAGES].batches(context.classifier))
        )
        setup = GroupSetup(context, basis, fit_cache(context), views, steps, _EFFORTS[effort])

        kinds = groups_for(context.classifier)
        with following(announce(setup, groups, kept, batches) if is_reported() else {}):
            fitted = Signals(basis, [kept.get(name) or kinds[name].fit(setup) for name in groups])
            evidence = gather(context, fitted, batches, setup.cache)

        return cls._learn(context, fitted, evidence, left_out, training)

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
    def _learn(
        cls,
        context: FitContext,
        signals: Signals,
        evidence: Evidence,
        left_out: list[str],
        training: Training,
    ) -> Self:
        if not all(part.values.isfinite().all() for part in evidence.parts if part.kind == "clean"):
            raise DepthguardError("some clean images score NaN: check that the model's outputs are finite")

        counts: Counter[str] = Counter()
        families: set[str] = set()
        for part in evidence.parts:
            if part.resembles:
                counts[family_of(part.resembles)] += len(part.values)
                families |= part.resembles
        if cls.uses_attacks and not counts:
            raise nothing_to_learn()

        unmarked = replace(evidence, parts=[part for part in evidence.parts if part.kind not in MARKS])
        stages, scores = Stages.fit(unmarked, training)

        effect = None
        if len(unmarked.parts) < len(evidence.parts):
            evidence = most_suspicious_readings(evidence, stages)
            before = stages(evidence.values).masked_scatter(
                ~evidence.of_kind(*MARKS).to(scores.device), scores
            )
            stages, scores = Stages.fit(evidence, training)
            effect = FeedbackEffect.of(evidence, context.fpr, before, scores)

        return cls(
            signals,
            stages.combiner,
            dict(counts),
            left_out,
            sorted(families),
            list(TRAINED_EDITS),
            HeldOut.of(evidence, scores) if counts else None,
            stages.gates,
            effect,
        )

    def score(self, classifier: Classifier, x: Tensor) -> Scored:
        seen = self.signals.observe(classifier, x)
        score = Stages(self.gates, self.combiner).score(self.signals.groups, seen)

        if x.requires_grad and seen.gradient is not None:
            # The chain rule through the gradient itself, as a term whose value is zero.
            pull = input_gradient(score, seen.gradient, keep=True)
            bend = curvature_along(classifier, x, seen.label, pull)
            score = score + (bend * (x - x.detach())).sum((1, 2, 3))

        return Scored(seen.logits, score)

    def explain(self, classifier: Classifier, x: Tensor) -> Scored:
        """Each group's Shapley value, against the mean signals of clean images."""
        seen = self.signals.observe(classifier, x)
        groups = measure(self.signals.groups, seen)
        rows = torch.cat(list(groups.values()), 1)

        stages = Stages(self.gates, self.combiner)
        widths = [group.shape[1] for group in groups.values()]
        values = shapley_values(stages, rows, self.combiner.centre, widths)

        return Scored(seen.logits, stages(rows), dict(zip(groups, values, strict=True)))

    def first_stage(self) -> tuple[Detector, float] | None:
        if not self.gates:
            return None

        gate = self.gates[0]
        signals = Signals(self.signals.basis, self.signals.groups[: gate.n_groups])

        return replace(self, signals=signals, combiner=gate.combiner, gates=[]), gate.cut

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


def _earlier(context: FitContext, groups: list[str]) -> FusionClean | None:
    """Guards of earlier releases have their groups in another order, and a pixel network that saw no file."""
    earlier = context.earlier
    if isinstance(earlier, FusionClean) and [group.name for group in earlier.signals.groups] == groups:
        return earlier

    return None


def _to_fine_tune(earlier: FusionClean | None, context: FitContext) -> Stages | None:
    """For a model with the same layers. What the user's attacks and marks teach is learnt afresh."""
    if earlier is None or earlier.feedback or examples.GIVEN in earlier.families:
        return None
    if context.feedback or context.adversarial is not None:
        return None

    has_its_layers = set(earlier.describe()["layers"]) <= {layer.name for layer in context.profile.layers}
    return Stages(earlier.gates, earlier.combiner) if has_its_layers else None


def _usable_groups(context: FitContext, asked: Sequence[str]) -> tuple[list[str], list[str]]:
    """The groups that can be measured here, in their fixed order, and a note on each of the others."""
    kinds = groups_for(context.classifier)
    obstacles = {name: specs.lookup(name, kinds, "group of signals").obstacle(context) for name in asked}

    usable = [name for name in GROUPS if name in obstacles and not obstacles[name]]
    if not usable:
        raise DepthguardError("none of the chosen signals can be used here: choose others")

    return usable, [f"the {name} signals, as {obstacle}" for name, obstacle in obstacles.items() if obstacle]
