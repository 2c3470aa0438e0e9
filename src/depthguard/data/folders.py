"""Finding the image files in a folder."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from depthguard.errors import DepthguardError

# Pictures that cannot be decoded are listed too: they must be reported, not passed over as strays.
SUFFIXES = frozenset(
    {".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".jxl", ".jp2"}
)
_HOUSEKEEPING = (".", "__MACOSX", "@eaDir")


@dataclass
class Strays:
    """The files that were passed over."""

    count: int = 0
    examples: list[str] = field(default_factory=list)

    def add(self, name: str) -> None:
        self.count += 1
        if len(self.examples) < 3 and name not in self.examples:
            self.examples.append(name)

    def __str__(self) -> str:
        kind = "stray file" if self.count == 1 else "stray files"
        more = ", ..." if self.count > len(self.examples) else ""
        return f"passed over {self.count} {kind} ({', '.join(self.examples)}{more})"


def walk(folder: Path, strays: Strays, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The image files under a folder, sorted by name, one subfolder at a time. Links are followed."""
    real = folder.resolve()
    if real in _above:
        return
    try:
        with os.scandir(folder) as found:
            entries = sorted((entry.name, os.path.isdir(entry)) for entry in found)  # noqa: PTH112
    except OSError as error:
        raise DepthguardError(f"cannot list {folder}: {error.strerror}; check its permissions") from error
    for name, is_folder in entries:
        if name.startswith(_HOUSEKEEPING):
            strays.add(name)
        elif is_folder:
            yield from walk(folder / name, strays, _above | {real})
        elif (path := folder / name).suffix.lower() in SUFFIXES:
            yield path
        else:
            strays.add(name)
