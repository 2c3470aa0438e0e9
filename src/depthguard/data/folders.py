"""Folders of image files, with or without a subfolder for each class."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from depthguard.data.parts import Part, TextLabels
from depthguard.errors import DepthguardError, warn

# Pictures that cannot be decoded are listed too: they must be reported, not passed over as strays.
SUFFIXES = frozenset(
    {".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".avif"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".hif", ".dcm", ".dicom", ".ima", ".mpo", ".dib"}
    | {".jxl", ".jp2", ".j2k", ".jpx", ".jpf", ".jxr", ".jls", ".exr", ".pfm", ".pam", ".psd", ".xcf", ".svg"}
    | {
        ".tga",
        ".pcx",
        ".qoi",
        ".dds",
        ".ico",
        ".icns",
        ".sgi",
        ".ras",
        ".xbm",
        ".xpm",
        ".eps",
        ".wmf",
        ".emf",
    }
    | {".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw", ".raw"}
    | {".nii", ".nrrd", ".mha", ".fits", ".fts", ".czi", ".nd2", ".lif", ".svs", ".ndpi"}
)
# So are files of any other name that start as a picture does. DICOM files often have no extension.
_SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II[*+]\0|MM\0[*+]|RIFF....WEBP|BM....\0\0\0\0|P[1-6]\s+(#|\d+\s+\d)"
    rb"|....ftyp(avi[fs]|he[iv][cxms]|m[is]f1)|\0\0\0\x0c(jP  |JXL )",
    re.DOTALL,
)
SIGNATURE_BYTES = 132
_APPLE_DOUBLE = b"\0\x05\x16\x07"  # what macOS writes as ._cat.jpg

# A sender chooses a file's name, so a check passes over none for that. Fitting data is the owner's own.
_HOUSEKEEPING = (".", "__MACOSX", "@eaDir")  # folders
_INDEXES = (".ovr", ".msk")  # of other images, which start as those do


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
        noun = "stray file" if self.count == 1 else "stray files"
        more = ", ..." if self.count > len(self.examples) else ""

        return f"passed over {self.count} {noun} ({', '.join(self.examples)}{more})"


def list_folder(folder: Path, *, labelled: bool) -> Part:
    """The image files under a folder. If ``labelled``, its subfolders are classes."""
    strays = Strays()
    paths = list(walk(folder, strays, is_trusted=labelled))
    if strays.count:
        warn(f"{strays} in {folder}")

    return Part(paths, folder_labels(paths, folder) if labelled else None)


def folder_labels(paths: Sequence[Path], folder: Path) -> TextLabels | None:
    loose = [path for path in paths if path.parent == folder]
    if len(loose) == len(paths):
        return None
    if loose:
        raise DepthguardError(
            f"{loose[0]} is beside the class folders, so it has no label: move it into one, or away"
        )

    texts = [path.relative_to(folder).parts[0] for path in paths]
    table = folder / "labels.csv"
    hint = f" (to use the table instead, give {table})" if table.is_file() else ""

    return TextLabels(texts, {text: f"the folder {text!r} in {folder}{hint}" for text in texts})


def common_folder(paths: Sequence[Path]) -> Path:
    return Path(os.path.commonpath([path.parent for path in paths]))


def is_housekeeping(relative_path: Path) -> bool:
    in_such_a_folder = any(name.startswith(_HOUSEKEEPING) for name in relative_path.parent.parts)
    return in_such_a_folder or relative_path.name.lower().endswith(_INDEXES)


def is_picture(name: str, start: bytes) -> bool:
    """By a file's name and its first ``SIGNATURE_BYTES``."""
    name = name.lower()
    if start[128:] == b"DICM":
        return not name.endswith("dicomdir") or any(start[:128])

    has_the_name = Path(name).suffix in SUFFIXES or name.endswith(".nii.gz")
    return bool(_SIGNATURE.match(start)) or (has_the_name and not start.startswith(_APPLE_DOUBLE))


def holds_picture(path: Path) -> bool:
    """Whether a service would open it as one. A sender can name it as an archive, and append one to it."""
    start = _start_of(path)
    if not start or is_picture("", start):
        return bool(start)

    try:
        Image.open(path).close()
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)

    return True


def walk(folder: Path, strays: Strays, *, is_trusted: bool = False) -> Iterator[Path]:
    """The image files under a folder, sorted by name. Links are followed, and no folder is listed twice."""
    root = folder.resolve()
    visited = {root}

    def visit(parent: Path) -> Iterator[Path]:
        for name, is_folder in _entries(parent):
            path = parent / name
            is_passed_over = is_trusted and is_housekeeping(Path(name, "file") if is_folder else Path(name))
            if is_passed_over or not (is_folder or is_picture(name, _start_of(path))):
                strays.add(name)
            elif not is_folder:
                yield path
            elif path.resolve() not in visited and not _leads_back(path, root, is_trusted):
                visited.add(path.resolve())
                yield from visit(path)

    return visit(folder)


def _entries(folder: Path) -> list[tuple[str, bool]]:
    """Each name, and whether it is a folder or a link to one."""
    try:
        with os.scandir(folder) as listing:
            return sorted((entry.name, os.path.isdir(entry)) for entry in listing)  # noqa: PTH112
    except OSError as error:
        raise DepthguardError(f"cannot list {folder}: {error.strerror}; check its permissions") from error


def _leads_back(path: Path, root: Path, is_trusted: bool) -> bool:
    """Whether it is a link to above itself, or to a folder that is listed under its own name."""
    if not path.is_symlink():
        return False

    target = path.resolve()
    if root.is_relative_to(target) or path.parent.resolve().is_relative_to(target):
        return True
    if not target.is_relative_to(root):
        return False

    return not (is_trusted and is_housekeeping(target.relative_to(root) / "file"))


def _start_of(path: Path) -> bytes:
    with suppress(OSError):
        if path.is_file():  # opening a pipe would wait for ever
            with path.open("rb") as file:
                return file.read(SIGNATURE_BYTES)

    return b""
