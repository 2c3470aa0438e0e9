"""One image on the page: its pictures, who sent it, and why it is there, in plain words."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from depthguard.review.pictures import Pictures
from depthguard.review.sources import Placed

_SIGNALS_SHOWN = 2
_MOST_CLIENTS = 1000  # of one image, that are told apart

# What a group of signals has found when it raises the score.
_FINDINGS = {
    "confidence": "The model is unusually sure or unsure.",
    "depth": "Inside the model, it is unlike others of that class.",
    "texture": "Its fine grain is unlike that of clean images.",
    "tones": "Its colours are bent as no editor bends them.",
    "counter": "A tiny change would give another answer.",
    "pixels": "It has traces like those that attacks leave.",
    "witness": "A second network disagrees with the model.",
    "views": "The model changes its mind when the image is mirrored or smoothed.",
}


@dataclass(frozen=True)
class Card:
    entry: Placed
    pictures: Pictures | None  # None if the image is gone
    clients: Counter[str]

    @property
    def reasons(self) -> list[str]:
        entry = self.entry
        if entry.flagged:
            signals = self.pictures.signals if self.pictures else {}
            largest = sorted(signals, key=signals.__getitem__, reverse=True)[:_SIGNALS_SHOWN]
            findings = [
                _FINDINGS.get(name, f"The {name} signals are high.") for name in largest if signals[name] > 0
            ]

            return [f"At most {_one_in(entry.p_value)} honest images looks so like an attack.", *findings]

        if entry.disputed:
            return ["The model's answer is probably wrong. That is often an honest mistake."]

        return ["The monitor took it for a probe." if entry.probing else "Drawn at random from what passed."]


def cards_of(
    shown: Iterable[Placed], pictures: Mapping[object, Pictures], entries: Iterable[Placed]
) -> dict[object, Card]:
    """By identity. ``entries`` are all the verdicts, among which an image may come many times."""
    by_identity = {entry.identity: entry for entry in shown}
    clients: defaultdict[object, Counter[str]] = defaultdict(Counter)

    def clients_of(identity: object) -> Counter[str]:
        """A scan has no hashes, so the name of the copy tells that two rows are one image."""
        return clients[(identity in pictures and pictures[identity].file) or identity]

    for entry in entries:
        if entry.client is not None and entry.identity in by_identity:
            counts = clients_of(entry.identity)
            counts[entry.client if entry.client in counts or len(counts) < _MOST_CLIENTS else "others"] += 1

    return {key: Card(entry, pictures.get(key), clients_of(key)) for key, entry in by_identity.items()}


def _one_in(share: float) -> str:
    return f"1 in {int(1 / max(share, 1e-9)):,}"
