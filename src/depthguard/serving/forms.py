"""The parts of a multipart form, as ``curl -F file=@cat.jpg`` sends one."""

import logging
import re
from dataclasses import dataclass
from typing import Any

from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.exceptions import HTTPException

from depthguard.errors import DepthguardError, first_line

_MOST_FIELDS = 1000
_LONGEST_PREAMBLE = 2**12
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")

# The parser also logs each error that it raises, which would let any sender fill the server's log.
logging.getLogger("python_multipart").setLevel(logging.ERROR)


@dataclass(frozen=True)
class FormPart:
    name: str  # of its file, or else of its field
    is_declared_a_file: bool
    content: bytes


def boundary_of(content_type: str) -> bytes:
    kind, options = parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data":
        raise HTTPException(
            415, "the body is not multipart/form-data: send image files as `curl -F file=@cat.jpg` does"
        )
    if not options.get(b"boundary"):
        raise unreadable("its Content-Type names no boundary")

    return options[b"boundary"]


def parse(body: bytes, boundary: bytes, most_files: int) -> list[FormPart]:
    """Parsing stops early if there are far more parts than ``most_files``."""
    _check_ends(body, boundary)

    parts: list[FormPart] = []
    names: list[bytes] = []  # of a part's headers. Given a whole body, the parser splits none
    headers: dict[bytes, bytes] = {}
    pieces: list[bytes] = []
    ended: list[bool] = []

    def end_part() -> None:
        parts.append(_part(headers, b"".join(pieces)))
        headers.clear()
        pieces.clear()

        if len(parts) > most_files + _MOST_FIELDS:
            raise HTTPException(413, f"too many images or fields: the limit is {most_files} images")

    callbacks: Any = {
        "on_header_field": lambda data, start, end: names.append(data[start:end].lower()),
        "on_header_value": lambda data, start, end: headers.setdefault(names.pop(), data[start:end]),
        "on_part_data": lambda data, start, end: pieces.append(data[start:end]),
        "on_part_end": end_part,
        "on_end": lambda: ended.append(True),
    }
    try:
        MultipartParser(boundary, callbacks).write(body)
    except ValueError as error:
        raise unreadable(first_line(error).rstrip(".")) from None

    if not ended:
        raise unreadable("it lacks its closing boundary")

    return parts


def is_text(content: bytes) -> bool:
    return _CONTROL_CHARACTER.search(content) is None


def unreadable(reason: str) -> DepthguardError:
    return DepthguardError(
        f"cannot read the form ({reason}): send image files as a form, as `curl -F file=@cat.jpg` does"
    )


def _check_ends(body: bytes, boundary: bytes) -> None:
    """The parser passes over what lies outside the boundaries, and another parser may not."""
    before, opening, _ = body.partition(b"--" + boundary + b"\r\n")
    if not opening:
        raise unreadable("it does not start with its boundary")

    _, closing, after = body.partition(b"\r\n--" + boundary + b"--")
    if not closing:
        raise unreadable("it lacks its closing boundary")

    is_preamble = len(before) < _LONGEST_PREAMBLE and before[-2:] in (b"", b"\r\n") and is_text(before)
    if not is_preamble or after.strip():
        raise unreadable("it has data outside its boundaries")


def _part(headers: dict[bytes, bytes], content: bytes) -> FormPart:
    _, options = parse_options_header(headers.get(b"content-disposition"))
    kind, _ = parse_options_header(headers.get(b"content-type"))

    name = options.get(b"filename", options.get(b"name", b""))
    is_declared = b"filename" in options or kind.lower().startswith((b"image/", b"multipart/"))

    return FormPart(name.decode(errors="replace"), is_declared, content)
