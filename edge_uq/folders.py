"""Finding the images under a folder."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from edge_uq.errors import UsageError
from edge_uq.imaging import dicom, heic
from edge_uq.progress import format_names

log = logging.getLogger(__name__)

# Formats that cannot be decoded are listed too: an error on their row is better than a silent gap.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".tif", ".tiff", ".bmp", ".webp", ".dcm", ".dicom"}
    | {".heic", ".heif", ".hif", ".avif", ".gif"}
)
# These are named and never opened. A camera's raw file would open as a TIFF, and give its thumbnail.
_OTHER_IMAGE_SUFFIXES = frozenset(
    {".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".rw2", ".raf", ".pef", ".srw", ".raw", ".jp2", ".j2k", ".jpx"}
    | {".jxl", ".jxr", ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".pcx", ".dib", ".psd", ".exr", ".svs", ".nii", ".qoi"}
)
_TEXT_SUFFIXES = frozenset({".txt", ".json", ".xml", ".csv", ".tsv", ".md"})
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*", b"GIF8")


def visible_entries(folder: Path, endings: tuple[str, ...] = ("",)) -> list[Path]:
    """Return a folder's entries by name, without the files that operating systems leave there."""
    names = (entry.name for entry in _entries(folder))
    return [folder / name for name in names if _is_visible(name) and name.lower().endswith(endings)]


def find_images(folder: Path) -> Iterator[Path]:
    """Yield every image at any depth, in order of name. Links are followed, each folder once."""
    return (folder / name for name in image_names(folder))


def image_names(folder: Path) -> Iterator[str]:
    """Yield the paths of `find_images` below the folder, with slashes. Images that it passes over get a warning."""
    passed_over: list[str] = []
    yield from _walk(folder, "", set(), passed_over)
    warn_left_out(folder, "images are hidden, or have an extension that is not read,", passed_over)


def warn_left_out(source: Path | str, what: str, names: Sequence[str]) -> None:
    if names:
        log.warning("%s: %d %s and are left out: %s", source, len(names), what, format_names(names))


def image_files(paths: Iterable[Path]) -> list[Path]:
    """Each file as it is, and each folder's images."""
    files = []
    for path in paths:
        if not (found := list(find_images(path)) if path.is_dir() else [path]):
            raise UsageError(f"{path}: no images in this folder")
        files += found
    return files


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted(entries, key=lambda entry: os.path.normcase(entry.name))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _walk(folder: Path, prefix: str, visited: set[Path], passed_over: list[str]) -> Iterator[str]:
    if folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    for entry in _entries(folder):
        name = entry.name
        suffix = name[name.rfind(".") :].lower() if "." in name else ""
        # A directory entry knows its kind without asking the disk. A link is asked through Path, which bears loops.
        found = Path(entry.path) if entry.is_symlink() else entry
        if not _is_visible(name):
            # macOS keeps each file's attributes under its name, after a dot and an underscore.
            if suffix in IMAGE_SUFFIXES and not name.startswith("._"):
                passed_over.append(prefix + name)
        elif found.is_dir():
            try:
                yield from _walk(folder / name, f"{prefix}{name}/", visited, passed_over)
            except PermissionError:
                log.warning("%s: no permission to read this folder; its images are left out", entry.path)
        elif suffix in IMAGE_SUFFIXES:
            # A broken link gets its error. A pipe would never answer.
            if found.is_file() or not Path(entry.path).exists():
                yield prefix + name
        elif found.is_file() and suffix not in _TEXT_SUFFIXES and name.upper() != "DICOMDIR":
            start = _first_bytes(folder / name)
            # Archives export DICOM as IM000001, or under its UID. What cannot be opened may be one, and gets an error.
            if not suffix.strip(".0123456789") and (start is None or dicom.is_dicom(start)):
                yield prefix + name
            elif suffix in _OTHER_IMAGE_SUFFIXES or (start and _starts_an_image(start)):
                passed_over.append(prefix + name)


def _first_bytes(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            return file.read(dicom.MAGIC_END)
    except OSError:
        return None


def _starts_an_image(start: bytes) -> bool:
    return start.startswith(_SIGNATURES) or start[8:12] == b"WEBP" or dicom.is_dicom(start) or heic.is_heic(start)
