"""Edits that honest traffic has, at random strengths, so that a guard learns "aimed" and not "edited"."""

from collections.abc import Callable

from torch import Tensor

from depthguard.data import corruptions
from depthguard.detectors.fusion.renders.render import honest_render
from depthguard.numerics.norms import to_8_bit
from depthguard.numerics.rng import Rng

_EDITS: dict[str, Callable[[Tensor, Rng], Tensor]] = {
    "jpeg": lambda x, rng: corruptions.jpeg(x, rng.randint(55, 95)),
    "noise": lambda x, rng: to_8_bit(x + rng.log_uniform(1, 7) / 255 * rng.randn(*x.shape)),
    "blur": lambda x, rng: corruptions.blur(x, rng.uniform(0.3, 0.7)),
    "brightness": lambda x, rng: corruptions.brightness(x, rng.uniform(0.7, 1.3)),
    "sharpen": lambda x, rng: corruptions.sharpen(x, rng.uniform(0.2, 1.2)),
    "contrast": lambda x, rng: corruptions.contrast(x, rng.uniform(0.7, 1.5)),
    "palette": lambda x, rng: corruptions.palette(x, rng.count(32, 256)),
    "render": honest_render,
}
_WEIGHTS = {
    "jpeg": 3,
    "noise": 2,
    "blur": 1,
    "brightness": 1,
    "sharpen": 1.5,
    "contrast": 1.5,
    "palette": 1.5,
    "render": 6,
}

# Among the honest renders are plain frames.
TRAINED_EDITS = (*(name for name in _EDITS if name != "render"), "borders", "orientation")


def honest_edit(x: Tensor, rng: Rng) -> tuple[str, Tensor]:
    """The name of an edit, and the 8-bit images that it gives."""
    name = rng.weighted(_WEIGHTS)

    return name, _EDITS[name](x, rng)


def other_reading(x: Tensor, rng: Rng) -> Tensor:
    """What a check also scores of an honest file: a portrait on its side, or a cut-out on a ground."""
    if rng.chance(0.7):
        return x.rot90(rng.choice([1, 1, 2, 3]) if x.shape[2] == x.shape[3] else 2, (2, 3))

    return corruptions.cut_out(x, rng.uniform(0.8, 1.3), ground=rng.randint(0, 1))
