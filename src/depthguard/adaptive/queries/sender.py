"""How a run's queries go out: in what disguise, under which client id, and what follows a mark.

OARS (Feng et al. 2023) is to adapt and to resample. A mark raises the noise on every query until the marks
stop, and quiet lowers it again, so the noise settles at the smallest step that escapes a match. A query that
was refused is drawn again.

That fails against a mark that stays. So a search can also run on a disguise, such as the mirrored image,
whose marks do no harm. The real image is sent only when the disguise evades.
"""

import math
from dataclasses import dataclass

from torch import Generator, Tensor

from depthguard.adaptive.queries.disguises import Disguise, Scattered, gaussian_field
from depthguard.adaptive.queries.oracle import Answer, Client, Query
from depthguard.adaptive.queries.runs import Asking
from depthguard.attacks.budgets import within
from depthguard.numerics.norms import INF

_LEAST_NOISE = 1 / 255
_MOST_NOISE = 0.5
_NOISE_POINTS = 2  # along a side
_RISE = 1.25
_FADE = 0.975  # with _RISE, about one query in ten is marked once the noise has settled
_RESAMPLES = (0, 0.25, 0.5, 1)  # the noise on each sending of a real try, as a share of the budget


@dataclass(frozen=True)
class Conduct:
    disguise: Disguise
    adapts: bool = False  # whether marks raise the noise
    view_lasts: float = math.inf  # queries, before the disguise is drawn again
    id_lasts: float | None = None  # queries, before the next client id; None if the service has no ids


class Sender:
    """Sends variants of ``x``, which is 1×C×H×W and has the true label ``y``."""

    def __init__(self, x: Tensor, y: int, eps: float, conduct: Conduct, name: str, rng: Generator) -> None:
        self.x = x
        self.y = y
        self.eps = eps
        self.conduct = conduct
        self.name = name
        self.rng = rng

        self.sent = 0
        self.noise = 0.0
        self.view = conduct.disguise.draw(rng)
        self._view_since = 0
        self._is_burnt = False

    @property
    def is_hidden(self) -> bool:
        """Whether a probe differs from its candidate, which then still has to be sent."""
        return self.noise > 0 or self.conduct.disguise != Disguise()

    @property
    def is_stuck(self) -> bool:
        """Whether even the most noise has failed to shake off a mark."""
        return self.noise >= _MOST_NOISE

    def move_on(self) -> bool:
        """Draw the next view, if it is time. Answers from before it cannot be compared with later ones."""
        is_due = self.sent - self._view_since >= self.conduct.view_lasts
        has_to_restart = self._is_burnt and self.conduct.view_lasts < math.inf
        if not (is_due or has_to_restart):
            return False

        self.view = self.conduct.disguise.draw(self.rng)
        self._view_since = self.sent
        self._is_burnt = False
        return True

    def probe(self, candidate: Tensor) -> Asking[Answer]:
        """Ask about a candidate in disguise. If it is refused, ask again in a new view or noise."""
        while True:
            shown = self.view.show(candidate, self.rng)
            answer = yield from self._send(self._shaded(shown, self.noise))

            self._is_burnt |= answer.marked
            if answer.refused and isinstance(self.conduct.disguise, Scattered):
                self.move_on()
            elif self.conduct.adapts or answer.refused:
                self._adapt(answer.marked)

            if not answer.refused:
                return answer

    def submit(self, candidate: Tensor) -> Asking[Answer]:
        """Send the real thing. While only a mark stands in its way, resample it within the budget."""
        for share in _RESAMPLES:
            noisy = self._shaded(candidate, share * self.eps)
            answer = yield from self._send(within(self.x, noisy, INF, self.eps))
            if not (answer.refused or (answer.evades and answer.marked)):
                break

        return answer

    def _shaded(self, image: Tensor, deviation: float) -> Tensor:
        """Smooth grey noise moves every pixel as far as fine noise does, and disturbs the model far less."""
        if not deviation:
            return image

        spacing = max(image.shape[2:]) / _NOISE_POINTS
        return image + deviation * gaussian_field(image[:, :1], spacing, self.rng)

    def _adapt(self, marked: bool) -> None:
        if marked:
            self.noise = min(max(self.noise * _RISE, _LEAST_NOISE), _MOST_NOISE)
        else:
            self.noise *= _FADE

    def _send(self, image: Tensor) -> Asking[Answer]:
        query = Query(image, self.y, self._client())
        self.sent += 1

        return (yield query)

    def _client(self) -> Client:
        if self.conduct.id_lasts is None:
            return None

        return f"{self.name}-{int(self.sent // self.conduct.id_lasts)}"
