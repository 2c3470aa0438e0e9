import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from depthguard.cli.model_options import ModelFlags, takes_model
from depthguard.cli.options import (
    Adversarial,
    Cutoff,
    Honest,
    Protect,
    Reference,
    by_name,
    check_guard_output,
)
from depthguard.cli.terminal import say
from depthguard.errors import DepthguardError


@takes_model
def fit(
    model: ModelFlags,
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
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="Marks from `review`: a table of file and verdict. May be repeated."
        ),
    ] = None,
    honest: Honest = None,
    force: Annotated[
        bool, typer.Option("--force", help="With --like: go on without data that the old guard learnt from.")
    ] = False,
    fpr: Annotated[
        float | None, typer.Option(help="The share of clean images that may be flagged; 0.05 by default.")
    ] = None,
    per_class: Annotated[bool | None, typer.Option(help="Keep to --fpr within each predicted class.")] = None,
    protect: Protect = None,
    cutoff: Cutoff = None,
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
    from depthguard.api.guard import Guard, fitted, unfitted
    from depthguard.cli.side_by_side import disputes_text, show_side_by_side
    from depthguard.guard.file.stored import StoredGuard

    check_guard_output(out, like, data, reference, *model.files, *feedback or (), *adversarial or ())
    for folder in honest or ():
        if not folder.exists():
            raise DepthguardError(f"{folder} does not exist: check the path in --honest")

    if like is None:
        usual = Guard(model.classifier(), witness=model.named_witness())
    else:
        stored = StoredGuard(like)
        usual = unfitted(*model.remembered(stored, to_refit=True), stored.record)

    spec = _with_effort(detector or usual.detector, effort, is_inherited=detector is None)
    guard = Guard(
        usual.classifier,
        spec,
        usual.fpr if fpr is None else fpr,
        usual.seed if seed is None else seed,
        per_class=usual.per_class if per_class is None else per_class,
        witness=usual.witness,
        protect=protect or usual.protect,
        cutoff=usual.cutoff if cutoff is None else cutoff,
    )

    with _cache_folder(cache, out) as folder:
        guard.fit(
            data, reference, adversarial=adversarial, feedback=feedback, like=like, cache=folder, force=force
        )
        guard.save(out)

    _show_facts(guard.describe())
    say(disputes_text(guard))
    for line in fitted(guard).detector.summary():
        say(line)
    show_side_by_side(guard, like, feedback or [], by_name(honest))
    say(f"Wrote {out}: {spec}, flagging about {guard.fpr * 100:g}% of clean images. Keep the file secret.")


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
        rule = f", from a summed probability of {facts['cutoff']:g}" if facts["cutoff"] else ""
        say(f"Protected, and never flagged{rule}: " + ", ".join(facts["protected"]))

    if facts["uneven"]:
        say(f"Classes with a higher threshold, as one would flag them too often: {facts['uneven']}")

    for note in facts["details"].get("left out", ()):
        say(f"Left out: {note}")
