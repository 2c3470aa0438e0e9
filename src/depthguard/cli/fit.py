import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from depthguard.cli.model_options import ModelOptions, takes_model
from depthguard.cli.options import Adversarial, Protect, Reference, check_guard_output
from depthguard.cli.terminal import say
from depthguard.errors import warn

if TYPE_CHECKING:
    from depthguard.guard.guard import Guard


@takes_model
def fit(
    model: ModelOptions,
    data: Annotated[Path, typer.Option(help="Clean images that the model was not trained on.")],
    out: Annotated[Path, typer.Option(help="The guard file to write.")],
    reference: Reference = None,
    like: Annotated[
        Path | None,
        typer.Option(metavar="GUARD", help="Repeat this guard's model and settings, except those given."),
    ] = None,
    detector: Annotated[
        str | None, typer.Option(metavar="SPEC", help="name[:key=value,...]; fusion by default.")
    ] = None,
    effort: Annotated[
        str | None,
        typer.Option(metavar="quick|normal|thorough", help="Short for the detector's option effort=."),
    ] = None,
    adversarial: Adversarial = None,
    feedback: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Marks from `review`: a table of file and verdict.")
    ] = None,
    fpr: Annotated[
        float | None, typer.Option(help="The share of clean images that may be flagged; 0.05 by default.")
    ] = None,
    per_class: Annotated[bool | None, typer.Option(help="Keep to --fpr within each predicted class.")] = None,
    protect: Protect = None,
    seed: Annotated[
        int | None, typer.Option(help="The same seed and data give the same result; 0 by default.")
    ] = None,
    cache: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Keep work here, to resume after a kill. By default OUT.fit-cache, removed on success.",
        ),
    ] = None,
) -> None:
    """Fit a guard to a model and calibrate it on clean images."""
    from depthguard.guard.guard import Guard, fitted

    check_guard_output(out, like, data, reference, feedback, *model.files, *adversarial or ())
    usual = (
        Guard(model.classifier())
        if like is None
        else _guard_like(like, model, bool(adversarial), bool(feedback))
    )

    spec = _with_effort(detector or usual.detector, effort, is_inherited=detector is None)
    guard = Guard(
        usual.classifier,
        spec,
        usual.fpr if fpr is None else fpr,
        usual.seed if seed is None else seed,
        per_class=usual.per_class if per_class is None else per_class,
        protect=protect or usual.protect,
    )

    with _cache_folder(cache, out) as folder:
        guard.fit(data, reference, adversarial=adversarial, feedback=feedback, like=like, cache=folder)
        guard.save(out)

    _show_facts(guard.describe())
    for line in fitted(guard).detector.summary():
        say(line)
    say(f"Wrote {out}: {spec}, flagging about {guard.fpr * 100:g}% of clean images. Keep the file secret.")


def _guard_like(path: Path, given: ModelOptions, has_adversarial: bool, has_feedback: bool) -> "Guard":
    """Not yet fitted, with that guard's choices."""
    from depthguard.guard.file.stored import StoredGuard
    from depthguard.guard.guard import unfitted
    from depthguard.guard.remembered import load_like

    record = StoredGuard(path).record
    if "adversarial" in record.images and not has_adversarial:
        warn(f"{path} also learnt from files of attacks, which it does not hold: give --adversarial again")
    if "feedback" in record.images and not has_feedback:
        warn(f"{path} also learnt from marked images, which it does not hold: give --feedback again")

    classifier = load_like(record.model, "model", path, given.model.description(), given.device)
    if record.witness is None:
        witness = given.named_witness()
    else:
        witness = load_like(record.witness, "witness", path, given.witness.description(), given.device)

    return unfitted(classifier.with_witness(witness).with_stand_in(given.named_stand_in()), record)


def _with_effort(spec: str, effort: str | None, *, is_inherited: bool) -> str:
    if effort is None:
        return spec
    if is_inherited:
        spec = re.sub(r"(?<=[:,])\s*effort\s*=[^,]*,?", "", spec).rstrip(":,")

    separator = "," if ":" in spec else ":"
    return f"{spec}{separator}effort={effort}"


@contextmanager
def _cache_folder(given: Path | None, out: Path) -> Iterator[Path]:
    """A folder that the user named is theirs to remove. Ours stays only if it holds unfinished work."""
    if given is not None:
        yield given
        return

    folder = out.with_name(f"{out.name}.fit-cache")
    try:
        yield folder
    except BaseException:
        with suppress(OSError):
            folder.rmdir()
        raise

    shutil.rmtree(folder, ignore_errors=True)


def _show_facts(facts: dict[str, Any]) -> None:
    accuracy = facts["model"]["accuracy"]
    if accuracy is None:
        say("Clean accuracy: unknown, as the data has no labels")
    elif facts["witness"] is None or facts["witness"]["accuracy"] is None:
        say(f"Clean accuracy: {accuracy:.1%}")
    else:
        say(f"Clean accuracy: {accuracy:.1%}, and the witness's {facts['witness']['accuracy']:.1%}")

    parts = [f"{count} {part}" for part, count in facts["images"].items() if count]
    say("Images: " + ", ".join(parts))

    if facts["per_class"] is not None:
        pooled = len(facts["per_class"]["pooled"])
        alone = facts["model"]["classes"] - pooled
        sharing = f", and {pooled} are pooled, for want of calibration images" if pooled else ""
        say(f"Per class: {alone} classes have a threshold of their own{sharing}")

    if facts["protected"]:
        say("Protected, and never flagged: " + ", ".join(facts["protected"]))

    if facts["uneven"]:
        say(f"Classes with a higher threshold, as one would flag them too often: {facts['uneven']}")

    for note in facts["details"].get("left out", ()):
        say(f"Left out: {note}")
