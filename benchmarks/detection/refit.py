"""`fit --like` for fine-tuned weights, against a first fit for them, on photographs of clothes."""

import time
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import torch.nn.functional as F

import depthguard as dg
from benchmarks import common
from benchmarks.detection.cifar import HEADLINE, caught_by_family
from benchmarks.detection.clothing import HOLDOUT, holdout_and_reference, load_model, photographs
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import predictions

BATCH = 32


def fine_tune(classifier: dg.Classifier, images: ImageSet) -> None:
    """One pass, which moves every weight."""
    model = classifier.model.train().requires_grad_()
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4)

    for batch in images.chunks(BATCH):
        logits = model(classifier.inputs(batch.load(classifier.device))).logits
        F.cross_entropy(logits, batch.y.to(classifier.device)).backward()
        optimiser.step()
        optimiser.zero_grad()

    model.eval()


def fit_both_ways(holdout: int, clean: int, images: int, device: torch.device, out: Path) -> dict[str, Any]:
    old = load_model(device)
    data = holdout_and_reference(holdout, out)
    test = photographs("test", clean, old)

    earlier = out / "refit/earlier.safetensors"
    dg.Guard(old, fpr=0.01).fit(*data, cache=out / "cache").save(earlier)

    new = load_model(device)
    fine_tune(new, photographs("train", holdout, new))

    guards = {}
    seconds = {}
    for name, like in {"Refit": earlier, "First fit": None}.items():
        start = time.process_time()
        guards[name] = dg.Guard(new, fpr=0.01).fit(*data, like=like)
        seconds[name] = time.process_time() - start

    results = dg.evaluate(guards, test, max_attacked=images, adaptive=False, cache=out / "cache")
    changed = float((predictions(test, old) != predictions(test, new)).float().mean())

    return results | {"seconds": seconds, "changed": changed}


def main() -> None:
    parser = common.parser(__doc__)
    common.add_sizes(
        parser,
        holdout=HOLDOUT,
        clean=common.Size(500, 24, "test photographs, which are the negatives"),
        images=common.Size(48, 4, "of the test photographs, which every attack tries"),
    )
    options = parser.parse_args()

    case = (options.holdout, options.clean, options.images, torch.device(options.device), options.out)
    (run,) = common.measure(fit_both_ways, [case], options.out / "refit")
    guards = run["guards"]
    caught = [caught_by_family(guard, HEADLINE) for guard in guards.values()]

    rows = [[family, *(one[family] for one in caught)] for family in caught[0]]
    rows += [
        ["Mean over families", *(mean(one.values()) for one in caught)],
        [
            "Clean photographs flagged",
            *(common.percent(one["headline"]["false_alarms"]) for one in guards.values()),
        ],
        ["Minutes of processor time", *(run["seconds"][name] / 60 for name in guards)],
    ]
    common.table(["Caught at 1% (%)", *guards], rows, "Refit")
    print(f"The new weights change {run['changed']:.1%} of labels. Accuracy: {run['model']['accuracy']:.1%}.")
