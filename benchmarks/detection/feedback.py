"""What a reviewer's marks teach a guard for photographs of clothes, at 1% false alarms.

The first guard never trained on the family `colour`, nor on a seller's badge. The marks are 30 such
attacks, and the 30 badges that it scores highest. Each guard is tested on attacks and badges without a mark.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

import depthguard as dg
from benchmarks import common
from benchmarks.detection.clothing import (
    HOLDOUT,
    IMAGES,
    attack_cache,
    holdout_and_reference,
    load_model,
    photographs,
    plain_specs,
)
from depthguard.attacks.registry import Attack
from depthguard.data.arrays import to_uint8
from depthguard.data.imageset import ImageSet

FAMILY = "colour"
FIRST_IMAGES = IMAGES.default  # that `uploads` attacks, so that its attacks serve here too
MORE_IMAGES = 24  # at a time
WRONG_EVERY = 10


def with_badge(images: ImageSet) -> list[Image.Image]:
    """A price, in white on a red disc, somewhere in the middle of each file."""
    rng = np.random.default_rng(0)

    pictures = []
    for row in images.rows.tolist():
        picture = Image.open(images.file(row)).convert("RGB")
        radius = min(picture.size) / 8
        centre = (rng.uniform(0.3, 0.7, 2) * picture.size).tolist()

        draw = ImageDraw.Draw(picture)
        draw.circle(centre, radius, "red", "yellow", round(radius / 10))
        draw.text(centre, f"${rng.integers(5, 60)}", "white", ImageFont.load_default(0.8 * radius), "mm")
        pictures.append(picture)

    return pictures


def successes(guard: dg.Guard, spec: str, chunks: list[ImageSet], fewest: int, out: Path) -> np.ndarray:
    """From as many of the chunks as it takes."""
    found = []
    for images in chunks:
        attacked = attack_cache(guard, out).attack(images, Attack.parse(spec))
        found.append(attacked.x[attacked.success])
        if sum(map(len, found)) >= fewest:
            break

    return np.concatenate(found)


def write_marks(folder: Path, attacks: np.ndarray, honest: list[Image.Image], *, with_errors: bool) -> Path:
    rows = ["file,verdict"]
    for number, picture in enumerate([*map(Image.fromarray, attacks), *honest]):
        is_wrong = with_errors and number % WRONG_EVERY == 0
        picture.save(folder / f"{number}.png")
        rows.append(f"{number}.png,{'attack' if (number < len(attacks)) != is_wrong else 'honest'}")

    (folder / "marks.csv").write_text("\n".join(rows))
    return folder / "marks.csv"


def learn_and_test(holdout: int, clean: int, marks: int, device: torch.device, out: Path) -> dict[str, Any]:
    classifier = load_model(device)
    data = holdout_and_reference(holdout, out)
    test = photographs("test", clean, classifier)

    def fit(feedback: Path | None = None) -> dg.Guard:
        return dg.Guard(classifier, fpr=0.01).fit(
            *data, feedback=feedback, without=[FAMILY], cache=out / "cache"
        )

    first = fit()
    first_images = min(FIRST_IMAGES, len(test) // 2)
    chunks = [test[:first_images], *test[first_images:].chunks(MORE_IMAGES)]

    others = []
    for spec in plain_specs():
        if Attack.parse(spec).method.family == FAMILY:
            of_the_family = successes(first, spec, chunks, 100 * marks // 30, out)
        else:
            others.append(successes(first, spec, chunks[:1], 0, out))

    # The marks on the badge come from the later half of the photographs, and the test from the earlier.
    tested_badges, reviewed = with_badge(test[: len(test) // 2]), with_badge(test[len(test) // 2 :])
    seen = first.check(reviewed)
    false_alarms = [reviewed[row] for row in np.argsort(-seen.score)[:marks]]

    guards = {"No marks": first}
    for name, with_errors in {"With the marks": False, "A tenth of them wrong": True}.items():
        with TemporaryDirectory() as folder:
            guards[name] = fit(
                write_marks(Path(folder), of_the_family[:marks], false_alarms, with_errors=with_errors)
            )

    pixels = to_uint8(test[: len(test) // 2].load())
    figures = {}
    for name, guard in guards.items():
        figures[name] = {
            "family": guard.check(of_the_family[marks:]).flagged.tolist(),
            "others": [guard.check(x).flagged.mean() for x in others if len(x)],
            "badge": guard.check(tested_badges).flagged.tolist(),
            "clean": guard.check(pixels).flagged.tolist(),
        }

    return {"guards": figures, "reviewed": len(reviewed), "flagged": int(seen.flagged.sum())}


def main() -> None:
    parser = common.parser(__doc__)
    common.add_sizes(
        parser,
        holdout=HOLDOUT,
        clean=common.Size(981, 40, "test photographs"),
        marks=common.Size(30, 2, "of each kind"),
    )
    options = parser.parse_args()

    case = (options.holdout, options.clean, options.marks, torch.device(options.device), options.out)
    (run,) = common.measure(learn_and_test, [case], options.out / "feedback")
    guards = run["guards"].values()
    missed = ~np.array(run["guards"]["No marks"]["family"])

    def row(title: str, key: str, among: Any = slice(None)) -> list[Any]:
        values = [np.array(guard[key])[among] for guard in guards]
        return [f"{title}, of {len(values[0])}", *(100 * float(flags.mean()) for flags in values)]

    rows = [
        row(f"`{FAMILY}` caught", "family"),
        row("Of the first guard's misses", "family", missed),
        row("The other plain attacks of `uploads`, as a mean", "others"),
        row("Photographs with the badge flagged", "badge"),
        row("Clean photographs flagged", "clean"),
    ]
    common.table(["At 1% (%)", *run["guards"]], rows, "Feedback")
    print(f"The first guard flagged {run['flagged']} of the {run['reviewed']} reviewed badges.")
