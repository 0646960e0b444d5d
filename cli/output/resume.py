"""`infer --out`: a file that grows row by row, and can be taken up where it stopped."""

import csv
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from edge_uq.cli.output.console import log
from edge_uq.cli.output.formats import Csv, Isic, JsonLines, StoredRow, Table, Writer
from edge_uq.errors import UsageError
from edge_uq.progress import format_names
from edge_uq.storage import atomic_file, sha256

_NUMBER = re.compile(r"(?<![\w.])(\d+\.\d+(?:e-?\d+)?|\d+e-\d+)(?![\w.])")


class _Line(NamedTuple):
    file: str
    text: bytes
    row: StoredRow
    image_sha256: str | None
    """Of the file as it is now; None if it is out of reach."""


class Stored(NamedTuple):
    left: list[str]
    """The files that have no row."""
    failures: int
    """How many of the others' rows are errors."""
    answered: dict[str, str]
    """For each of the files whose answer is kept, the hash that its row records."""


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
                cause = f"{error.strerror}; the finished rows are kept for --resume"
                raise OSError(error.errno, cause, path) from error

        if not path.stat().st_size:
            write(header)
        yield write


def take_up(
    path: Path, writer: Writer, files: Sequence[str], settings: dict[str, object], row_of: Callable[[str], str]
) -> Stored:
    """Keep the rows that still hold.

    `settings` are the fields that this run gives every result; a file with other values is refused. A row goes if
    its image has changed since, if it was cut short, or if its format records no hashes. But the row of an image
    that is out of reach always stays, since it could not be made again.
    """
    if isinstance(writer, Table):
        raise UsageError("a table cannot be resumed; use --format jsonl or csv")
    if not path.is_file():
        return Stored(list(files), 0, {})
    lines = _read(path, writer, files)
    answers = [line for line in lines if not line.row.get("error")]
    # Whether a row says which bundle, image and settings it came from.
    traceable = not isinstance(writer, Isic)
    for name, wanted in settings.items():
        if other := {str(line.row.get(name)) for line in answers if traceable} - {str(wanted)}:
            cause = "another model, calibration or policy" if name == "bundle_sha256" else "other settings"
            raise _refusal(path, f"its rows came from {cause} ({name} is {min(other)}, not {wanted})")

    def holds(line: _Line) -> bool:
        if line.image_sha256 is None:
            return True
        if line.row.get("error"):
            return _encoded(row_of(line.file)) == line.text
        return line.image_sha256 == line.row.get("image_sha256")

    kept = [line for line in lines if holds(line)]
    kept_answers = [line for line in kept if not line.row.get("error")]
    out_of_reach = [line.file for line in kept_answers if line.image_sha256 is None]
    repeatable = [line for line in (kept_answers if traceable else answers) if line.image_sha256]
    if out_of_reach and not (repeatable or traceable):
        raise UsageError(
            f"{path}: all its images are out of reach, so nothing shows which model gave its rows; "
            "bring them back, or choose another --out"
        )
    # No field tells adaptive sampling from a fixed T, so the last answer is worked out again and must be the same.
    last = repeatable[-1] if repeatable else None
    if last and not _alike(_encoded(row_of(last.file)).decode(), last.text.decode()):
        raise _refusal(path, f"its row for {last.file} came from another model, image or settings")
    content = _encoded(writer.header()) + b"".join(line.text for line in kept)
    if len(content) != path.stat().st_size:
        with atomic_file(path) as draft:
            draft.write_bytes(content)
            draft.chmod(path.stat().st_mode)
    if out_of_reach:
        names = format_names(out_of_reach)
        log.warning("%s: %d images are out of reach, and their rows are kept: %s", path, len(out_of_reach), names)
    rows = {line.file: line.row for line in kept}
    return Stored(
        [file for file in files if file not in rows],
        sum(bool(rows[file].get("error")) for file in files if file in rows),
        {file: rows[file]["image_sha256"] for file in files if rows.get(file, {}).get("image_sha256")},
    )


def _read(path: Path, writer: JsonLines | Csv | Isic, files: Sequence[str]) -> list[_Line]:
    """Return the whole rows, or raise UsageError if this command did not write the file."""
    foreign = _refusal(path, "not this release's output of this command, for these paths and this format")
    earlier = UsageError(
        f"{path}: written by an earlier release, whose probabilities were not calibrated, so new rows cannot join "
        "its own; choose another --out, or finish it with that release"
    )
    header = _encoded(writer.header())
    by_name = {_encoded(writer.name(file)).decode(): file for file in files}
    lines: list[_Line] = []
    with path.open("rb") as rows:
        if not header.startswith(start := rows.read(len(header))):
            raise earlier if header.startswith(start.splitlines()[0] + b",raw_p_") else foreign
        for text in rows:
            if not text.endswith(b"\n"):
                if not (lines or header or text.startswith(b'{"path"') or b'{"path"'.startswith(text)):
                    raise foreign
                break
            try:
                row = writer.read(text.decode())
                name = _encoded(row["path"]).decode()
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError, csv.Error) as error:
                raise foreign from error
            if "probabilities" in row and "raw_probabilities" not in row:
                raise earlier
            if name in by_name:
                lines.append(_Line(by_name[name], text, row, _sha256_now(by_name[name])))
            elif os.path.isfile(name):  # noqa: PTH113 (Path raises where a folder may not be read)
                raise foreign
            # A folder gets an error's row while it is out of reach, and loses it once it is back.
            elif not (row.get("error") and os.path.isdir(name)):  # noqa: PTH112
                lines.append(_Line(name, text, row, None))
    return lines


def _refusal(path: Path, cause: str) -> UsageError:
    return UsageError(f"{path}: {cause}; choose another --out")


def _sha256_now(file: str) -> str | None:
    try:
        return sha256(Path(file))
    except OSError:
        return None


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _alike(first: str, second: str) -> bool:
    """Return whether both are the same text, with numbers as near as two batches on a GPU leave them."""
    ours, theirs = _NUMBER.split(first), _NUMBER.split(second)
    numbers = zip(map(float, ours[1::2]), map(float, theirs[1::2]), strict=False)
    return ours[::2] == theirs[::2] and all(math.isclose(*pair, rel_tol=0.01, abs_tol=1e-9) for pair in numbers)
