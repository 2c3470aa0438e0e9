"""How a fit on photographs would use a GPU, counted on the CPU with a GPU's batch size, beside c83937b's.

It measures no time. A copy to the host is a call of `Tensor.cpu`, on any tensor, so that count leans high.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import common
from benchmarks.common import released
from benchmarks.common.data import find
from benchmarks.detection import clothing

# Both releases size a batch by whether a sample is on the CPU.
_COUNT = """
import json, sys, torch, depthguard as dg
from depthguard.models import profiling
source, holdout, reference, out = sys.argv[1:]

size_for = profiling._batch_size
profiling._batch_size = lambda model, layers, x: size_for(model, layers, x.to("meta"))

sizes, copies, to_cpu = [], [], torch.Tensor.cpu
torch.Tensor.cpu = lambda tensor: copies.append(1) or to_cpu(tensor)

classifier = dg.load_classifier(source)
classifier.model.register_forward_pre_hook(lambda model, inputs: sizes.append(len(inputs[0])))
dg.Guard(classifier).fit(holdout, reference)

with open(out, "w") as file:
    json.dump([sizes, len(copies)], file)
"""


def count(is_released: bool, holdout: int, out: Path) -> list[int]:
    data = clothing.holdout_and_reference(holdout, out)

    with TemporaryDirectory() as scratch:
        file = Path(scratch, "counts.json")
        released.run_python(
            "-c", _COUNT, f"hf:{find('clothing/resnet18')}", *data, file, released=is_released
        )
        sizes, copies = json.loads(file.read_text())

    return [len(sizes), sum(sizes), int(np.median(sizes)), copies]


def main() -> None:
    parser = common.parser(__doc__)
    common.add_sizes(parser, holdout=common.Size(400, 60, "photographs, and as many for the reference"))
    options = parser.parse_args()

    cases = [(is_released, options.holdout, options.out) for is_released in (False, True)]
    runs = common.measure(count, cases, options.out / "calls", options.jobs)

    rows = [[name, *run] for name, run in zip(("Today", released.COMMIT), runs, strict=True)]
    common.table(["", "Calls of the model", "Images", "Median batch", "Copies to the host"], rows, "Calls")
