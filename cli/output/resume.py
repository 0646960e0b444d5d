"""`infer --out`: a file that grows row by row, and can be taken up where it stopped."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from edge_uq.cli.output.formats import Resumable, StoredRow, Writer
from edge_uq.errors import UsageError
from edge_uq.storage import atomic_file, sha256

_NUMBER = re.compile(r"(?<![\w.])(\d+\.\d+(?:e-?\d+)?|\d+e-\d+)(?![\w.])")


class _Line(NamedTuple):
    file: str
    text: bytes
    row: StoredRow


def check_unused(path: Path) -> None:
    if path.is_dir() or (path.is_file() and path.stat().st_size):
        raise UsageError(f"{path}: exists; give --resume to go on with it, or choose another --out")


@contextmanager
def appending(path: Path, header: str) -> Iterator[Callable[[str], None]]:
    with path.open("ab", buffering=0) as file:

        def write(text: str) -> None:
            left = _encoded(text)
            try:
                while left:
                    left = left[file.write(left) :]
            except OSError as error:
                raise OSError(
                    error.errno, f"{error.strerror}; the finished rows are kept for --resume", path
                ) from error

        if not path.stat().st_size:
            write(header)
        yield write


def take_up(
    path: Path, writer: Writer, files: Sequence[str], settings: dict[str, object], row_of: Callable[[str], str]
) -> tuple[list[str], int]:
    """Keep the rows that still hold. Return the files that then have none, and how many kept rows are errors.

    `settings` are the fields that this run gives every result; a file with other values is refused. A row goes if
    its image has changed since, or if it was cut short. A format that records no hashes keeps no row.
    """
    if not isinstance(writer, Resumable):
        raise UsageError("a table cannot be resumed; use --format jsonl or csv")
    if not path.is_file():
        return list(files), 0
    lines = _read(path, writer, files)
    answers = [line for line in lines if not line.row.get("error")]
    for name, wanted in settings.items():
        if other := {str(line.row.get(name)) for line in answers if writer.traceable} - {str(wanted)}:
            cause = "another model, calibration or policy" if name == "bundle_sha256" else "other settings"
            raise UsageError(
                f"{path}: its rows came from {cause} ({name} is {min(other)}, not {wanted}); choose another --out"
            )

    def holds(line: _Line) -> bool:
        if line.row.get("error"):
            return _encoded(row_of(line.file)) == line.text
        with suppress(OSError):
            return sha256(Path(line.file)) == line.row["image_sha256"]
        return False

    kept = [line for line in lines if writer.traceable and holds(line)]
    # No field tells adaptive sampling from a fixed T, so the last answer is worked out again and must be the same.
    for last in [line for line in (kept if writer.traceable else lines) if not line.row.get("error")][-1:]:
        if not _alike(_encoded(row_of(last.file)).decode(), last.text.decode()):
            raise UsageError(
                f"{path}: its row for {last.file} came from another model, image or settings; choose another --out"
            )
    content = _encoded(writer.header()) + b"".join(line.text for line in kept)
    if len(content) != path.stat().st_size:
        with atomic_file(path) as draft:
            draft.write_bytes(content)
            draft.chmod(path.stat().st_mode)
    done = {line.file for line in kept}
    return [file for file in files if file not in done], sum(bool(line.row.get("error")) for line in kept)


def _read(path: Path, writer: Resumable, files: Sequence[str]) -> list[_Line]:
    """Return the whole rows, or raise UsageError if this command did not write the file."""
    foreign = UsageError(
        f"{path}: not this release's output of this command, for these paths and this format; choose another --out"
    )
    header = _encoded(writer.header())
    by_name = {_encoded(writer.name(file)).decode(): file for file in files}
    lines: list[_Line] = []
    with path.open("rb") as rows:
        if not header.startswith(rows.read(len(header))):
            raise foreign
        for text in rows:
            if not text.endswith(b"\n"):
                if not (lines or header or text.startswith(b'{"path"') or b'{"path"'.startswith(text)):
                    raise foreign
                break
            try:
                row = writer.read(text.decode())
                lines.append(_Line(by_name[_encoded(row["path"]).decode()], text, row))
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise foreign from error
    return lines


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _alike(first: str, second: str) -> bool:
    """Return whether both are the same text, with numbers as near as two batches on a GPU leave them."""
    ours, theirs = _NUMBER.split(first), _NUMBER.split(second)
    numbers = zip(map(float, ours[1::2]), map(float, theirs[1::2]), strict=False)
    return ours[::2] == theirs[::2] and all(math.isclose(*pair, rel_tol=0.01, abs_tol=1e-9) for pair in numbers)
