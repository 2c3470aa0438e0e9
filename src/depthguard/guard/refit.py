"""What a new fit may take over from an earlier guard: whatever does not depend on the model."""

from collections.abc import Set
from dataclasses import replace

import torch
from torch import Tensor

from depthguard.data.imageset import ImageSet
from depthguard.errors import DepthguardError
from depthguard.guard.file.stored import StoredGuard
from depthguard.guard.fitted import Record
from depthguard.guard.splitting import Split, reference_from_holdout
from depthguard.models.classifier import Classifier, for_shape
from depthguard.models.guarded import GuardedModel

_MOST_MOVED = 0.1  # of the calibration images


def learnt_from(record: Record) -> Tensor:
    return torch.cat([ids for part, ids in record.images.items() if part != "calibration"]).unique()


def require_same_data(earlier: StoredGuard, given: Set[str]) -> None:
    """A guard does not hold what it learnt from, and one that is fitted without that is weaker."""
    images = earlier.record.images
    had: set[str] = {part for part in ("adversarial", "feedback") if part in images}

    n_reference = len(images.get("reference", ()))
    if n_reference not in (0, reference_from_holdout(n_reference + len(images["fitting"]))):
        had.add("reference")

    if missing := sorted(had - given):
        raise DepthguardError(
            f"{earlier.path} also learnt from {' and '.join(f'--{part}' for part in missing)}, which it does "
            "not hold: give that again, or --force (force=True) for a weaker guard"
        )


def obstacle(earlier: Record, classifier: GuardedModel, split: Split, spec: str, seed: int) -> str | None:
    """Why nothing can be taken over, if that is so."""
    model = earlier.model
    preprocessing = classifier.preprocessing
    n_classes = classifier.profile(preprocessing.shape).n_classes

    if (earlier.spec, earlier.seed, earlier.protected) != (spec, seed, classifier.protected):
        return "its detector, seed or protected classes differ"
    if (model.n_classes, model.classes) != (n_classes, classifier.classes):
        return "its classes differ"
    if (model.preprocessing.shape, str(model.preprocessing.resize)) != (
        preprocessing.shape,
        str(preprocessing.resize),
    ):
        return "its images were read otherwise"
    if not _has_same_witness(earlier, classifier.witness):
        return "its witness differs"
    if torch.isin(split.calibration.ids, learnt_from(earlier)).float().mean() > _MOST_MOVED:
        return "it learnt from many of the images that now calibrate"

    return None


def apart_from(earlier: Record, split: Split) -> Split:
    """Images that the earlier guard learnt from fit the new one, and do not calibrate it."""
    is_known = torch.isin(split.calibration.ids, learnt_from(earlier))
    fitting = ImageSet.join([split.fitting, split.calibration[is_known]])

    return replace(split, fitting=fitting, calibration=split.calibration[~is_known])


def _has_same_witness(earlier: Record, witness: Classifier | None) -> bool:
    """Nothing is taken over for a witness with a head of its own, so any such will do."""
    facts = earlier.witness
    if facts is None or witness is None:
        return facts is None and witness is None
    if not facts.outputs.features or not witness.outputs.features:
        return facts.outputs.features == witness.outputs.features

    normalisations = {
        (side.mean, side.std, side.bgr) for side in (facts.preprocessing, witness.preprocessing)
    }

    return len(normalisations) == 1 and facts.describes(for_shape(witness, facts.preprocessing.shape))
