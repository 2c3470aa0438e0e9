"""A field, an action and a region, drawn at random and joined."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from depthguard.detectors.fusion.renders import actions, fields, regions
from depthguard.detectors.fusion.renders.actions import Action
from depthguard.detectors.fusion.renders.fields import Field
from depthguard.detectors.fusion.renders.regions import Region
from depthguard.numerics.norms import to_8_bit
from depthguard.numerics.rng import Rng

_SMALL_REGIONS = (regions.spots, regions.frame, regions.lines, regions.scatter, regions.sensitive)
_FINE_FIELDS: dict[Callable[[Tensor, Rng], Field], float] = {fields.pixels: 5, fields.grid: 1}
_MOST_BOOST = 13  # enough to take a pixel from black to white

# The fields of honest edits.
_GRAINS = (fields.pixels, fields.band, fields.cosines, fields.stripes)
_SHADINGS: tuple[Callable[[Tensor, Rng], Field], ...] = (
    fields.constant,
    partial(fields.grid, finest=3),
    partial(fields.tones, finest=3),
)


@dataclass(frozen=True)
class Render:
    """Made for one batch of images."""

    field: Field
    action: Action
    region: Region
    boost: float = 1.0  # a small region may change more

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one image's parameters."""
        return (self.action.planes, *self.field.shape)

    @property
    def resembles(self) -> frozenset[str]:
        """The families of attack that it is like. A small region is its most striking part."""
        if self.region.resembles:
            return self.region.resembles

        return self.action.resembles or self.field.resembles

    def __call__(self, x: Tensor, parameters: Tensor, strength: Tensor) -> Tensor:
        """``strength`` is N × 1 × 1 × 1, from 0 for no change to 1 for the most."""
        values = self.field.spread(parameters) * strength * self.boost
        changed = self.action.apply(x, values)

        return torch.lerp(x, changed, self.region.mask).clamp(0, 1)


def draw_render(x: Tensor, rng: Rng, gradient: Callable[[], Tensor]) -> Render:
    """``gradient`` gives the model's gradient at ``x``, and is called only if a region needs it."""
    place = rng.weighted(regions.REGIONS)
    region = place(gradient() if place is regions.sensitive else x, rng)

    if place in _SMALL_REGIONS:
        # Only a fine field has room to vary inside a small region.
        field = rng.weighted(_FINE_FIELDS)(x, rng)
        action = actions.add(x, field, rng)
    else:
        field = rng.weighted(fields.FIELDS)(x, rng)
        action = rng.weighted(actions.ACTIONS)(x, field, rng)

    share = float(region.mask.mean()) + 1e-6
    boost = 1.5 * share**-0.7 if place in _SMALL_REGIONS else share**-0.4
    return Render(field, action, region, min(boost, _MOST_BOOST))


def noise_render(x: Tensor, rng: Rng) -> Render:
    """A value added to every pixel."""
    field = fields.pixels(x, rng)

    return Render(field, actions.add(x, field, rng), regions.whole(x, rng))


def curve_render(x: Tensor, rng: Rng) -> Render:
    """Tone curves over the whole image."""
    field = fields.tones(x, rng)

    return Render(field, actions.add(x, field, rng), regions.whole(x, rng))


def family_of(resembles: frozenset[str]) -> str:
    """The one family under which to count attacks that resemble these."""
    telling = ("sparse", "patch", "flow", "colour", "smooth", "iterated", "edits")

    return next((family for family in telling if family in resembles), min(resembles))


def honest_render(x: Tensor, rng: Rng) -> Tensor:
    """``x`` after a render that was left random, of a kind and strength that an editor or a camera gives."""
    kind = rng.weighted({"overall": 5, "grain": 1.5, "overlay": 2})

    if kind == "overlay":
        region = rng.choice([regions.spots, regions.frame, regions.lines])(x, rng)
        grey = rng.rand(len(x), 1, 1, 1).mul(2).sub(0.5).clamp(0, 1)
        colour = grey if rng.chance(0.6) else rng.rand(*x.shape[:2], 1, 1)
        opacity = min(rng.uniform(0.3, 2), 1)
        return to_8_bit(torch.lerp(x, colour, opacity * region.mask))

    if kind == "grain":
        field = rng.choice(_GRAINS)(x, rng)
        action = rng.choice([actions.add, actions.multiply])(x, field, rng)
        strength = rng.log_uniform(0.05, 0.3)
    else:
        field = rng.choice(_SHADINGS)(x, rng)
        action = rng.choice(list(actions.ACTIONS))(x, field, rng)
        strength = rng.uniform(0.3, 1.2)
        if action.resembles and "flow" in action.resembles:
            strength /= 1 + 0.1 * field.grain  # a smooth field may move pixels far, and an editor does not

    render = Render(field, action, regions.whole(x, rng))
    parameters = 2 * rng.rand(len(x), *render.shape) - 1
    return to_8_bit(render(x, parameters, x.new_full((len(x), 1, 1, 1), strength)))
