"""Which guards can be exported, and the nearest detector that can for each of the others."""

from depthguard import specs
from depthguard.detectors.base import Detector
from depthguard.detectors.baselines.softmax import Softmax
from depthguard.detectors.fusion.detector import Fusion, FusionClean
from depthguard.detectors.hamper import Hamper
from depthguard.errors import DepthguardError
from depthguard.models.function_models import FunctionModel
from depthguard.models.guarded import GuardedModel
from depthguard.models.remote_models import RemoteModel

_FUSIONS = ("fusion", "fusion-clean")


def check_models(classifier: GuardedModel) -> None:
    for role, each in (("model", classifier), ("witness", classifier.witness)):
        if each is not None and isinstance(each.model, FunctionModel):
            raise out_of_reach(role, "a plain function")
        if each is not None and isinstance(each.model, RemoteModel):
            raise out_of_reach(role, "behind an endpoint")


def out_of_reach(role: str, form: str) -> DepthguardError:
    return DepthguardError(
        f"this guard's {role} is {form}, so there is no graph to export: fit a guard on the {role}'s ONNX "
        "file or torch module, or run this one with `depthguard serve`"
    )


def detector_obstacle(detector: Detector) -> str | None:
    """Why the detector cannot be exported, if it cannot. A plug-in may derive from one that can."""
    if type(detector) not in (Fusion, FusionClean, Hamper, Softmax):
        return "export covers only fusion, fusion-clean, hamper and softmax"

    if isinstance(detector, FusionClean) and any(group.needs_gradient for group in detector.signals.groups):
        return "it takes the model's gradient at each check, which an ONNX graph cannot"

    return None


def exportable_spec(spec: str) -> str:
    """For a guard that has an obstacle. A fusion keeps those of its options that need no gradient."""
    name, options = specs.split(spec)
    if name not in _FUSIONS:
        return "fusion:gradients=false"

    options["gradients"] = "false"
    options.pop("steps", None)

    signals = [group.strip() for group in options.pop("signals", "counter").split("+")]
    kept = [group for group in signals if group != "counter"]
    if kept:
        options["signals"] = "+".join(kept)

    return f"{name}:" + ",".join(f"{key}={value}" for key, value in options.items())
