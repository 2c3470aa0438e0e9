"""Zip and tar archives of image files. Nothing is unpacked to disk under a name that the archive chose."""

import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from depthguard.data import folders
from depthguard.data.files import MAX_BYTES, Encoded
from depthguard.data.parts import Part
from depthguard.data.spool import SpooledFiles
from depthguard.errors import DepthguardError, first_line, warn

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

_MOST_ENTRIES = 2_000_000
_MOST_GROWTH = 100  # times the archive's size
_ALWAYS_ALLOWED = 2**28  # bytes

_LONGEST_HEADER = 2**16  # bytes of a name, or of what else a tar says of a member
_MOST_PADDING = 2**24

# Flags of zip's.
_ENCRYPTED = 1
_NAMED_IN_UTF_8 = 0x800


class _Entry(NamedTuple):
    name: str
    size: int  # with its header
    open: Callable[[], IO[bytes] | None] | None  # None for what is no plain file


class _TarMember(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        """The library's hook for subclasses. It goes on to read a long name whole, however long."""
        if self.type in b"LKxgX" and self.size > _LONGEST_HEADER:
            raise DepthguardError(f"{archive.name!s} has a name of {self.size:,} bytes: do not trust it")

        return super()._proc_member(archive)  # type: ignore[misc]


def open_tar(path: Path) -> tarfile.TarFile:
    return tarfile.open(path, tarinfo=_TarMember)


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES) and path.is_file()


def read_archive(path: Path) -> Part:
    """The images in order of name, to be read in any order. Folders are classes, as on disk."""
    strays = folders.Strays()
    images = SpooledFiles()
    for image in iter_images(path, strays):
        if folders.is_housekeeping(Path(image.name).relative_to(path)):
            strays.add(Path(image.name).name)
        else:
            images.append(image)

    if not images:
        raise DepthguardError(f"there are no images in {path}: give an archive of image files")
    if strays.count:
        warn(f"{strays} in {path}")

    images.sort()
    paths = [Path(name) for name in images.names]

    return Part(images, folders.folder_labels(paths, folders.common_folder(paths)))


def iter_images(path: Path, strays: folders.Strays) -> Iterator[Encoded]:
    """In the archive's order. Each is named as if the archive were a folder."""
    try:
        for entry in _within_limits(path):
            if entry.name.endswith("/"):
                continue

            file = entry.open() if entry.open else None
            start = b"" if file is None else file.read(folders.SIGNATURE_BYTES)

            if file is not None and folders.is_picture(entry.name, start):
                yield Encoded(start + file.read(), f"{path}/{entry.name.lstrip('/')}")
            else:
                strays.add(Path(entry.name).name)
    except (DepthguardError, MemoryError):
        raise
    except Exception as error:  # the libraries raise many kinds of error on damaged bytes
        raise DepthguardError(
            f"cannot read {path} as an archive ({first_line(error)}): copy it again"
        ) from error


def _within_limits(path: Path) -> Iterator[_Entry]:
    """Each entry's size is counted before any of it is unpacked."""
    limit = max(_MOST_GROWTH * path.stat().st_size, _ALWAYS_ALLOWED)
    entries = _zip_entries(path) if path.suffix.lower() == ".zip" else _tar_entries(path)

    total = 0
    for count, entry in enumerate(entries, 1):
        total += entry.size
        if count > _MOST_ENTRIES or entry.size > MAX_BYTES or total > limit:
            raise DepthguardError(
                f"{path} unpacks to too much: the limits are {limit:,} bytes, {MAX_BYTES:,} in a file and "
                f"{_MOST_ENTRIES:,} files; unpack it yourself if you trust it"
            )
        yield entry


def _zip_entries(path: Path) -> Iterator[_Entry]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.flag_bits & _ENCRYPTED:
                raise DepthguardError(f"{path} is encrypted: unpack it first")
            # The other methods are unpacked without a limit.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise DepthguardError(f"{path} is compressed by another method than deflate: unpack it first")

            if not member.is_dir():
                name = _zip_name(member)
                yield _Entry(name, len(name) + member.file_size, partial(archive.open, member))


def _zip_name(member: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 without the flag for it, and the library then takes the code page 437."""
    name = member.filename
    if not member.flag_bits & _NAMED_IN_UTF_8:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()

    return name.replace("\\", "/")


def _tar_entries(path: Path) -> Iterator[_Entry]:
    """A folder's name ends in a slash."""
    with open_tar(path) as archive:
        for member in archive:
            name = member.name.removeprefix("./") + "/" * member.isdir()
            open_member = partial(archive.extractfile, member) if member.isfile() else None
            yield _Entry(name, member.offset_data - member.offset + member.size, open_member)

        # The library takes a damaged or missing header for the end. A checksum comes after all the padding.
        assert archive.fileobj is not None
        archive.fileobj.seek(archive.offset)
        rest = archive.fileobj.read(_MOST_PADDING)
        if rest.strip(b"\0") or not tarfile.BLOCKSIZE <= len(rest) < _MOST_PADDING:
            raise tarfile.ReadError("it is cut short, or a header is damaged")
