import shlex
from pathlib import Path
from typing import Annotated

import typer

from depthguard.cli.model_options import ModelFlags, takes_model
from depthguard.cli.options import Adversarial, Float, Honest, Seed, by_name

_SUITES = "uploads, quick, broad, hard, hamper-paper, attackdist-paper, adaptive or none."

Suite = Annotated[str, typer.Option(metavar="NAME", help=_SUITES)]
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
Adaptive = Annotated[bool, typer.Option(help="Also try attackers who know the guard.")]
Report = Annotated[bool, typer.Option(help="Write report.html.")]


@takes_model
def evaluate(
    model: ModelFlags,
    context: typer.Context,
    guards: Annotated[list[Path], typer.Argument(metavar="GUARD...", help="Guard files for one model.")],
    data: Annotated[Path, typer.Option(help="Clean test images that the guards have not seen.")],
    out: Out,
    suite: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"{_SUITES} By default uploads for photographs, and else quick."),
    ] = None,
    attack: Attacks = None,
    adversarial: Adversarial = None,
    honest: Honest = None,
    fpr: Annotated[
        list[float] | None,
        typer.Option(
            metavar="F",
            help="A false-alarm rate to report at, in place of 0.05, 0.01, 0.005 and 0.001. May be repeated.",
        ),
    ] = None,
    min_caught: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="Exit with 1 if any attack is caught less often at the guard's rate, or a self-check fails.",
        ),
    ] = None,
    max_false_alarms: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="Exit with 1 if more of the clean images are flagged, or a self-check fails.",
        ),
    ] = None,
    max_attacked: MaxAttacked = None,
    max_clean: MaxClean = None,
    keep_float: Float = False,
    seed: Seed = 0,
    cache: Cache = None,
    adaptive: Adaptive = True,
    queries: Annotated[
        bool, typer.Option("--queries", help="Also try an attacker who only sends queries. It is slow.")
    ] = False,
    report: Report = True,
) -> None:
    """Report what guards catch and miss, and decide: block on it, review with it, or do not rely on it."""
    from depthguard.cli.results import show
    from depthguard.evaluation.evaluate import evaluate

    results = evaluate(
        {name: model.guard(path) for name, path in by_name(guards, "stem").items()},
        data,
        suite=suite,
        attacks=attack or (),
        adversarial=adversarial,
        honest=by_name(honest),
        out=out,
        fpr=fpr,
        min_caught=min_caught,
        max_false_alarms=max_false_alarms,
        max_attacked=max_attacked,
        max_clean=max_clean,
        rounded=not keep_float,
        seed=seed,
        cache=cache,
        adaptive=adaptive,
        queries=queries,
        report=report,
        command=command_line(context),
    )
    show(results, out, report)

    if results["gate"] and not results["gate"]["passed"]:
        raise typer.Exit(1)


def command_line(context: typer.Context) -> str:
    """A command that repeats this run: the arguments, and each option that is not at its default."""
    words = context.command_path.split()
    for parameter in context.command.params:
        value = context.params.get(parameter.name or "")
        if value is None or value == parameter.default:
            continue

        if isinstance(value, bool):
            words.append(parameter.opts[0] if value else parameter.secondary_opts[0])
            continue

        flag = parameter.opts[:1] if parameter.param_type_name == "option" else []
        for item in value if isinstance(value, list | tuple) else [value]:
            words += [*flag, str(item)]

    return shlex.join(words)
