"""Someone else's step from a picture to a model's input: the user's own function, or a hub library's.

Guards and attacks work on pixels in [0, 1]. So any normalisation in the function is measured and undone,
and is applied again inside each call of the model.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from depthguard.errors import DepthguardError, first_line
from depthguard.models.resizing import Resize, Size, as_picture, as_pixels
from depthguard.numerics.norms import to_8_bit

PictureFunction = Callable[[Image.Image], Any]
Channels = tuple[float, ...]

# Most pipelines scale the shorter side first, which makes a huge picture of a narrow strip.
MOST_ASPECT = 200

_PATTERN_SIZES = ((301, 450), (643, 480), (96, 96))
_COLOURS = ("black", "white", "red", "lime", "blue", "cyan", "magenta", "yellow")
_SLACK = 0.3  # a bicubic or Lanczos filter on floats overshoots black and white by less than this
_ROUNDING = 1e-5  # what undoing a normalisation leaves of an 8-bit value
_SAME_LEVELS = 2  # builds of one library differ by this much
_FORMS = "return a PIL picture, a uint8 H×W×C array, or a float C×H×W tensor in [0, 1]"

_one_at_a_time = threading.RLock()


class FunctionFailed(DepthguardError):
    """The message holds what the function raised, which is not for a sender."""


@dataclass(frozen=True)
class MeasuredFunction:
    """A function, and the range of what it gives in each channel. All of this is in the order RGB."""

    function: PictureFunction
    black: Tensor
    gain: Tensor  # white less black
    gives_bgr: bool = False
    slack: float = _SLACK  # by which a picture may overshoot that range, and be clipped

    @classmethod
    def of(cls, function: PictureFunction, mode: str = "RGB", *, by_colours: bool = False) -> Self:
        """From a black and a white picture, or from all the pure colours that the function takes."""
        flats = {}
        for colour in _COLOURS if by_colours else _COLOURS[:2]:
            try:
                flats[colour] = _centre(_output(function, Image.new(mode, _PATTERN_SIZES[0][::-1], colour)))
            except FunctionFailed:
                if not by_colours or (colour == _COLOURS[-1] and not flats):
                    raise

        gives_bgr = "red" in flats and "lime" in flats and _is_reversed(flats["red"], flats["lime"])
        values = torch.stack(list(flats.values()))
        values = values.flip(1) if gives_bgr else values

        if ((values >= -_ROUNDING) & (values <= 1 + _ROUNDING)).all():
            return cls(function, torch.zeros(1, 1, 1), torch.ones(1, 1, 1), gives_bgr)

        black, white = values.aminmax(dim=0) if by_colours else values
        if not (white > black).all():
            raise DepthguardError(
                "it does not scale every picture alike: move its normalisation into the model"
            )

        # If it depends on the picture's content, what lies beyond the range is no mere overshoot.
        is_plain = "black" in flats and torch.equal(values[0], black)
        if by_colours and not is_plain:
            speckled = _output(function, _strong_colours(mode)).flatten(1)
            darkest, brightest = (speckled.flip(0) if gives_bgr else speckled).aminmax(dim=1)
            black = black.minimum(darkest.view_as(black))
            white = white.maximum(brightest.view_as(white))

        if (black == black[0]).all() and (white == white[0]).all():
            black, white = black[:1], white[:1]

        return cls(function, black, white - black, gives_bgr, _SLACK if is_plain else 1 / 255)

    @property
    def normalisation(self) -> tuple[Channels, Channels] | None:
        """The mean and std that the function applies, if any."""
        if not self.black.any() and (self.gain == 1).all():
            return None

        return _tidy(-self.black / self.gain), _tidy(1 / self.gain)

    def __call__(self, picture: Image.Image) -> Tensor:
        if max(picture.size) > MOST_ASPECT * min(picture.size):
            raise DepthguardError(
                f"it is too narrow, at {picture.width}×{picture.height}; one side may be {MOST_ASPECT} times "
                "the other at most, so crop it"
            )

        output = _output(self.function, picture)
        if len(self.black) not in (1, len(output)):
            raise DepthguardError(
                f"the preprocessing gives it {len(output)} channel(s), and others {len(self.black)}"
            )

        pixels = ((output.flip(0) if self.gives_bgr else output) - self.black) / self.gain
        if not ((pixels > -self.slack) & (pixels < 1 + self.slack)).all():
            raise DepthguardError(
                "the preprocessing gives values beyond those of black and white: make it return pixels in "
                "[0, 1], and give --mean and --std or normalise in the model"
            )

        levels = to_8_bit(pixels)
        return torch.where((pixels - levels).abs() < _ROUNDING, levels, pixels).clamp(0, 1).contiguous()

    def on_patterns(self, mode: str = "RGB") -> list[Tensor]:
        """Its pixels for a few fixed pictures, which differ in shape."""
        return [self(pattern_picture(size, mode)) for size in _PATTERN_SIZES]


@dataclass(frozen=True, eq=False)
class OwnFunction(Resize):
    """``preprocess=``. A guard file holds what the function made of the patterns, and never the function."""

    name: str
    patterns: list[Tensor]  # uint8
    by_colours: bool = True  # how it is measured. Guards of earlier releases took no note of BGR
    measured: MeasuredFunction | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, function: Any) -> Self:
        if not callable(function) or isinstance(function, type):
            raise DepthguardError(f"preprocess={function!r}: give a function that takes a PIL picture")

        name = getattr(function, "__name__", type(function).__name__)
        try:
            with torch.random.fork_rng(devices=[]):
                measured = MeasuredFunction.of(partial(_call_safely, function), by_colours=True)
                patterns, *repeats = (as_levels(measured.on_patterns()) for _ in range(8))
        except DepthguardError as error:
            raise DepthguardError(f"cannot use {name} as the preprocessing: {error}") from error

        if not all(are_alike(patterns, repeat) for repeat in repeats):
            raise DepthguardError(
                f"cannot use {name} as the preprocessing: it gives other pixels each time; give the one that "
                "the service uses, without random augmentation"
            )

        return cls(name, patterns, True, measured)

    def __call__(self, picture: Image.Image, size: Size | None) -> Tensor:
        assert self.measured is not None  # a guard is not opened without it
        return self.measured(picture)

    def __str__(self) -> str:
        return f"the function {self.name}"

    @property
    def channels(self) -> int:
        return len(self.patterns[0])

    @property
    def size(self) -> Size | None:
        return common_size(self.patterns)

    def agrees_with(self, other: Resize) -> bool:
        return isinstance(other, OwnFunction) and are_alike(self.patterns, other.patterns)

    def require_same_pixels(self) -> None:
        assert self.measured is not None
        if not are_alike(self.patterns, as_levels(self.measured.on_patterns())):
            raise DepthguardError(
                f"{self} makes other pixels than at the fit: restore it, or fit a new guard"
            )

    def measured_as(self, stored: "OwnFunction") -> "OwnFunction":
        """The same function, measured in the way of a stored guard."""
        assert self.measured is not None
        if self.by_colours == stored.by_colours:
            return self

        measured = MeasuredFunction.of(self.measured.function, by_colours=stored.by_colours)
        return replace(
            self, patterns=as_levels(measured.on_patterns()), by_colours=stored.by_colours, measured=measured
        )

    def picture_mode(self, usual: str) -> str:
        """A function that turns colour into the model's channels gets colour."""
        return "RGB" if self.channels == Image.getmodebands(usual) else usual


