"""When to send the real image, and what to learn from its answer."""

from torch import Tensor

from depthguard.adaptive.queries.oracle import Answer
from depthguard.adaptive.queries.runs import Run
from depthguard.adaptive.queries.sender import Sender

_FIRST_DEPTH = 0.1
_DEPTH_STEP = 1.5
_WRONG_FIRST = 1e4
_PATIENCE = 2  # gaps, after which a flagged disguise is worth a try too
_HOPELESS = 6  # marked tries in a row


class Tries:
    """A monitor lets a few variants of an image pass, so real tries lie at least ``gap`` queries apart."""

    def __init__(self, sender: Sender, gap: int) -> None:
        self.sender = sender
        self.gap = gap
        self.depth = _FIRST_DEPTH  # what a logit beyond the boundary is worth, in spreads of the score

        self._last_sent = 0
        self._last: Tensor | None = None
        self._marked = 0

    @property
    def are_hopeless(self) -> bool:
        return self._marked >= _HOPELESS or self.sender.is_stuck

    def loss(self, answer: Answer) -> float:
        """The label comes first. Then a deeper wrong label counts too: it outlasts the disguise."""
        if not answer.wrong:
            return answer.margin

        return answer.excess + self.depth * answer.margin - _WRONG_FIRST

    def offer(self, candidate: Tensor, answer: Answer) -> Run:
        """Perhaps send a candidate within the budget, whose probe got this ``answer``."""
        wait = self.gap if answer.evades else _PATIENCE * self.gap
        is_due = answer.wrong and self.sender.sent - self._last_sent >= wait
        is_new = self._last is None or not candidate.equal(self._last)
        may_gain = self.sender.is_hidden or (answer.marked and answer.evades)
        if not (is_due and is_new and may_gain):
            return

        real = yield from self.sender.submit(candidate)
        self._last = candidate
        self._last_sent = self.sender.sent
        self._marked = self._marked + 1 if real.marked else 0

        if not real.refused:
            self.depth *= 1 / _DEPTH_STEP if real.wrong else _DEPTH_STEP
