"""Flag adversarial inputs to an image classifier, at a chosen false-alarm rate.

The names in ``__all__`` are the whole public API. They load on first use, so that the command line
can print its help without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from depthguard.adaptive.module import as_module
    from depthguard.adaptive.run import attack_guard
    from depthguard.api.guard import Guard
    from depthguard.api.logged_guard import LoggedGuard
    from depthguard.api.monitor import Monitor
    from depthguard.attacks.problem import Problem
    from depthguard.attacks.registry import register_attack
    from depthguard.attacks.run import attack
    from depthguard.detectors.base import Detector, FitContext, Scored
    from depthguard.detectors.registry import register_detector
    from depthguard.errors import DepthguardError, DepthguardWarning
    from depthguard.evaluation.compare import compare
    from depthguard.evaluation.evaluate import evaluate
    from depthguard.models.classifier import Classifier
    from depthguard.models.description import load_classifier
    from depthguard.numerics.depth import HalfspaceMassDepth
    from depthguard.serving.deployment import ray_deployment
    from depthguard.testing import check_detector

__version__ = "0.4.0"

__all__ = [
    "Classifier",
    "DepthguardError",
    "DepthguardWarning",
    "Detector",
    "FitContext",
    "Guard",
    "HalfspaceMassDepth",
    "LoggedGuard",
    "Monitor",
    "Problem",
    "Scored",
    "as_module",
    "attack",
    "attack_guard",
    "check_detector",
    "compare",
    "evaluate",
    "load_classifier",
    "ray_deployment",
    "register_attack",
    "register_detector",
]

_HOMES = {
    "Classifier": "models.classifier",
    "DepthguardError": "errors",
    "DepthguardWarning": "errors",
    "Detector": "detectors.base",
    "FitContext": "detectors.base",
    "Guard": "api.guard",
    "HalfspaceMassDepth": "numerics.depth",
    "LoggedGuard": "api.logged_guard",
    "Monitor": "api.monitor",
    "Problem": "attacks.problem",
    "Scored": "detectors.base",
    "as_module": "adaptive.module",
    "attack": "attacks.run",
    "attack_guard": "adaptive.run",
    "check_detector": "testing",
    "compare": "evaluation.compare",
    "evaluate": "evaluation.evaluate",
    "load_classifier": "models.description",
    "ray_deployment": "serving.deployment",
    "register_attack": "attacks.registry",
    "register_detector": "detectors.registry",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'depthguard' has no attribute {name!r}")

    return getattr(import_module(f"depthguard.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
