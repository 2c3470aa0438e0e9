import shlex
from pathlib import Path
from typing import Annotated

import typer

from depthguard.cli.evaluate import command_line
from depthguard.cli.terminal import say
from depthguard.errors import DepthguardError


def demo(
    context: typer.Context,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write in.")] = Path("demo-output"),
) -> None:
    """Train a small model on digits, guard it, attack it, and report."""
    import numpy as np

    from depthguard.api.guard import Guard
    from depthguard.cli.demo_digits import digits, draw_examples, train
    from depthguard.cli.results import show
    from depthguard.evaluation.evaluate import evaluate
    from depthguard.models.description import load_classifier

    weights_file = out / "lenet5.safetensors"
    guard_file = out / "guard.safetensors"
    test_file = out / "test.npz"
    examples_file = out / "examples.png"

    _claim(out)
    training, holdout, test = digits()
    np.savez_compressed(test_file, x=test[0], y=test[1])

    say(f"1/3 Training LeNet-5 on {len(training[0])} MNIST digits")
    train(training, weights_file)

    say(f"2/3 Fitting a guard on {len(holdout[0])} other digits")
    classifier = load_classifier("zoo:lenet5", weights_file)
    guard = Guard(classifier).fit(holdout, reference=training)
    guard.save(guard_file)

    say(f"3/3 Attacking and scanning {len(test[0])} digits that neither has seen\n")
    draw_examples(guard, test, examples_file)
    results = evaluate(guard, test, out=out, command=command_line(context))
    show(results, out, report=True)

    scan = ["depthguard", "scan", str(guard_file), str(test_file), "--out", str(out / "scan.csv")]
    say(f"Examples with their verdicts are in {examples_file}")
    say(f"Next, try: {shlex.join(scan)}")


def _claim(out: Path) -> None:
    """The demo's files have common names, so it writes only where it has written before."""
    mark = out / ".depthguard-demo"
    if out.exists() and not mark.exists() and (out.is_file() or any(out.iterdir())):
        raise DepthguardError(f"{out} holds files that the demo might replace: give a new folder as --out")

    out.mkdir(mode=0o700, parents=True, exist_ok=True)
    mark.touch()
