"""Writes that either happen whole or leave what was there."""

import ctypes
import glob
import hashlib
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edge_uq.errors import UsageError

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def check_writable(target: Path) -> None:
    """Refuse a file or folder that could not be written, before the work that would fill it. Nothing is left behind."""
    if target.exists() and not (target.is_file() or target.is_dir()):  # A pipe or device is written to in place.
        return
    try:
        # What is written is renamed into place, so it is the nearest folder above it that must take a new entry.
        with tempfile.TemporaryDirectory(
            dir=next(parent for parent in target.resolve().parents if parent.exists())
        ) as trial:
            Path(trial, f".{target.name}.{'0' * 8}.partial").touch()
    except OSError as error:
        raise UsageError(f"{target}: cannot be written ({error.strerror}); choose another place") from error


@contextmanager
def atomic_file(target: Path) -> Iterator[Path]:
    """Yields a path beside `target`, and renames it into place if the block finishes."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.partial")
    try:
        yield draft
        _flush(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    if target.exists() and not target.is_file():  # A pipe or device must be written to, not replaced.
        target.write_text(text, encoding="utf-8")
        return
    with atomic_file(target) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """Yields an empty folder beside `target`, and swaps it into place if the block finishes."""
    target = target.resolve()
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    for other in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
        # One that no process holds was left by one that was killed.
        with suppress(OSError), _held(other) as abandoned:
            if abandoned:
                shutil.rmtree(other)
    draft.mkdir(parents=True)
    with _held(draft):
        try:
            yield draft
            for path in draft.rglob("*"):
                if path.is_file():
                    _flush(path)
            if target.exists():
                _exchange(draft, target)
            else:
                draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def _held(folder: Path) -> Iterator[bool]:
    """Whether this process got the folder's lock, which ends with the block or with the process."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    handle, locked = os.open(folder, os.O_RDONLY), False
    try:
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        yield locked
    finally:
        os.close(handle)


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _exchange(first: Path, second: Path) -> None:
    # Linux swaps two folders in one step, so that even a kill leaves one of them in place.
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if swap and swap(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0:
        return
    aside = first.with_suffix(".old")
    second.rename(aside)
    try:
        first.rename(second)
    except BaseException:
        aside.rename(second)
        raise
    aside.rename(first)
