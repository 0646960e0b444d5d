"""Finding the images under a folder."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from edge_uq.errors import UsageError
from edge_uq.imaging import dicom

log = logging.getLogger(__name__)

# Formats that cannot be decoded are listed too: an error on their row is better than a silent gap.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp", ".dcm", ".dicom"}
    | {".heic", ".heif", ".hif", ".avif", ".gif"}
)


def visible_entries(folder: Path) -> list[Path]:
    """A folder's entries by name, without the files that operating systems leave there."""
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith(".") and entry.name != "__MACOSX")


def find_images(folder: Path) -> Iterator[Path]:
    """Every image at any depth, in order of name. Links are followed, each folder once."""
    yield from _walk(folder, set())


def image_files(paths: Iterable[Path]) -> list[Path]:
    """Each file as it is, and each folder's images."""
    files = []
    for path in paths:
        if not (found := list(find_images(path)) if path.is_dir() else [path]):
            raise UsageError(f"{path}: no images in this folder")
        files += found
    return files


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    if folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    for entry in visible_entries(folder):
        if entry.is_dir():
            try:
                yield from _walk(entry, visited)
            except PermissionError:
                log.warning("%s: no permission to read this folder; its images are left out", entry)
        elif entry.suffix.lower() in IMAGE_SUFFIXES:
            # A broken link gets its error. A pipe would never answer.
            if entry.is_file() or not entry.exists():
                yield entry
        elif _is_unmarked_dicom(entry):
            yield entry


def _is_unmarked_dicom(path: Path) -> bool:
    """Archives export DICOM as IM000001, or under its UID."""
    if not path.is_file() or path.suffix.strip(".0123456789") or path.name.upper() == "DICOMDIR":
        return False
    try:
        with path.open("rb") as file:
            return dicom.is_dicom(file.read(dicom.MAGIC_END))
    except OSError:
        return True  # It may be one, so it gets an error and not a silent gap.
