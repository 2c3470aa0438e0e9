"""Honest traffic for the monitor: repeats and copies, and streams that are alike by nature."""

import io
from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from benchmarks import common
from depthguard.data import corruptions

SIDE = 64  # of the streams that are made up here

_FRAMES_IN_A_SHOT = 30
_SENSOR_NOISE = 2 / 255


def _saved(picture: Image.Image, file_format: str, quality: int) -> Image.Image:
    file = io.BytesIO()
    picture.save(file, file_format, quality=quality)

    return Image.open(file).convert("RGB")


def _rescaled(picture: Image.Image, factor: float) -> Image.Image:
    return picture.resize([round(factor * side) for side in picture.size]).resize(picture.size)


COPIES: list[Callable[[Image.Image], Image.Image]] = [
    lambda picture: _saved(picture, "JPEG", 95),
    lambda picture: _saved(picture, "JPEG", 85),
    lambda picture: _saved(picture, "JPEG", 75),
    lambda picture: _saved(picture, "WEBP", 80),
    lambda picture: _rescaled(picture, 0.75),
    lambda picture: _rescaled(picture, 1.5),
]


def with_repeats(originals: Sequence[Image.Image], length: int) -> tuple[list[Image.Image], np.ndarray]:
    """The distinct pictures of a stream, and which of them each query is.

    Up to 60% of the queries are originals, and up to half of the rest are copies, at most six of one. The
    others are exact repeats, by Zipf's law.
    """
    random = np.random.default_rng(0)
    originals = originals[: round(0.6 * length)]
    n_copies = (length - len(originals)) // 2

    copies = []
    for original in originals:
        fewest = min(n_copies // len(originals) + 1, len(COPIES))
        for way in random.permutation(len(COPIES))[: random.integers(fewest, len(COPIES) + 1)]:
            if len(copies) < n_copies:
                copies.append(COPIES[way](original))

    pictures = [*originals, *copies]
    popularity = 1 / np.arange(1, len(pictures) + 1)
    repeats = random.choice(len(pictures), length - len(pictures), p=popularity / popularity.sum())

    return pictures, random.permutation(np.concatenate([np.arange(len(pictures)), repeats]))


def as_floats(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(pixels)).permute(0, 3, 1, 2) / 255


def unseen(name: str) -> np.ndarray:
    """The test rows of a data set."""
    return pixels_of(name, "test")[common.FITTING_ROWS :]


def pixels_of(name: str, part: str) -> np.ndarray:
    with np.load(common.data.find(f"{name}/{part}.npz")) as file:
        return file["x"]


def photographs(which: slice) -> list[Image.Image]:
    return [Image.open(path).convert("RGB") for path, _ in common.photos()[which]]


def captioned(count: int) -> Tensor:
    return corruptions.caption(as_floats(unseen("cifar10")[:count]), 1 / 6)


def framed(count: int) -> Tensor:
    return corruptions.borders(as_floats(unseen("cifar10")[:count]), 1 / 16)


def digits(count: int) -> Tensor:
    return as_floats(unseen("mnist")[:count])


def fixed_camera(count: int) -> Tensor:
    """One scene in changing light, with another object somewhere in each frame."""
    random = np.random.default_rng(0)
    scene = photographs(slice(-1, None))[0].resize((SIDE, SIDE))

    frames = []
    for pixels in unseen("cifar10")[:count]:
        side = int(random.integers(SIDE // 4, SIDE // 2))
        frame = scene.copy()
        frame.paste(
            Image.fromarray(pixels).resize((side, side)), random.integers(SIDE - side, size=2).tolist()
        )
        frames.append(np.asarray(frame) * random.uniform(0.7, 1))

    return _captured(frames)


def video(count: int) -> Tensor:
    """Shots that each pan over one photograph, by about 1% of the frame at a time."""
    frames = []
    for photograph in photographs(slice(-(count // _FRAMES_IN_A_SHOT + 1), None)):
        for step in range(_FRAMES_IN_A_SHOT):
            box = (2 * step, step, 2 * step + 180, step + 180)
            frames.append(np.asarray(photograph.resize((SIDE, SIDE), box=box)))

    return _captured(frames[:count])


def forms(count: int) -> Tensor:
    """One printed form, filled in with handwritten digits, and laid on the scanner a little askew."""
    random = np.random.default_rng(0)
    ink = unseen("mnist")[..., 0]

    pages = []
    for _ in range(count):
        page = Image.new("L", (256, 256), 255)
        draw = ImageDraw.Draw(page)

        for top, label in zip(range(20, 240, 45), ["Name", "Account", "Date", "Amount", "Code"], strict=True):
            draw.text((12, top + 10), label, fill=0, font_size=14)
            draw.rectangle((76, top, 244, top + 32), outline=0, width=2)
            for place in range(random.integers(2, 7)):
                page.paste(0, (80 + 26 * place, top + 2), Image.fromarray(random.choice(ink)))

        offset = random.integers(-4, 5, 2).tolist()
        page = page.rotate(random.uniform(-1, 1), Image.Resampling.BILINEAR, translate=offset, fillcolor=255)
        pages.append(np.asarray(page.resize((SIDE, SIDE)))[..., None])

    return _captured(pages)


def _captured(frames: list[np.ndarray]) -> Tensor:
    return corruptions.noise(as_floats(np.stack(frames).astype(np.float32)), _SENSOR_NOISE)
