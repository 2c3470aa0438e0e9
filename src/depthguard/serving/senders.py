"""Who sent a request, by the headers that the operator's proxy sets."""

import hashlib
from dataclasses import dataclass

from starlette.requests import Request

from depthguard.serving.settings import Settings

_LONGEST_ID = 256  # characters
_HASH_DIGITS = 32


@dataclass(frozen=True)
class Caller:
    client: str | None
    tenant: str | None


def sender_of(request: Request, settings: Settings) -> Caller:
    return Caller(_id(request, settings.client_header), _id(request, settings.tenant_header))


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
