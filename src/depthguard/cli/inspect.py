import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from depthguard.cli.model_options import ModelFlags, takes_model
from depthguard.cli.terminal import say
from depthguard.errors import DepthguardError, warn

if TYPE_CHECKING:
    from depthguard.models.classifier import Classifier

_MOST_CLASS_COLUMNS = 12
_COMMON_SIDES = (32, 28, 64, 224)


@takes_model
def inspect(
    model: ModelFlags,
    guard: Annotated[Path | None, typer.Argument(metavar="[GUARD]", help="A guard file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything, as JSON.")] = False,
) -> None:
    """Show what a guard holds, or a model's layers."""
    if guard is None and model.model.source is None:
        raise DepthguardError("nothing to inspect: give a guard file, or --model")

    facts = _model_facts(model) if guard is None else _guard_facts(guard)

    if as_json:
        print(json.dumps(facts, indent=2))
    elif guard is None:
        _show_layers(facts)
    else:
        _show_guard(facts)


def _guard_facts(path: Path) -> dict[str, Any]:
    from depthguard.guard.file.stored import StoredGuard
    from depthguard.guard.inspection import describe

    stored = StoredGuard(path)
    return describe(stored.record, stored.detector())


def _model_facts(options: ModelFlags) -> dict[str, Any]:
    from depthguard.detectors.fusion.groups.depth import BLOCKS
    from depthguard.models import layers

    classifier = options.classifier()
    size = classifier.preprocessing.size or _a_size_that_fits(classifier)
    shape = (classifier.input_channels, *size)
    profile = classifier.profile(shape)

    chosen = {
        "hamper": layers.last_layers(profile.layers),
        "fusion": layers.blocks(profile.layers, BLOCKS),
    }

    rows = []
    for layer in profile.layers:
        chosen_by = [detector for detector in chosen if layer in chosen[detector]]
        rows.append({"name": layer.name, "kind": layer.kind, "shape": layer.shape, "chosen": chosen_by})

    return {"input": shape, "classes": profile.n_classes, "layers": rows}


def _a_size_that_fits(classifier: "Classifier") -> tuple[int, int]:
    for side in _COMMON_SIDES:
        try:
            classifier.profile((classifier.input_channels, side, side))
        except DepthguardError as error:
            failure = error
        else:
            warn(f"the shapes are for {side}×{side} images: give another size with --size")
            return side, side

    raise DepthguardError(f"no common input size works, so give it with --size; {failure}")


def _show_layers(facts: dict[str, Any]) -> None:
    say(f"Input {_shape(facts['input'])}, {facts['classes']} classes")

    table = Table("layer", "kind", "output", "chosen by", box=None)
    for layer in facts["layers"]:
        table.add_row(layer["name"], layer["kind"], _shape(layer["shape"]), ", ".join(layer["chosen"]))
    say(table)


def _show_guard(facts: dict[str, Any]) -> None:
    details = facts.pop("details")
    weights = details.pop("weights") if _is_table(details.get("weights")) else None

    for part in ("per_class", "model", "witness"):
        for key, value in (facts.pop(part) or {}).items():
            facts[f"{part} {key}".replace("_", " ")] = value

    for key, value in (facts | details).items():
        if value not in (None, []):
            say(f"{key}: {_text(value)}")

    if weights:
        say(_weights_table(weights))


def _is_table(weights: object) -> bool:
    """Whether these are weights by layer and class, as hamper's are. A plug-in may mean something else."""
    return isinstance(weights, dict) and all(isinstance(row, list) and row for row in weights.values())


def _weights_table(weights: dict[str, list[float]]) -> Table:
    n_classes = len(next(iter(weights.values())))
    n_shown = n_classes if n_classes <= _MOST_CLASS_COLUMNS else 0
    headers = ["layer", "mean", "mean size", *map(str, range(n_shown))]
    table = Table(*headers, title="weights by layer and class", box=None)

    for layer, row in weights.items():
        mean = sum(row) / n_classes
        mean_size = sum(map(abs, row)) / n_classes
        cells = [f"{value:.2f}" for value in (mean, mean_size, *row[:n_shown])]
        table.add_row(layer, *cells)

    return table


def _shape(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_text(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value))

    return f"{value:.4g}" if isinstance(value, float) else str(value)
