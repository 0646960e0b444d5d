"""CSV lines whose text stays text, in a spreadsheet and in a terminal."""

import csv
import io
import re
from collections.abc import Iterable

# A spreadsheet that expects semicolons begins a new cell after each.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[=+\-@])""")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def as_text(cell: str) -> str:
    """With an apostrophe before what would run as a formula, and control characters spelt out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], _FORMULA.sub(r"\1'", cell))


def csv_line(cells: Iterable[object]) -> str:
    """One line, with its line end."""
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(as_text(cell) if isinstance(cell, str) else cell for cell in cells)
    return line.getvalue()
