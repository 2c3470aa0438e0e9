import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from depthguard.cli.model_options import ModelFlags, takes_model
from depthguard.cli.options import GuardFile, check_output
from depthguard.cli.terminal import say
from depthguard.errors import DepthguardError, import_extra

if TYPE_CHECKING:
    from depthguard.api.guard import Guard


@takes_model
def export(
    model: ModelFlags,
    guard: GuardFile,
    out: Annotated[Path, typer.Option(help="The ONNX file to write.")],
    fpr: Annotated[float | None, typer.Option(help="The false-alarm rate; the guard's by default.")] = None,
    data: Annotated[
        Path | None, typer.Option(help="Images of your own, to check the graph on before it is written.")
    ] = None,
    chunk: Annotated[
        int | None,
        typer.Option(min=1, help="Images that the graph works on at once. The default suits a CPU."),
    ] = None,
) -> None:
    """Write the model and its guard as one ONNX file, which runs without Python or torch.

    Its input is `images`, float N×C×H×W in [0, 1]. Its outputs are `label`, `score`, `p_value` and `flagged`,
    and where the guard can tell, `disputed` and `second_label`.
    """
    from depthguard.api.guard import fitted
    from depthguard.export.coverage import check_models
    from depthguard.models.model_files import import_runtime

    import_runtime()
    for module in ("onnx", "onnxscript"):
        import_extra(module, "onnx")
    from depthguard.export.run import export_guard

    check_output(out, "an exported guard", _is_an_export, guard, data, *model.files)
    _refuse_endpoints(guard)

    loaded = replace(model, device="cpu").guard(guard)
    check_models(fitted(loaded).classifier)
    _check_detector(loaded, guard, model)

    checked = export_guard(loaded, out, fpr=fpr, chunk=chunk, data=data)

    shape = "×".join(map(str, loaded.classifier.preprocessing.shape))
    rate = loaded.fpr if fpr is None else fpr
    say(f"The graph matches the guard on {checked} images.")
    say(
        f"Wrote {out}: it takes float N×{shape} images in [0, 1], and flags about {rate * 100:g}% of clean "
        "ones. Keep the file secret."
    )


def _refuse_endpoints(path: Path) -> None:
    """Before the user is asked for an address, and a connection is made to it."""
    from depthguard.export.coverage import out_of_reach
    from depthguard.guard.file.stored import StoredGuard
    from depthguard.models.locations import kind_of

    record = StoredGuard(path).record
    for role, facts in (("model", record.model), ("witness", record.witness)):
        if facts is not None and facts.source is not None and kind_of(facts.source.name) == "address":
            raise out_of_reach(role, "behind an endpoint")


def _is_an_export(path: Path) -> bool:
    from depthguard.models.onnx.graph import is_export, read_proto

    return is_export(read_proto(path))


def _check_detector(guard: "Guard", path: Path, model: ModelFlags) -> None:
    from depthguard.api.guard import fitted
    from depthguard.export.coverage import detector_obstacle, exportable_spec

    obstacle = detector_obstacle(fitted(guard).detector)
    if obstacle is None:
        return

    command = ["depthguard", "fit", "--like", str(path), *model.words()]
    command += ["--detector", exportable_spec(guard.detector), "--data", "HOLDOUT"]
    command += ["--out", str(path.with_stem(f"{path.stem}-exportable"))]

    raise DepthguardError(
        f"this {guard.detector} guard cannot be exported, as {obstacle}; "
        f"fit one that can, with clean images for HOLDOUT: {shlex.join(command)}"
    )
