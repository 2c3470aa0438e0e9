"""The parts of a multipart form, as ``curl -F file=@cat.jpg`` sends one."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.exceptions import HTTPException

from depthguard.errors import DepthguardError, first_line
from depthguard.serving import buffers
from depthguard.serving.buffers import Buffer
from depthguard.serving.lanes import Meter

_PIECE = 2**15
_MOST_HEADER_BYTES = 2**13  # in a part
_MOST_OUTSIDE = 2**12  # bytes before the first boundary, and after the last
_MOST_FIELDS = 1000
_CONTROL_CHARACTERS = bytes([*range(9), *range(14, 27), *range(28, 32)])

# The parser also logs each error that it raises, which would let any sender fill the server's log.
logging.getLogger("python_multipart").setLevel(logging.ERROR)


@dataclass
class FormPart:
    headers: bytearray = field(default_factory=bytearray)  # a line for each
    content: Buffer = field(default_factory=Buffer)

    def header(self, name: bytes) -> tuple[bytes, dict[bytes, bytes]]:
        """Its value, and the options that follow."""
        for line in bytes(self.headers).split(b"\n"):
            key, _, value = line.partition(b":")
            if key.lower() == name:
                return parse_options_header(value)

        return b"", {}


def boundary_of(content_type: str) -> bytes:
    kind, options = parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data":
        raise HTTPException(
            415, "the body is not multipart/form-data: send image files as `curl -F file=@cat.jpg` does"
        )
    if not options.get(b"boundary"):
        raise unreadable("its Content-Type names no boundary")

    return options[b"boundary"]


def parse(body: bytes, boundary: bytes, most_files: int, meter: Meter) -> list[FormPart]:
    """Parsing stops early if there are far more parts than ``most_files``."""
    _check_ends(body, boundary, meter)

    parts: list[FormPart] = []
    ended: list[bool] = []
    try:
        parser = MultipartParser(boundary, _callbacks(parts, lambda: ended.append(True)))
        for start in range(0, len(body), _PIECE):
            parser.write(body[start : start + _PIECE])
            meter.give_way()

            if len(parts) > most_files + _MOST_FIELDS:
                raise HTTPException(413, f"too many images or fields: the limit is {most_files} images")
    except ValueError as error:
        raise unreadable(first_line(error).rstrip(".")) from None

    if not ended:
        raise unreadable("it lacks its closing boundary")

    return parts


def is_text(content: bytes, meter: Meter) -> bool:
    return not buffers.holds_any(content, _CONTROL_CHARACTERS, meter)


def unreadable(reason: str) -> DepthguardError:
    return DepthguardError(
        f"cannot read the form ({reason}): send image files as a form, as `curl -F file=@cat.jpg` does"
    )


def _check_ends(body: bytes, boundary: bytes, meter: Meter) -> None:
    """The parser passes over what lies outside the boundaries, and another parser may not."""
    delimiter = b"--" + boundary
    closing = b"\r\n" + delimiter + b"--"

    first = body.find(delimiter + b"\r\n", 0, _MOST_OUTSIDE)
    last = buffers.find(body, closing, meter)
    if first < 0:
        raise unreadable("it does not start with its boundary")
    if last < 0:
        raise unreadable("it lacks its closing boundary")

    end = last + len(closing)
    has_more = len(body) - end > _MOST_OUTSIDE or bool(body[end:].strip())
    starts_a_line = first == 0 or body.endswith(b"\r\n", 0, first)
    if not starts_a_line or not is_text(body[:first], meter) or has_more:
        raise unreadable("it has data outside its boundaries")


def _callbacks(parts: list[FormPart], on_end: Callable[[], None]) -> Any:
    def add_to_headers(text: bytes) -> None:
        parts[-1].headers += text
        if len(parts[-1].headers) > _MOST_HEADER_BYTES:
            raise ValueError("a part's headers are too long")

    def on_header_value(data: bytes, start: int, end: int) -> None:
        is_first_piece = b":" not in parts[-1].headers.rpartition(b"\n")[2]
        add_to_headers((b":" if is_first_piece else b"") + data[start:end])

    return {
        "on_part_begin": lambda: parts.append(FormPart()),
        "on_header_field": lambda data, start, end: add_to_headers(data[start:end]),
        "on_header_value": on_header_value,
        "on_header_end": lambda: add_to_headers(b"\n"),
        "on_part_data": lambda data, start, end: parts[-1].content.write(data[start:end]),
        "on_end": on_end,
    }
