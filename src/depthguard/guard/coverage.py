"""Whether the calibration images span the model's classes. The promise covers only images like them."""

from torch import Tensor

from depthguard.data.imageset import ImageSet
from depthguard.errors import warn
from depthguard.models.classifier import Classifier

_NEARLY_ALL = 0.95
_FEWEST_IMAGES = 20  # fewer may lack a class by chance


def warn_of_few_classes(images: ImageSet, predicted: Tensor, classifier: Classifier) -> None:
    """Where the images have no labels, the model's predictions stand in."""
    if len(images) < _FEWEST_IMAGES:
        return

    n_classes = classifier.profile(images.shape).n_classes
    classes = predicted if images.labels is None else images.labels

    commonest = int(predicted.mode().values)
    share = _share(predicted, commonest)
    is_borne_out = images.labels is not None and _share(images.labels, commonest) >= _NEARLY_ALL * share

    if share >= _NEARLY_ALL and not is_borne_out:
        name = repr(classifier.classes[commonest]) if classifier.classes else f"class {commonest}"
        warn(
            f"the model predicts {name} for {share:.0%} of the holdout: check the weights, the mean and std "
            "and the pixels' range, or give images of every class"
        )
    elif _lacks_most(classes, n_classes):
        warn(
            f"the holdout covers only {len(classes.unique())} of the model's {n_classes} classes, and false "
            "alarms on the others may exceed the promised rate: give images of every class that you expect"
        )


def _share(classes: Tensor, index: int) -> float:
    return float((classes == index).float().mean())


def _lacks_most(classes: Tensor, n_classes: int) -> bool:
    """Against what as many draws from all the classes would cover, since a fair sample can be small."""
    expected = n_classes * (1 - (1 - 1 / n_classes) ** len(classes))
    return len(classes.unique()) <= round(expected) / 2
