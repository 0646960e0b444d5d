"""Writes that either happen whole or leave what was there, by one writer at a time."""

import ctypes
import errno
import glob
import hashlib
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from edge_uq.errors import UsageError

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# File systems take names of 255 bytes, and a draft's name is longer than its target's.
_LONGEST_STEM = 200


def sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def check_writable(target: Path) -> None:
    """Refuse a file or folder that could not be written, before the work that would fill it. Nothing is left behind."""
    try:
        if _is_device(target):
            return
        # What is written is renamed into place, so it is the nearest folder above it that must take a new entry.
        with tempfile.TemporaryDirectory(
            dir=next(parent for parent in target.resolve().parents if parent.exists())
        ) as trial:
            Path(trial, target.resolve().name).touch()
    except OSError as error:
        raise UsageError(f"{target}: cannot be written ({error.strerror}); choose another place") from error


@contextmanager
def only_writer(target: Path) -> Iterator[None]:
    """Hold `target` for the block, and refuse any other writer of it meanwhile. A kill lets go of it too."""
    check_writable(target)
    if _is_device(target):
        yield
        return
    import filelock  # Only here: its import would slow every start.

    lock = target.resolve().with_name(f"{_hidden_stem(target.resolve())}.lock")
    with ExitStack() as stack:
        for folder in reversed([parent for parent in lock.parents if not parent.exists()]):
            folder.mkdir(exist_ok=True)
            stack.callback(_tidy, folder.rmdir)
        try:
            stack.enter_context(filelock.FileLock(lock, blocking=False))
        except filelock.Timeout as error:
            raise UsageError(
                f"{target}: another process is writing it; wait until that has ended, or choose another --out"
            ) from error
        # Removed while it is still held, so that nobody can hold the same file. On Windows, filelock removes it.
        stack.callback(_tidy, lock.unlink)
        yield


def atomic_file(target: Path) -> AbstractContextManager[Path]:
    """Yields a path beside `target`, and renames it into place if the block finishes. A device is written in place."""
    return _naming(target, target) if _is_device(target) else _atomic(target.resolve(), Path.touch)


def atomic_folder(target: Path) -> AbstractContextManager[Path]:
    """Yields an empty folder beside `target`, and swaps it into place if the block finishes."""
    return _atomic(target.resolve(), Path.mkdir)


def write_text(target: Path, text: str) -> None:
    with atomic_file(target) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def _atomic(target: Path, create: Callable[[Path], None]) -> Iterator[Path]:
    with _naming(target, _new_draft(target)) as draft:
        create(draft)
        with _locked(draft):
            try:
                yield draft
                for path in filter(Path.is_file, [draft, *draft.rglob("*")]):
                    with path.open("rb+") as file:
                        os.fsync(file.fileno())
                if draft.is_dir() and target.exists():
                    _exchange(draft, target)
                else:
                    draft.replace(target)
            finally:
                _remove(draft)


@contextmanager
def _naming(target: Path, draft: Path) -> Iterator[Path]:
    """Make a full disk's error name the target. By itself it names no file, or the draft, or the source of a copy."""
    try:
        yield draft
    except OSError as error:
        written = Path(error.filename2 or error.filename or draft)
        if error.errno not in _NO_ROOM or not written.is_relative_to(draft):
            raise
        raise OSError(error.errno, error.strerror, str(target / written.relative_to(draft))) from error


def _is_device(target: Path) -> bool:
    """Return whether it is a pipe or a device, which is written to in place and never replaced."""
    return target.exists() and not (target.is_file() or target.is_dir())


def _tidy(remove: Callable[[], None]) -> None:
    with suppress(OSError):
        remove()


def _remove(draft: Path) -> None:
    if draft.is_dir():
        shutil.rmtree(draft, ignore_errors=True)
    else:
        draft.unlink(missing_ok=True)


def _hidden_stem(target: Path) -> str:
    """Return how the names of the target's drafts and lock begin."""
    name = os.fsencode(target.name)
    return f".{target.name if len(name) <= _LONGEST_STEM else hashlib.sha256(name).hexdigest()}"


def _new_draft(target: Path) -> Path:
    """Return an unused name beside `target`, and remove the drafts that killed processes left there."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for other in target.parent.glob(f"{glob.escape(_hidden_stem(target))}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError), _locked(other) as abandoned:
            if abandoned:
                _remove(other)
    return target.with_name(f"{_hidden_stem(target)}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Whether this process got the lock on a draft, until the block or the process ends. filelock takes no folder."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    handle, locked = os.open(path, os.O_RDONLY), False
    try:
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        yield locked
    finally:
        os.close(handle)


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
