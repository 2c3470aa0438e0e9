"""What a request asks for in its URL: ``?fpr=0.01&explain=true``."""

from dataclasses import dataclass

from starlette.requests import Request

from depthguard.errors import DepthguardError
from depthguard.serving.checker import Checker
from depthguard.serving.settings import Settings

_SWITCH = {"": True, "1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclass(frozen=True)
class UrlOptions:
    fpr: float
    explain: bool


def read_query(request: Request, checker: Checker, settings: Settings) -> UrlOptions:
    default = UrlOptions(checker.guard.fpr, explain=False)

    # Asking at several rates would give the p-value away.
    if settings.labels_only or not request.scope["query_string"]:
        return default

    given = request.query_params
    explain = _SWITCH.get(given.get("explain", "false").lower())
    if explain is None:
        raise DepthguardError("?explain= is neither true nor false: give one of them")

    try:
        fpr = float(given.get("fpr", default.fpr))
    except ValueError:
        raise DepthguardError("?fpr= is not a number: give a rate, such as 0.01 for 1%") from None

    return UrlOptions(checker.checked_rate(fpr), explain)