def _call_safely(function: PictureFunction, picture: Image.Image) -> Any:
    """It may change its picture, and may not expect the threads on which files are read."""
    is_fresh = bool(getattr(picture, "tile", None))  # opened for it, and not yet decoded

    with _one_at_a_time:
        return function(picture if is_fresh else picture.copy())


def common_size(images: list[Tensor]) -> Size | None:
    """None if they differ, as they do when the aspect ratio is kept."""
    sizes = {(image.shape[1], image.shape[2]) for image in images}

    return sizes.pop() if len(sizes) == 1 else None


def pattern_picture(size: Size, mode: str = "RGB") -> Image.Image:
    """Fine noise on a ramp. Guard files depend on it, so it uses no library's random numbers."""
    height, width = size
    channel, row, column = torch.meshgrid(*map(torch.arange, (3, height, width)), indexing="ij")

    place = (channel * height + row) * width + column
    noise = (place * place % 65521 * 251 + place * 97) % 128
    ramp = 64 * row // height + 64 * column // width

    return as_picture((noise + ramp) / 255).convert(mode)


def _strong_colours(mode: str) -> Image.Image:
    """Light and dark, with each channel often at an end of its range, at a scale that outlasts a resize."""
    blocks = pattern_picture((12, 12)).point(lambda level: (0, 0, 255, level)[level % 4])

    return blocks.resize(_PATTERN_SIZES[0][::-1], Image.Resampling.NEAREST).convert(mode)


def _output(function: PictureFunction, picture: Image.Image) -> Tensor:
    """What the function returns, as C×H×W floats. Whole numbers are levels."""
    try:
        returned = function(picture)
    except DepthguardError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__} ({first_line(error)[:120]})"
        raise FunctionFailed(f"the preprocessing raised {reason} on a PIL picture") from error

    if isinstance(returned, Image.Image) and returned.mode in ("L", "LA", "RGB", "RGBA"):
        return as_pixels(returned)

    values = returned.detach().cpu().numpy() if torch.is_tensor(returned) else returned
    if not isinstance(values, np.ndarray):
        raise DepthguardError(f"the preprocessing returned a {type(returned).__name__}; {_FORMS}")

    planes = _as_planes(values)
    if values.dtype == np.uint8:
        return torch.from_numpy(planes / np.float32(255))

    return torch.from_numpy(planes)


def _as_planes(values: np.ndarray) -> np.ndarray:
    """The channels are the axis that is short. A batch of one is its image."""
    image = values[0] if values.ndim == 4 and len(values) == 1 else values
    if image.ndim == 2:
        image = image[None]

    if image.ndim != 3 or not image.size or not (image.dtype == np.uint8 or image.dtype.kind == "f"):
        shape = "×".join(map(str, values.shape))
        raise DepthguardError(f"the preprocessing returned {values.dtype} values of shape {shape}; {_FORMS}")

    if image.shape[2] <= 4 < image.shape[0]:
        image = image.transpose(2, 0, 1)

    return image.astype(np.float32, order="C")


def _is_reversed(red: Tensor, green: Tensor) -> bool:
    """These two differ in the green channel, and in the red one, wherever that is."""
    change = (red - green).abs()

    return len(change) == 3 and bool(change[2] > change[0])


def _centre(image: Tensor) -> Tensor:
    return image[:, image.shape[1] // 2, image.shape[2] // 2].view(-1, 1, 1)


def as_levels(images: list[Tensor]) -> list[Tensor]:
    return [image.mul(255).round().to(torch.uint8) for image in images]


def are_alike(ours: list[Tensor], theirs: list[Tensor]) -> bool:
    if [image.shape for image in ours] != [image.shape for image in theirs]:
        return False

    return all((a.int() - b.int()).abs().max() <= _SAME_LEVELS for a, b in zip(ours, theirs, strict=True))


def _tidy(values: Tensor) -> Channels:
    """Without float32's rounding error: 0.485, not 0.48500001."""
    return tuple(float(f"{value:.6g}") + 0.0 for value in values.flatten().tolist())
