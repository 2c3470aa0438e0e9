"""HAMPER's Figures 2, 4 and 5, side by side."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.linear_model import Ridge

from benchmarks import common
from benchmarks.papers.aware import depth_draws, measured
from benchmarks.papers.study import Row, open_study
from depthguard.data.imageset import ImageSet
from depthguard.models.layers import last_layers

PENALTIES = (0.01, 1, 100)

_HALFSPACES = 1000  # since every layer is read, and not 11
_REFERENCE = 2000
_MOST_ATTACKS = 1500


def layer_weights(setup: common.Setup, specs: list[str], fitting: int) -> dict[str, object]:
    """For each penalty, the size of a ridge regression's weights on each layer's depths: layers × classes."""
    study = open_study(setup)
    context = replace(study.context, reference=study.context.reference[:_REFERENCE])
    layers = context.profile.layers

    attacked = ImageSet.join([study.successes(study.lessons(spec, fitting)) for spec in specs])
    attacked = attacked[torch.arange(0, len(attacked), len(attacked) // _MOST_ATTACKS + 1)]

    with study.classifier.in_use():
        depths = depth_draws(context, layers, _HALFSPACES)()
        x = torch.cat([measured(study, images, depths)[:, 0] for images in (context.clean, attacked)]).cpu()
    is_attack = np.arange(len(x)) >= len(context.clean)

    weights = [Ridge(penalty).fit(x, is_attack).coef_.reshape(len(layers), -1) for penalty in PENALTIES]
    used = {layer.name for layer in last_layers(layers)}

    return {"weights": np.abs(weights).tolist(), "used": [layer.name in used for layer in layers]}


def draw(path: Path, rows: dict[str, Row], weights: dict[str, object]) -> None:
    """``rows`` has the results of each detector, on the same attacks."""
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    attacks, layers, accuracy = figure.subplots(1, 3)

    _attacks_by_class(attacks, next(iter(rows.values())))
    _weights_by_layer(layers, weights)
    _accuracy_by_class(accuracy, rows)

    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def _attacks_by_class(axes: Axes, row: Row) -> None:
    counts = np.array([metrics["attacks_by_class"] for metrics in row.values() if metrics])

    axes.boxplot(100 * counts / counts.sum(1, keepdims=True), positions=range(counts.shape[1]))
    axes.set(title="Figure 2: attacks by class", xlabel="predicted class", ylabel="% of a setting's attacks")


def _weights_by_layer(axes: Axes, found: dict[str, object]) -> None:
    for penalty, weights in zip(PENALTIES, np.array(found["weights"]), strict=True):
        axes.plot(100 * weights.sum(1) / weights.sum(), label=f"penalty {penalty:g}")

    axes.vlines(
        np.flatnonzero(found["used"]), *axes.get_ylim(), "0.9", lw=5, zorder=0, label="hamper's layers"
    )
    axes.set(title="Figure 4: weights by layer", xlabel="layer", ylabel="% of the weights' total size")
    axes.legend(fontsize="small")


def _accuracy_by_class(axes: Axes, rows: dict[str, Row]) -> None:
    for name, row in rows.items():
        right, images = (
            np.sum([metrics[key] for metrics in row.values() if metrics], 0)
            for key in ("right_by_class", "images_by_class")
        )
        axes.plot(100 * right / np.maximum(images, 1), marker=".", label=name)

    axes.set(title="Figure 5: accuracy by class", xlabel="predicted class", ylabel="% right, at 95% caught")
    axes.set(xticks=range(len(images)), ylim=(0, 102))
    axes.legend(fontsize="small", ncols=2)
