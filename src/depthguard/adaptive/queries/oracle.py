"""What the query attacker talks to: a model, its guard, and perhaps a monitor that remembers the queries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from depthguard.adaptive.defence import HEADROOM, Defence
from depthguard.api.guard import Guard, fitted
from depthguard.attacks.direction import merged_logits
from depthguard.attacks.problem import CLEARANCE, margin
from depthguard.guard.scorer import finite
from depthguard.models.classifier import Classifier

Client = str | None

_MOST_EXCESS = 1e3  # for an image that breaks the detector


class Query(NamedTuple):
    image: Tensor  # 1×C×H×W, in 8 bits
    label: int  # the true one
    client: Client


@dataclass(frozen=True)
class Answer:
    """What the sender learns. The figures of a refused query are NaN."""

    margin: float  # the true label's lead over the best other, in logits
    excess: float  # of the score over its threshold, in spreads of the clean scores
    flagged: bool  # or disputed
    marked: bool

    @property
    def refused(self) -> bool:
        return bool(np.isnan(self.margin))

    @property
    def wrong(self) -> bool:
        return self.margin < -CLEARANCE

    @property
    def evades(self) -> bool:
        """Whether it beats the model and the guard. A monitor may still have marked it."""
        return self.wrong and not self.flagged


class Judged(NamedTuple):
    """What is known of each image on its own. All is on the CPU."""

    logits: Tensor
    excess: Tensor
    p_value: Tensor
    flagged: Tensor


Judge = Callable[[Tensor], Judged]

# Takes images, their p-values and their senders, in the order of arrival, and says which are marked.
Watch = Callable[[Tensor, np.ndarray, list[Client]], np.ndarray]


@dataclass(frozen=True)
class Oracle:
    judge: Judge
    watch: Watch | None = None
    refuses: bool = False  # a marked query gets no answer, as Blacklight's authors propose

    def ask(self, queries: Sequence[Query]) -> list[Answer]:
        x = torch.cat([query.image for query in queries])
        y = torch.tensor([query.label for query in queries])
        judged = self.judge(x)

        marks = np.zeros(len(x), bool)
        if self.watch is not None:
            marks = self.watch(x, judged.p_value.numpy(), [query.client for query in queries])

        margins = margin(judged.logits, y).nan_to_num(0)
        columns = (margins.tolist(), judged.excess.tolist(), judged.flagged.tolist(), marks.tolist())
        answers = [Answer(*row) for row in zip(*columns, strict=True)]

        refusal = Answer(np.nan, np.nan, flagged=True, marked=True)
        return [refusal if self.refuses and answer.marked else answer for answer in answers]


def guarded(guard: Guard) -> Judge:
    """The guard's verdicts, with the logits from the same pass."""
    parts = fitted(guard)
    classifier = parts.classifier
    calibration = parts.calibration
    defence = Defence.of(guard)

    def judge(x: Tensor) -> Judged:
        batches = x.to(classifier.device).split(classifier.profile(x.shape[1:]).batch_size)
        with classifier.in_use():
            scored = [parts.scorer.score(classifier, batch) for batch in batches]

        logits = torch.cat([part.logits.detach().cpu() for part in scored])
        scores = torch.cat([finite(part.score, part.logits).cpu() for part in scored])
        labels = logits.argmax(1)

        excess = (torch.cat([defence.excess(part).cpu() for part in scored]) - HEADROOM).clamp_max(
            _MOST_EXCESS
        )
        p_values = torch.from_numpy(calibration.p_values(scores.numpy(), labels.numpy()))
        return Judged(merged_logits(logits, classifier.protected), excess, p_values, excess > 0)

    return judge


def unguarded(classifier: Classifier) -> Judge:
    """The bare model, which flags nothing."""

    def judge(x: Tensor) -> Judged:
        batches = x.to(classifier.device).split(classifier.profile(x.shape[1:]).batch_size)
        logits = torch.cat([classifier(batch).cpu() for batch in batches])
        ones = torch.ones(len(x))

        return Judged(logits, -ones, ones, torch.zeros(len(x), dtype=torch.bool))

    return judge
