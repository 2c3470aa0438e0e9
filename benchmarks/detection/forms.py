"""What a guard catches when its model is an ONNX file or a plain function, on the same attacked images.

The attacks are made once, with the PyTorch model's own gradients. Every guard is fitted on the same images.
So this does not call `evaluate`, which would attack each form with whatever gradients it has.
"""

from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

import depthguard as dg
from benchmarks import common
from benchmarks.common import onnx_files
from benchmarks.common.data import MODELS, load_model
from depthguard.attacks.registry import Attack
from depthguard.data.loading import open_images
from depthguard.evaluation.cache import AttackCache
from depthguard.evaluation.suites import broad, quick
from depthguard.numerics import conformal

RATE = 0.01
SUITES = {"quick": quick, "broad": broad}
FORMS = {
    "pytorch": "A PyTorch module",
    "onnx": "An ONNX file",
    "onnx-int8": "An ONNX file in int8",
    "function+copy": "A function, with a copy of the model as its stand-in",
    "function+stand-in": "A function, with another network as its stand-in",
    "function": "A function alone",
}
USUAL = [f"{form}=fusion:effort=quick" for form in FORMS]


def in_form(form: str, setup: common.Setup, bench: common.Bench, stand_in: str) -> dg.Classifier:
    original = bench.classifier
    normalisation = {"mean": MODELS[setup.data].mean, "std": MODELS[setup.data].std}
    if form == "pytorch":
        return original

    if form.startswith("onnx"):
        examples = original.inputs(open_images(bench.holdout, original)[:64].load(original.device))
        with TemporaryDirectory() as folder:
            path = onnx_files.export(original.model, examples, Path(folder, "model.onnx"), dynamo=True)
            if form == "onnx-int8":
                path = onnx_files.quantise(path, examples, Path(folder, "int8.onnx"))
            return dg.load_classifier(path, device=setup.device, **normalisation)

    def predict(batch: np.ndarray) -> np.ndarray:
        images = torch.from_numpy(batch).to(original.device, memory_format=torch.channels_last)
        return original.model(images).numpy(force=True)

    weights = {"function+copy": None, "function+stand-in": stand_in}
    similar = load_model(setup.data, setup.device, weights[form]) if form in weights else None

    return dg.Classifier(predict, **normalisation, stand_in=similar)


def catch(setup: common.Setup, form: str, detector: str, stand_in: str) -> dict[str, Any]:
    """For each suite and attack, the share caught when ``RATE`` of the clean test images are flagged."""
    bench = setup.load()
    classifier = in_form(form, setup, bench, stand_in)
    guard = common.guard(classifier, detector, bench.holdout, bench.reference, cache=setup.cache)

    clean = np.sort(guard.check(bench.test[0]).score)
    images = open_images(bench.test, bench.classifier)[: setup.images]
    n_classes = bench.classifier.profile(images.shape).n_classes
    cache = AttackCache(setup.cache, bench.classifier, seed=0, rounded=True)

    caught: dict[str, Any] = {name: {} for name in SUITES}
    for name, suite in SUITES.items():
        for spec in suite(images.shape, n_classes):
            attacked = cache.attack(images, Attack.parse(spec))
            if not attacked.success.any():
                continue

            verdicts = guard.check(attacked.x[attacked.success])
            scores = verdicts.score[verdicts.label != attacked.y[attacked.success]]
            if len(scores):
                caught[name][spec] = 100 * float((conformal.p_values(clean, scores) <= RATE).mean())

    return caught


def main() -> None:
    parser = common.setup_parser(
        __doc__,
        clean=common.Size(3000, 100, "test images, which set the threshold"),
        images=common.Size(120, 4, "of the test images, to attack"),
    )
    parser.add_argument(
        "--case",
        action="append",
        metavar="FORM=SPEC",
        help=f"one of {', '.join(FORMS)}, and a detector or a stored guard; may be repeated",
    )
    parser.add_argument("--stand-in", default="resnet56.safetensors", metavar="FILE", help="as for --witness")
    options = parser.parse_args()

    chosen = [case.partition("=")[::2] for case in options.case or USUAL]
    if any(form not in FORMS or not detector for form, detector in chosen):
        parser.error(f"--case takes FORM=SPEC, with one of {', '.join(FORMS)}")

    cases = [(common.setup(options), form, detector, options.stand_in) for form, detector in chosen]
    runs = common.measure(catch, cases, options.out / "forms", options.jobs)

    rows = []
    for (form, detector), run in zip(chosen, runs, strict=True):
        rows.append(
            [FORMS[form], f"`{Path(detector).name}`", *(mean(run[suite].values()) for suite in SUITES)]
        )
    common.table(["The model is", "Detector", *(f"`{suite}` suite" for suite in SUITES)], rows, "Forms")

    header = [f"{form}, `{Path(detector).name}`" for form, detector in chosen]
    for suite in SUITES:
        specs = dict.fromkeys(spec for run in runs for spec in run[suite])
        rows = [[f"`{spec}`", *(run[suite].get(spec) for run in runs)] for spec in specs]
        common.table([f"Caught of `{suite}` at {RATE:.0%}, %", *header], rows, f"Each attack of {suite}")
