"""Tone signals: how unevenly each colour channel follows the brightness, from one tone to the next.

In a photograph, fine detail is shading, which moves all three channels alike. A curve that is applied to a
channel scales its detail by the curve's slope at each tone. An editor's curves are smooth, and those of an
attack on colour are not. The model is not run.
"""

from dataclasses import dataclass

from torch import Tensor

from depthguard.detectors.base import FitContext
from depthguard.detectors.fusion.groups.base import Observation, SignalGroup

_TONES = 40
_SPACINGS = (1, 2, 3, 4)  # in tones
_FAINT = 3 / 255  # detail under this is mostly noise
_EDGE = 12 / 255  # and over this, mostly a change of colour
_PRIOR = 2  # pixels' worth of a slope of 1
_ENOUGH = 20  # pixels' worth, at which a tone counts half


@dataclass
class Tones(SignalGroup):
    name = "tones"

    @classmethod
    def obstacle(cls, context: FitContext) -> str | None:
        channels, height, width = context.clean.shape

        return None if channels == 3 and min(height, width) >= 3 else "the images are not in colour"

    def __call__(self, seen: Observation) -> list[Tensor]:
        slope, weight = slopes(seen.x)

        signals = []
        for spacing in _SPACINGS:
            bend = slope[..., 2 * spacing :] - 2 * slope[..., spacing:-spacing] + slope[..., : -2 * spacing]
            trust = weight[..., 2 * spacing :] * weight[..., spacing:-spacing] * weight[..., : -2 * spacing]
            signals.append(((bend.square() + 1e-3).log() * trust).sum((1, 2)) / (trust.sum((1, 2)) + 1e-3))

        return signals


def slopes(x: Tensor) -> tuple[Tensor, Tensor]:
    """N × channels × tones: the regression of a channel's detail on the mean's, and how well it is known."""
    across = (x[..., 1:-1, 2:] - x[..., 1:-1, :-2]).flatten(2)
    down = (x[..., 2:, 1:-1] - x[..., :-2, 1:-1]).flatten(2)
    products = across * across.mean(1, keepdim=True) + down * down.mean(1, keepdim=True)

    energy = products.mean(1, keepdim=True)
    heed = 1 / ((energy + _FAINT**2) * (1 + energy / _EDGE**2))

    # Each pixel is shared between the two tones around its value.
    position = x[..., 1:-1, 1:-1].flatten(2) * (_TONES - 1)
    below = position.detach().nan_to_num().floor().clamp(0, _TONES - 2)
    share = position - below

    def by_tone(values: Tensor) -> Tensor:
        sums = x.new_zeros(x.shape[0], x.shape[1], _TONES).scatter_add(2, below.long(), values * (1 - share))
        return sums.scatter_add(2, below.long() + 1, values * share)

    support = by_tone(heed * energy)

    return (by_tone(heed * products) + _PRIOR) / (support + _PRIOR), support / (support + _ENOUGH)
