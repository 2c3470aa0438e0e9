from pathlib import Path
from typing import Annotated

import typer

from depthguard.cli.options import Adversarial, Float, ModelOptions, Seed, takes_model
from depthguard.cli.results import show

Suite = Annotated[
    str, typer.Option(metavar="NAME", help="quick, hard, hamper-paper, attackdist-paper, adaptive or none.")
]
Attacks = Annotated[
    list[str] | None, typer.Option(metavar="SPEC", help="An attack to add to the suite. May be repeated.")
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder for report.html and results.json.")]
MaxAttacked = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Attack this many test images. Each suite has a default."),
]
MaxClean = Annotated[int | None, typer.Option(min=1, metavar="N", help="Use this many test images in all.")]
Cache = Annotated[Path | None, typer.Option(metavar="DIR", help="Keep attacks here, not in OUT/cache.")]
Adaptive = Annotated[bool, typer.Option(help="Also try an attacker who knows the guard.")]
Report = Annotated[bool, typer.Option(help="Write report.html.")]


@takes_model
def evaluate(
    model: ModelOptions,
    guards: Annotated[list[Path], typer.Argument(metavar="GUARD...", help="Guard files for one model.")],
    data: Annotated[Path, typer.Option(help="Clean test images that the guards have not seen.")],
    out: Out,
    suite: Suite = "quick",
    attack: Attacks = None,
    adversarial: Adversarial = None,
    max_attacked: MaxAttacked = None,
    max_clean: MaxClean = None,
    keep_float: Float = False,
    seed: Seed = 0,
    cache: Cache = None,
    adaptive: Adaptive = True,
    report: Report = True,
) -> None:
    """Report what guards catch and what they miss."""
    from depthguard.evaluation.evaluate import evaluate

    distinct = len({path.stem for path in guards}) == len(guards)
    results = evaluate(
        {path.stem if distinct else str(path): model.guard(path) for path in guards},
        data,
        suite=suite,
        attacks=attack or (),
        adversarial=adversarial,
        out=out,
        max_attacked=max_attacked,
        max_clean=max_clean,
        rounded=not keep_float,
        seed=seed,
        cache=cache,
        adaptive=adaptive,
        report=report,
    )
    show(results, out, report)
