"""The adaptive query attack: a search, and a tactic that hides it from a monitor.

- oars: the queries are the candidates themselves, under as much noise as it takes to stop the marks.
- disguise: the search runs on one disguise of the image, and pays no heed to its marks.
- spread: the disguise is drawn again every few queries, and after a mark.
- scatter: for a service that refuses marked queries. Every few queries get a disguise that is unlike the
  others, so that no cluster grows large enough to be marked.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from torch import Tensor

from depthguard.adaptive.queries.disguises import Disguise, Scattered
from depthguard.adaptive.queries.oracle import Oracle
from depthguard.adaptive.queries.runs import RunOutcome, play
from depthguard.adaptive.queries.searches import SEARCHES
from depthguard.adaptive.queries.sender import Conduct, Sender
from depthguard.adaptive.queries.tries import Tries
from depthguard.numerics.noise import generator, image_ids

Tactic = Literal["oars", "disguise", "spread", "scatter"]
TACTICS: tuple[Tactic, ...] = get_args(Tactic)

_VIEW_LASTS = 6  # queries, for `spread` and `scatter`
_REAL_TRIES = 12  # about as many as a monitor lets pass
_SHORT_GAP = 3


@dataclass(frozen=True)
class QueryAttack:
    search: str  # a key of SEARCHES
    tactic: Tactic
    eps: float  # in L∞, as a whole number of levels
    queries: int  # for each image, refused ones and real tries included
    id_lasts: float | None = None  # queries, before the next client id; None if the service has no ids
    seed: int = 0

    def run(
        self, oracle: Oracle, x: Tensor, y: Tensor, disguises: Sequence[Disguise] | None = None
    ) -> list[RunOutcome]:
        """One run on each 8-bit image. `disguise` and `spread` need a disguise for each."""
        x = x.cpu()
        runs = []

        for row, image_id in enumerate(image_ids(x).tolist()):
            disguise = Disguise() if disguises is None or self.tactic == "oars" else disguises[row]
            if self.tactic == "scatter":
                disguise = Scattered()

            rng = generator("queries", self.seed, image_id)
            sender = Sender(x[row : row + 1], int(y[row]), self.eps, self._conduct(disguise), f"{row}", rng)

            gap = _SHORT_GAP if disguise == Disguise() else self.queries // _REAL_TRIES
            runs.append(SEARCHES[self.search](sender, Tries(sender, gap), self.queries))

        return play(oracle, runs, x, eps=self.eps, queries=self.queries)

    def _conduct(self, disguise: Disguise) -> Conduct:
        is_spread = self.tactic in ("spread", "scatter") and disguise != Disguise()

        return Conduct(
            disguise,
            adapts=self.tactic == "oars",
            view_lasts=_VIEW_LASTS if is_spread else math.inf,
            id_lasts=self.id_lasts,
        )
