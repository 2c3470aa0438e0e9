"""Asking a server over HTTP, with a time limit and a few retries. Redirects and proxies are not followed."""

import http.client
import json
import math
import os
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

from depthguard.errors import DepthguardError, first_line

AUTHORIZATION = "DEPTHGUARD_MODEL_AUTHORIZATION"
TIMEOUT = "DEPTHGUARD_MODEL_TIMEOUT"
JSON_LENGTH = "Inference-Header-Content-Length"

PAUSES = (0.25, 1.0, 4.0)  # seconds before each retry
_USUAL_TIMEOUT = 30.0
_PASSING_FAULTS = (408, 429, 500, 502, 503, 504)
_BAD_REQUESTS = (400, 413, 422)
_LARGEST_ANSWER = 2**28


class Refused(DepthguardError):
    """The server has answered, and will not take this request."""


class Unavailable(DepthguardError):
    """The model cannot be used, so other images would fare no better."""


@dataclass(frozen=True)
class Endpoint:
    address: str  # which holds no credentials, so it may be shown and stored
    timeout: float  # seconds, for each try
    authorization: str | None = field(repr=False)

    @classmethod
    def at(cls, address: str) -> Self:
        """No message repeats an address before it is known to hold no secret."""
        if any(sign in address for sign in "@?#"):
            raise DepthguardError(
                "the model's address holds credentials or a query, which would end up in guards and reports: "
                f"leave them out, and set {AUTHORIZATION} to the header's value, such as 'Bearer TOKEN'"
            )

        try:
            parts = urlsplit(address)
            is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or not address.isascii() or not address.isprintable() or " " in address:
            raise DepthguardError("cannot read the model's address: write http://HOST:PORT/v2/models/NAME")

        return cls(address, _timeout(), _authorization())

    def get(self, path: str) -> Any:
        """The JSON answer. ``path`` is from the server's root."""
        return self.ask(path, None, {})[0]

    def ask(self, path: str, body: bytes | None, headers: dict[str, str]) -> tuple[Any, bytes]:
        """The answer's JSON, and any tensors that follow it as bytes."""
        for pause in (*PAUSES, None):
            try:
                status, answer, tensors = self._try(path, body, headers)
            except ssl.SSLCertVerificationError as error:
                raise self.fault(f"is not trusted ({error.verify_message})", "set SSL_CERT_FILE") from error
            except TimeoutError:
                reason = f"no answer within {self.timeout:g} s, which {TIMEOUT} sets"
            except (OSError, UnicodeError, http.client.HTTPException) as error:
                reason = first_line(error)
            else:
                if status not in _PASSING_FAULTS:
                    return self._parsed(status, answer), tensors
                reason = _refusal(status, answer)

            if pause is not None:
                time.sleep(pause)

        raise self.fault(
            f"failed {len(PAUSES) + 1} times ({reason})", "check that the server is up", Unavailable
        )

    def fault(self, what: str, remedy: str, kind: type[DepthguardError] = DepthguardError) -> DepthguardError:
        """``what`` may quote the server, which may quote the request."""
        if self.authorization:
            what = what.replace(self.authorization.split()[-1], "...")
        what = "".join(filter(str.isprintable, what))

        return kind(f"the model at {self.address} {what[:400]}: {remedy}")

    def _try(self, path: str, body: bytes | None, headers: dict[str, str]) -> tuple[int, bytes, bytes]:
        parts = urlsplit(self.address)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        if self.authorization:
            headers = headers | {"Authorization": self.authorization}

        deadline = time.monotonic() + self.timeout
        with closing(kind(parts.netloc, timeout=self.timeout)) as connection:
            connection.connect()
            with _cut_off_at(connection.sock, deadline):
                connection.request("GET" if body is None else "POST", path, body, headers)
                with connection.getresponse() as response:
                    answer = response.read(_LARGEST_ANSWER + 1)

        if len(answer) > _LARGEST_ANSWER:
            raise self.fault("sends an answer of over 256 MiB", "serve only its scores")
        if response.length:
            raise http.client.IncompleteRead(answer, response.length)

        end = int(response.getheader(JSON_LENGTH) or len(answer))
        return response.status, answer[:end], answer[end:]

    def _parsed(self, status: int, answer: bytes) -> Any:
        if status != 200:
            remedy = f"check {AUTHORIZATION}" if status in (401, 403) else "check the address and the images"
            kind = Refused if status in _BAD_REQUESTS else DepthguardError
            raise self.fault(f"refuses the request ({_refusal(status, answer)})", remedy, kind)

        try:
            return json.loads(answer)
        except (ValueError, RecursionError) as error:
            raise self.fault("does not answer in JSON", "check the address") from error


@contextmanager
def _cut_off_at(line: socket.socket, deadline: float) -> Iterator[None]:
    """A socket's timeout holds for each read, so alone it would let headers or a body trickle for ever."""

    def cut_off() -> None:
        with suppress(OSError):
            socket.socket.shutdown(line, socket.SHUT_RDWR)

    timer = threading.Timer(deadline - time.monotonic(), cut_off)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if time.monotonic() >= deadline:
            raise TimeoutError


def _refusal(status: int, answer: bytes) -> str:
    try:
        return f"status {status}, {json.loads(answer)['error']}"
    except (ValueError, LookupError, TypeError, RecursionError):
        return f"status {status}"


def _timeout() -> float:
    try:
        seconds = float(os.environ.get(TIMEOUT) or _USUAL_TIMEOUT)
    except ValueError:
        seconds = math.nan

    if not 0 < seconds <= 86_400:
        raise DepthguardError(f"{TIMEOUT} is not valid: give a number of seconds, such as 30")

    return seconds


def _authorization() -> str | None:
    value = os.environ.get(AUTHORIZATION, "").strip()
    if not value.isascii() or not value.isprintable():
        raise DepthguardError(f"{AUTHORIZATION} is not valid: give one line of ASCII, such as 'Bearer TOKEN'")

    return value or None
