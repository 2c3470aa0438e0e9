"""What a request says beside its images: who sent it, by the proxy's headers, and the options in its URL."""

import hashlib
from dataclasses import dataclass

from starlette.requests import Request

from depthguard.api.guard import fitted
from depthguard.errors import DepthguardError
from depthguard.serving.checker import Checker
from depthguard.serving.settings import Settings

_LONGEST_ID = 256  # characters
_HASH_DIGITS = 32

_SWITCH = {"": True, "1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def sender_of(request: Request, settings: Settings) -> dict[str, str | None]:
    """As the fields of an ``Input``."""
    return {
        "client": _id(request, settings.client_header),
        "tenant": _id(request, settings.tenant_header),
        "address": request.client.host if request.client else None,
    }


def _id(request: Request, header: str | None) -> str | None:
    """A proxy that does not replace the sender's own value adds to it, so the last one counts."""
    values = request.headers.getlist(header) if header else []
    if not values:
        return None

    value = values[-1].encode("latin-1").decode(errors="backslashreplace")  # Starlette reads Latin-1
    if str(header).lower() == "x-forwarded-for":
        value = value.rpartition(",")[2]

    return _shortened(value.strip()) or None


def _shortened(value: str) -> str:
    """Long ids that start alike stay apart."""
    if len(value) <= _LONGEST_ID:
        return value

    digest = hashlib.sha256(value.encode()).hexdigest()
    return value[: _LONGEST_ID - _HASH_DIGITS] + digest[:_HASH_DIGITS]


@dataclass(frozen=True)
class UrlOptions:
    fpr: float
    explain: bool


def read_query(request: Request, checker: Checker, settings: Settings) -> UrlOptions:
    default = UrlOptions(checker.guard.fpr, explain=False)

    # Asking at several rates would give the p-value away.
    if settings.hides_scores or not request.scope["query_string"]:
        return default

    given = request.query_params
    explain = _SWITCH.get(given.get("explain", "false").lower())
    if explain is None:
        raise DepthguardError("?explain= is neither true nor false: give one of them")

    try:
        fpr = float(given.get("fpr", default.fpr))
    except ValueError:
        raise DepthguardError("?fpr= is not a number: give a rate, such as 0.01 for 1%") from None

    return UrlOptions(fitted(checker.guard).checked_rate(fpr), explain)
