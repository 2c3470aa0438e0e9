"""What an operator chooses about the service."""

import os
import re
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path

from depthguard.errors import DepthguardError
from depthguard.monitor.settings import MonitorSettings

TOKEN_VARIABLE = "DEPTHGUARD_TOKEN"

_HOUR = 3600
_READINGS_OF_A_STILL = 3  # with transparency
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SECRET_HEADERS = ("authorization", "proxy-authorization", "cookie")


def environment_token() -> str | None:
    """An empty token is refused: a secret that failed to arrive must not leave the service open."""
    if TOKEN_VARIABLE not in os.environ:
        return None

    token = os.environ[TOKEN_VARIABLE].strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise DepthguardError(
            f"{TOKEN_VARIABLE} is empty, or holds spaces or characters outside ASCII: "
            "set it to a token such as `openssl rand -hex 32` prints, or unset it"
        )

    return token


@dataclass(frozen=True)
class Settings:
    name: str = "guard"
    labels_only: bool = False
    # Limits on one request.
    max_body_mb: int = 64
    max_images: int = 256
    max_pixels: int = 50_000_000
    # Images that were accepted and are not yet answered, over all requests.
    max_queue: int = 1024
    token: str | None = field(default_factory=environment_token, repr=False)
    # The folder for verdicts and flagged images, and the MiB that each may take.
    log: Path | None = None
    log_mb: int = 1024
    log_images_mb: int = 1024
    log_originals: bool = True
    # Whether to watch for probing, and the file that keeps the history over a restart.
    monitor: bool = False
    history: Path | None = None
    # How many queries the history holds, and for how long.
    history_size: int = MonitorSettings.capacity
    history_hours: float = MonitorSettings.lifetime / _HOUR
    # The headers in which the operator's proxy names the sender.
    client_header: str | None = None
    tenant_header: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.name, re.ASCII):
            raise DepthguardError(
                f"the name {self.name!r} does not fit in a URL: use letters, digits, '_', '.' and '-'"
            )

        for limit in ("max_body_mb", "max_images", "max_pixels", "max_queue", "log_mb", "log_images_mb"):
            value = getattr(self, limit)
            if not isinstance(value, Integral) or value < 1:
                raise DepthguardError(f"{limit}={value!r}: give a whole number from 1 up")

        for header in (self.client_header, self.tenant_header):
            if header is not None and not _HEADER_NAME.fullmatch(str(header)):
                raise DepthguardError(f"{header!r} cannot be a header's name: give one such as X-Client-Id")
            if str(header).lower() in _SECRET_HEADERS:
                raise DepthguardError(
                    f"{header} holds a secret, and ids are logged: let your proxy set another header"
                )

        self._check_monitor()

    def _check_monitor(self) -> None:
        for option in ("history", "history_size", "history_hours", "tenant_header"):
            if not self.monitor and getattr(self, option) != getattr(Settings, option):
                raise DepthguardError(f"--{option.replace('_', '-')} is for the monitor: add --monitor")

        if not isinstance(self.history_hours, Real) or not self.history_hours > 0:
            raise DepthguardError(f"history_hours={self.history_hours!r}: give a number above 0")
        MonitorSettings(capacity=self.history_size)

    @property
    def hides_scores(self) -> bool:
        """Whoever sees scores can search for an image that scores low, so they take a token."""
        return self.labels_only or self.token is None

    @property
    def history_limits(self) -> MonitorSettings:
        return MonitorSettings(capacity=self.history_size, lifetime=self.history_hours * _HOUR)

    @property
    def history_path(self) -> Path | None:
        """The file that was named, or else one in the log's folder."""
        return self.history or (self.log and self.log / "history.safetensors")

    @property
    def body_bytes(self) -> int:
        return self.max_body_mb * 2**20

    @property
    def request_images(self) -> int:
        """A request that is larger than the queue could never be accepted."""
        return min(self.max_images, self.max_queue)

    @property
    def request_readings(self) -> int:
        return min(_READINGS_OF_A_STILL * self.max_images, self.max_queue)
