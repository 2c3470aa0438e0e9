from pathlib import Path
from typing import Annotated

import typer

from depthguard import specs
from depthguard.cli.model_options import ModelFlags, takes_model
from depthguard.cli.options import Cutoff, Float, Protect, Seed, check_output
from depthguard.cli.terminal import say
from depthguard.errors import DepthguardError


@takes_model
def attack(
    model: ModelFlags,
    data: Annotated[Path, typer.Option(help="The clean images to attack.")],
    spec: Annotated[str, typer.Option("--attack", metavar="SPEC", help="Such as pgd:norm=inf,eps=8/255.")],
    out: Annotated[
        Path,
        typer.Option(help="The .npz file to write. With upload= in the spec, or a folder for the files."),
    ],
    against: Annotated[
        Path | None,
        typer.Option(metavar="GUARD", help="Succeed only by passing this guard too. `adaptive` aims at it."),
    ] = None,
    protect: Protect = None,
    cutoff: Cutoff = None,
    keep_float: Float = False,
    seed: Seed = 0,
) -> None:
    """Make adversarial images."""
    from depthguard.adaptive.run import attack_guard
    from depthguard.attacks import run
    from depthguard.attacks.attacked import holds_attacks, require_empty

    if (protect or cutoff) and against is not None:
        raise DepthguardError(
            "an attack --against a guard follows its protected classes: leave --protect and --cutoff out"
        )

    writes_files = "upload" in specs.split(spec)[1] and out.suffix.lower() != ".npz"
    if writes_files:
        require_empty(out)
    else:
        check_output(out, "a file of attacks", holds_attacks, data, against, *model.files)

    if against is None:
        classifier = model.classifier()
        attacked = run.attack(
            classifier, data, spec, seed=seed, rounded=not keep_float, protect=protect, cutoff=cutoff
        )
    else:
        guard = model.guard(against)
        classifier = guard.classifier
        attacked = attack_guard(guard, data, spec, seed=seed, rounded=not keep_float)

    if writes_files:
        attacked.save_files(out, classifier.classes)
    else:
        attacked.save(out)

    outcome = "fool the model" if against is None else "fool the model and pass the guard"
    say(f"Wrote {out}: {attacked.success.sum()} of {len(attacked.success)} images now {outcome}.")
