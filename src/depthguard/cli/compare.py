from pathlib import Path
from typing import Annotated

import typer

from depthguard.cli.evaluate import (
    Adaptive,
    Attacks,
    Cache,
    MaxAttacked,
    MaxClean,
    Out,
    Report,
    Suite,
    command_line,
)
from depthguard.cli.model_options import ModelFlags, takes_model
from depthguard.cli.options import Float, Reference, Seed


@takes_model
def compare(
    model: ModelFlags,
    context: typer.Context,
    data: Annotated[Path, typer.Option(help="Clean images that the model was not trained on, to fit on.")],
    test: Annotated[Path, typer.Option(help="Other clean images, to test on.")],
    detector: Annotated[list[str], typer.Option(metavar="SPEC", help="A detector. May be repeated.")],
    out: Out,
    more: Annotated[list[str] | None, typer.Argument(metavar="[SPEC]...", help="More detectors.")] = None,
    reference: Reference = None,
    suite: Suite = "quick",
    setting: Annotated[
        str,
        typer.Option(
            metavar="aware|blind|unseen",
            help="Train on the attack under test, on a mix, or on a mix without its family.",
        ),
    ] = "blind",
    attack: Attacks = None,
    fpr: Annotated[
        list[float] | None,
        typer.Option(
            metavar="F",
            help="The guards' false-alarm rate; 0.05 by default. If repeated, the first is that, and the "
            "results are given at these in place of 0.05, 0.01, 0.005 and 0.001.",
        ),
    ] = None,
    max_attacked: MaxAttacked = None,
    max_clean: MaxClean = None,
    max_fitting: Annotated[
        int, typer.Option(min=1, metavar="N", help="Attack this many holdout images, to train on.")
    ] = 1000,
    keep_float: Float = False,
    seed: Seed = 0,
    cache: Cache = None,
    adaptive: Adaptive = True,
    report: Report = True,
) -> None:
    """Fit several detectors on the same data, and report on each."""
    from depthguard.cli.results import show
    from depthguard.evaluation.compare import compare

    results = compare(
        model.classifier(),
        data,
        test,
        [*detector, *(more or ())],
        reference=reference,
        witness=model.named_witness(),
        suite=suite,
        setting=setting,
        attacks=attack or (),
        out=out,
        fpr=fpr or 0.05,
        max_attacked=max_attacked,
        max_clean=max_clean,
        max_fitting=max_fitting,
        rounded=not keep_float,
        seed=seed,
        cache=cache,
        adaptive=adaptive,
        report=report,
        command=command_line(context),
    )
    show(results, out, report)
