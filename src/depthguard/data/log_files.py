"""Where things lie in the folder of a log."""

from pathlib import Path, PurePosixPath

SEGMENTS = "verdicts-*.jsonl"
IMAGES = "images"  # what the model saw
UPLOADS = "uploads"  # the files as they were sent
HISTORY = "history.safetensors"  # the monitor's
USUAL_MB = 1024  # of verdicts, and as many of images
STRIP_IMAGES = 12  # that are kept of a marked cluster, or of a marked client

_PLAIN_SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".webp",
    ".gif",
    ".bmp",
    ".tif",
    ".tiff",
    ".avif",
    ".heic",
    ".dcm",
)


def segments(folder: Path) -> list[Path]:
    """The files of verdicts, in the order in which they were begun."""
    return sorted(folder.glob(SEGMENTS))


def uploads(folder: Path) -> dict[str, Path]:
    """By their digests."""
    return {path.stem: path for path in (folder / UPLOADS).glob("*") if path.suffix != ".part"}


def upload_path(folder: Path, digest: str, name: str) -> Path:
    """Of the sender's name for the file, only a picture's suffix is used."""
    suffix = PurePosixPath(name).suffix.lower()

    return folder / UPLOADS / f"{digest}{suffix if suffix in _PLAIN_SUFFIXES else '.image'}"


def is_in_a_log(path: Path) -> bool:
    """Whether this is a log's folder, or what it has kept."""
    path = path.resolve()
    kept = [place.parent for place in (path, path.parent) if place.name in (IMAGES, UPLOADS)]

    return any(map(segments, [path, *kept]))


def image_path(folder: Path, digest: str, suffix: str) -> Path:
    """The pixels are in .png or .npy, and the signals in .json."""
    return folder / IMAGES / f"{digest}{suffix}"
