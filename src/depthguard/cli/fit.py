from pathlib import Path
from typing import Annotated

import typer

from depthguard.cli.options import Adversarial, ModelOptions, Reference, Seed, check_output, takes_model
from depthguard.cli.terminal import say


@takes_model
def fit(
    model: ModelOptions,
    data: Annotated[Path, typer.Option(help="Clean images that the model was not trained on.")],
    out: Annotated[Path, typer.Option(help="The guard file to write.")],
    reference: Reference = None,
    detector: Annotated[str, typer.Option(metavar="SPEC", help="name[:key=value,...]")] = "fusion",
    adversarial: Adversarial = None,
    fpr: Annotated[float, typer.Option(help="The share of clean images that may be flagged.")] = 0.05,
    seed: Seed = 0,
) -> None:
    """Fit a guard to a model and calibrate it on clean images."""
    from depthguard.guard.guard import Guard

    check_output(out, data, reference, *model.files, *adversarial or ())
    guard = Guard(model.classifier(), detector, fpr, seed).fit(data, reference, adversarial=adversarial)
    guard.save(out)
    facts = guard.describe()
    accuracy = facts["model"]["accuracy"]
    say(
        "Clean accuracy: " + ("unknown, as the data has no labels" if accuracy is None else f"{accuracy:.1%}")
    )
    say("Images: " + ", ".join(f"{count} {part}" for part, count in facts["images"].items() if count))
    for note in facts["details"].get("left out", ()):
        say(f"Left out: {note}")
    say(f"Wrote {out}: {detector}, flagging about {fpr * 100:g}% of clean images. Keep the file secret.")
