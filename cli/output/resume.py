"""`infer --out`: a file that grows row by row, and can be taken up where it stopped."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from edge_uq.cli.output.formats import Resumable, Writer
from edge_uq.errors import UsageError

_NUMBER = re.compile(r"(?<![\w.])(\d+\.\d+(?:e-?\d+)?|\d+e-\d+)(?![\w.])")


def check_unused(path: Path) -> None:
    if path.is_dir() or (path.is_file() and path.stat().st_size):
        raise UsageError(f"{path}: exists; give --resume to go on with it, or choose another --out")


@contextmanager
def appending(path: Path, header: str) -> Iterator[Callable[[str], None]]:
    path.parent.mkdir(parents=True, exist_ok=True)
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


def take_up(path: Path, writer: Writer, files: Sequence[str], row_of: Callable[[str], str]) -> tuple[list[str], int]:
    """Return the files that have no row yet, and how many rows are errors. A last row that is cut short is removed.

    The last answer is worked out again: only if it comes out the same were the model and settings the same.
    """
    if not isinstance(writer, Resumable):
        raise UsageError("a table cannot be resumed; use --format jsonl or csv")
    if not path.is_file():
        return list(files), 0
    foreign = UsageError(
        f"{path}: not the output of this command, for these paths and this format; choose another --out"
    )
    header = _encoded(writer.header())
    by_name = {_encoded(writer.name(file)).decode(): file for file in files}
    done: set[str] = set()
    failures, last = 0, None
    with path.open("rb") as rows:
        first = rows.read(len(header))
        if not header.startswith(first):
            raise foreign
        whole = len(header) if first == header else 0
        for line in rows:
            if not line.endswith(b"\n"):
                if not (done or header or line.startswith(b'{"path"') or b'{"path"'.startswith(line)):
                    raise foreign
                break
            try:
                name, failed = writer.read(line.decode())
                done.add(file := by_name[_encoded(name).decode()])
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise foreign from error
            failures, whole = failures + failed, whole + len(line)
            last = last if failed else (file, line)
    if last and not _alike(_encoded(row_of(last[0])).decode(), last[1].decode()):
        raise UsageError(
            f"{path}: its row for {last[0]} came from another model, image or settings; choose another --out"
        )
    with path.open("rb+") as rows:
        rows.truncate(whole)
    return [file for file in files if file not in done], failures


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _alike(first: str, second: str) -> bool:
    """Return whether both are the same text, with numbers as near as two batches on a GPU leave them."""
    ours, theirs = _NUMBER.split(first), _NUMBER.split(second)
    numbers = zip(map(float, ours[1::2]), map(float, theirs[1::2]), strict=False)
    return ours[::2] == theirs[::2] and all(math.isclose(*pair, rel_tol=0.01, abs_tol=1e-9) for pair in numbers)
