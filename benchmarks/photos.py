"""fusion on 224-pixel photographs and a hub model: three fifths fit and calibrate, and the rest test."""

import resource
import time
from pathlib import Path
from typing import Any

import torch

import depthguard as dg
from benchmarks import common
from benchmarks.fusion import figures, summary
from depthguard.data.opening import open_images


def run(model: str, images: int, attacked: int, device: torch.device, out: Path) -> dict[str, Any]:
    classifier = dg.load_classifier(model, device=device)
    photos, cut = open_images(common.DATA / "photos/labels.csv", classifier)[:images], 3 * images // 5
    start = time.perf_counter()
    guard = dg.Guard(classifier).fit(photos[:cut])
    cost = {
        "seconds": time.perf_counter() - start,
        "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    }
    guard.save(path := out / "photos" / f"{Path(model).name.replace(':', '-')}.safetensors")
    options = {"max_attacked": attacked, "max_clean": images, "adaptive": False, "cache": out / "cache"}
    found = summary(dg.evaluate(guard, photos[cut:], **options))
    return found | cost | {"file": path.stat().st_size / 1e6, "details": guard.describe()["details"]}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--model", default="timm:resnet18.a1_in1k")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--attacked", type=int, default=400, help="of the test images")
    options = parser.parse_args()
    case = options.model, options.images, options.attacked, torch.device(options.device), options.out
    (found,) = common.measure(run, [case], options.out / "photos")
    common.table(
        ["Attack", "Family", "Fooled", "AUROC", "FPR at 95% TPR"], [r.values() for r in found["attacks"]]
    )
    common.table(["Settings", "Mean AUROC", "Worst", "Mean FPR at 95% TPR"], [figures(found["attacks"])])
    common.table(list(found["alarms"]), [found["alarms"].values()])
    print("Fit: {seconds:.0f} s, {memory:.2f} GB at its peak; file: {file:.1f} MB; {details}".format(**found))


if __name__ == "__main__":
    main()
