from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from depthguard.cli.model_options import ModelFlags, takes_model
from depthguard.cli.options import GuardFile, check_guard_output
from depthguard.cli.terminal import complain, say

if TYPE_CHECKING:
    import numpy as np

    from depthguard.guard.renewal import Renewal


@takes_model
def calibrate(
    model: ModelFlags,
    guard: GuardFile,
    data: Annotated[Path, typer.Option(help="Fresh clean images that the model was not trained on.")],
    fpr: Annotated[float | None, typer.Option(help="A new false-alarm rate; the guard's by default.")] = None,
    per_class: Annotated[
        bool | None, typer.Option(help="Keep to the rate within each predicted class; as before by default.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write here, and leave GUARD as it is.")] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Take the images even if they look few, filtered or odd.")
    ] = False,
) -> None:
    """Renew a guard's threshold on fresh clean images, without a refit.

    If they are far fewer than the old ones, or score unlike them, GUARD is left as it is, with the status 1.
    """
    from depthguard.api.guard import Guard, fitted, guard_of
    from depthguard.cli.side_by_side import disputes_text
    from depthguard.guard.fitting import recalibrate
    from depthguard.guard.renewal import assess_renewal

    out = out or guard
    check_guard_output(out, data, *model.files)
    old = model.guard(guard)

    fpr = old.fpr if fpr is None else fpr
    per_class = old.per_class if per_class is None else per_class
    renewed, labels = recalibrate(fitted(old), data, fpr, per_class)
    new = guard_of(renewed, Guard)
    renewal = assess_renewal(fitted(old), renewed, labels)

    say(
        f"The old threshold flags {renewal.flagged_before / len(labels):.1%} of these {len(labels)} images, "
        f"against a promised {old.fpr * 100:g}%."
    )
    _show_effect(renewal)

    move = f"from {_span(old.thresholds)} to {_span(new.thresholds)}"
    if renewal.spoils and not force:
        complain(f"Left {guard} as it is: {renewal.reason}. Give a larger, unfiltered sample, or --force.")
        raise typer.Exit(1)
    if renewal.concern and not force and out.resolve() == guard.resolve():
        complain(
            f"Left {guard} as it is: {renewal.reason}. The threshold would move {move}. "
            "Scan and review them; if they are clean and typical, give --force, or --out for a new file."
        )
        raise typer.Exit(1)

    new.save(out)
    if renewal.concern:
        complain(f"warning: {renewal.reason}")
    say(disputes_text(new))
    say(f"Wrote {out}: the threshold moved {move}, flagging about {new.fpr * 100:g}% of clean images.")


def _show_effect(renewal: "Renewal") -> None:
    if renewal.flagged_before:
        kept = renewal.still_flagged
        before = renewal.flagged_before
        say(f"The new one keeps {kept} of those {before} flags ({kept / before:.0%}).")

    if renewal.detection is not None:
        old, new = renewal.detection
        say(f"Detection of the attacks held out at the fit goes from {old:.0%} to {new:.0%}.")


def _span(thresholds: "np.ndarray") -> str:
    if thresholds.min() == thresholds.max():
        return f"{thresholds.max():.4g}"

    return f"[{thresholds.min():.4g}, {thresholds.max():.4g}] by class"
