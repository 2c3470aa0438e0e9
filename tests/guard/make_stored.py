"""Write a tiny guard file, with its verdicts, for each detector that has none in the current format.

    python tests/guard/make_stored.py

Files that exist are kept: they stand for the guards that users have saved, which must go on working.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import depthguard as dg
from depthguard.detectors.registry import DETECTORS
from depthguard.guard.file.migrations import VERSION
from depthguard.testing import _patterns, _small_problem

STORED = Path(__file__).with_name("stored")
WHOLE_FUSION = "fusion-witness"  # with the groups of signals that the smaller files leave out
PROTECTING = "fusion-backbone"  # with a backbone, protected classes, and a gate before the views
SMALLER = {
    "fusion-clean": "fusion-clean:signals=confidence+counter+tones",  # the file for fusion has other signals
    "fusion": "fusion:signals=confidence+texture+views",
    "hamper": "hamper:halfspaces=200,layers=0+3",
    "jtla": "jtla:layers=1+2",
    "lid": "lid:layers=1+2",
}


def stored_problem() -> tuple[dg.Classifier, torch.Tensor]:
    """The stored model, and the uint8 images whose verdicts are recorded."""
    state = load_file(STORED / "problem.safetensors")
    images = state.pop("images")
    with torch.random.fork_rng(devices=[]):
        model = nn.Sequential(
            nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
            nn.Sequential(nn.Conv2d(8, 8, 3, 2), nn.ReLU()),
            nn.Sequential(nn.Flatten(), nn.Linear(128, 16), nn.ReLU(), nn.Dropout(0.2)),
            nn.Linear(16, 3),
        )
    model.load_state_dict(state)
    return dg.Classifier(model, 0.5, 0.25, classes=("a", "b", "c")), images


def stored_guard(path: Path) -> dg.Guard:
    classifier, _ = stored_problem()
    return dg.Guard.load(path, classifier, {WHOLE_FUSION: _witness(), PROTECTING: _backbone()}.get(path.stem))


def _witness() -> dg.Classifier:
    """The stored model, which sees the images a little brighter."""
    return dg.Classifier(stored_problem()[0].model, 0.48, 0.25)


def _backbone() -> dg.Classifier:
    """The stored model's convolutions and first flat features, which take only its own size."""
    model = stored_problem()[0].model
    return dg.Classifier(nn.Sequential(*model[:2], nn.Flatten(), nn.Unflatten(1, (128,))), 0.5, 0.25)


def _write_problem(model: nn.Module, x: torch.Tensor) -> None:
    attacked = dg.attack(dg.Classifier(model, 0.5, 0.25), x[200:212], "pgd:eps=16/255").x
    clean = x[212:224].mul(255).round().byte().permute(0, 2, 3, 1)
    images = torch.cat([clean, torch.from_numpy(attacked)]).contiguous()

    save_file(model.state_dict() | {"images": images}, STORED / "problem.safetensors")


def main() -> None:
    model, x, y = _small_problem()
    folder = STORED / f"v{VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    if not (STORED / "problem.safetensors").exists():
        _write_problem(model, x)

    classifier, images = stored_problem()
    guards = {name: dg.Guard(classifier, SMALLER.get(name, name), fpr=0.1) for name in DETECTORS}
    guards["kd-per-class"] = dg.Guard(classifier, "kd", fpr=0.04, per_class=True)  # pools some classes
    guards[WHOLE_FUSION] = dg.Guard(classifier, "fusion:effort=quick", fpr=0.1, witness=_witness())

    staged = "fusion:effort=quick,signals=confidence+views+witness,doubt=0.5"
    guards[PROTECTING] = dg.Guard(classifier, staged, fpr=0.1, witness=_backbone(), protect="b")

    # Enough for the pixel network. The first 600 are the model's and the holdout's.
    references = {WHOLE_FUSION: tuple(part[600:] for part in _patterns(1800))}

    for name, guard in guards.items():
        path = folder / f"{name}.safetensors"
        if path.exists():
            continue

        verdicts = guard.fit((x[:200], y[:200]), references.get(name)).check(images)
        keys = ("label", "score", "p_value", "flagged", "dispute_p_value", "second_label")
        expected = {key: getattr(verdicts, key).tolist() for key in keys}

        path.with_suffix(".json").write_text(json.dumps(expected) + "\n")
        guard.save(path)
        print(f"{path}: {path.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
