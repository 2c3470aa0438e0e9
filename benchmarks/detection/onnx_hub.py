"""Hub models exported to ONNX by both of torch's exporters: how well they agree with PyTorch, and a fit."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

import depthguard as dg
from benchmarks import common
from benchmarks.common import onnx_files
from depthguard.data.loading import open_images
from depthguard.detectors.fusion.groups.counter import margin_gradient

MODELS = ["hf:microsoft/resnet-18", "hf:google/vit-base-patch16-224"]
ATTACK = "pgd:eps=4/255,steps=3"


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.model(images)
        return getattr(outputs, "logits", outputs)


def compare(source: str, exporter: str, detector: str, photos: int, images: int) -> dict[str, Any]:
    """The attacks are made on the PyTorch model, from photographs that the guard has not seen."""
    original = dg.load_classifier(source)
    files = [file for file, _ in common.photos()]
    x = open_images(files[-images:], original).load()

    with TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx_files.export(
            Logits(original.model).eval(), original.inputs(x), path, dynamo=exporter == "dynamo"
        )
        # As `fit --like` takes the resize over.
        exported = dg.load_classifier(path).replace(preprocessing=original.preprocessing)

    logits = original(x)
    gradients = [margin_gradient(model, x, logits.argmax(1)).flatten(1) for model in (exported, original)]
    errors = (gradients[0] - gradients[1]).norm(dim=1) / gradients[1].norm(dim=1)

    results = {
        "logits": float((exported(x) - logits).abs().max()),
        "gradients": float(errors.max()),
        "layers": len(exported.profile(x.shape[1:]).layers),
    }
    if detector == "none":
        return results

    holdout = open_images(files[:photos], original).load()
    guard = dg.Guard(exported, detector).fit(holdout)
    attacked = dg.attack(original, x, ATTACK)
    flagged = guard.check(torch.from_numpy(attacked.x[attacked.success])).flagged

    return results | {
        "caught": f"{flagged.sum()} of {len(flagged)}",
        "false alarms": f"{guard.check(x).flagged.sum()} of {len(x)}",
    }


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--model", action="append", metavar="SOURCE", help="may be repeated")
    parser.add_argument("--exporter", action="append", choices=["dynamo", "torchscript"], help="likewise")
    parser.add_argument("--detector", default="fusion:effort=quick", metavar="SPEC", help="or none")
    common.add_sizes(
        parser,
        photos=common.Size(200, 60, "that fit and calibrate the guard"),
        images=common.Size(16, 2, "other photographs, to compare on and to attack"),
    )
    options = parser.parse_args()

    cases = []
    for source in options.model or MODELS:
        for exporter in options.exporter or ["dynamo", "torchscript"]:
            cases.append((source, exporter, options.detector, options.photos, options.images))

    rows = []
    for case, run in zip(cases, common.measure(compare, cases, options.out / "onnx-hub"), strict=True):
        agreement = [f"{run['logits']:.0e}", f"{run['gradients']:.0e}", run["layers"]]
        rows.append([f"`{case[0]}`", case[1], *agreement, run.get("caught"), run.get("false alarms")])

    header = ["Model", "Exporter", "Largest logit error", "Largest relative gradient error", "Layers"]
    common.table([*header, f"`{ATTACK}` caught at 5%", "Clean flagged"], rows, "Hub models")
