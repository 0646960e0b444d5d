"""The cells of a CSV file or a workbook, as text under their columns' names."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edge_uq.errors import DataError, first_line

MAX_FILE_BYTES = 32_000_000
# The earliest that fits counts, and any bytes fit the last.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
_HEADER_WITHIN = 50
# Rows may end in a few more separators than the header does.
_SPARE_COLUMNS = 8


def column_key(name: str) -> str:
    """Return what the spellings of a column's name share: `Image ID`, `image_id` and `imageId` are one."""
    return re.sub(r"[\s_.-]+", "", unicodedata.normalize("NFKC", name).lower())


class Table:
    """The rows below a header that hold anything, and do not repeat it."""

    def __init__(self, name: str, columns: list[NDArray[np.object_]], header_line: int, code_page: str = "") -> None:
        """Each column begins with its header. Taking them one by one copies no more of a large table than it must."""
        self.name = name
        self.code_page = code_page
        """The legacy encoding that the text was taken to be in. Its letters beyond ASCII are a guess."""
        self.header = [_trimmed(column[0]) for column in columns]
        filled = np.any([column != "" for column in columns], axis=0)
        self._columns, self._kept = columns, filled & np.any([column != column[0] for column in columns], axis=0)
        self.lines: list[int] = (header_line + np.flatnonzero(self._kept)).tolist()

    def __len__(self) -> int:
        return len(self.lines)

    def find(self, names: Iterable[str]) -> list[int]:
        """Return the positions of the columns with these names, in the order of `names`."""
        keys = list(map(column_key, self.header))
        found = []
        for name in names:
            if keys.count(key := column_key(name)) > 1:
                raise DataError(f"{self.name}: two columns are named {name}; keep one")
            found += [keys.index(key)] if key in keys else []
        return list(dict.fromkeys(found))

    def sample(self, column: int) -> list[str]:
        """Return up to 200 of a column's filled cells, spread over its length."""
        cells = self._columns[column][self._kept]
        filled = cells[cells != ""]
        return [text for cell in filled[:: len(filled) // 200 + 1] if (text := _trimmed(cell))]

    def categories(self, column: int, most: int) -> set[str]:
        """Return a column's different cells, or none if there are more than `most`."""
        different = set(self._columns[column][self._kept])
        return set(map(_trimmed, different)) if len(different) <= most else set()

    def cells(self, column: int) -> list[str]:
        return list(map(cache(_trimmed), self._columns[column][self._kept]))


def _trimmed(cell: str) -> str:
    return cell.strip() if cell.isascii() else unicodedata.normalize("NFC", cell).strip().strip("\ufeff\u200b")


def read_tables(path: Path, names: Collection[str]) -> list[Table]:
    """Return the file's table, or that of each sheet. Its header is the early row that holds most of `names`.

    A file or a sheet with no such row gives no table.
    """
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(
            f"{path}: larger than {MAX_FILE_BYTES // 10**6} MB; keep only the image, label and lesion columns"
        )
    keys = set(map(column_key, names))
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise DataError(f"{path}: this kind of workbook is not read; save it as .xlsx or as CSV")
    return _read_workbook(path, keys) if path.suffix.lower() in (".xlsx", ".xlsm") else _read_csv(path, keys)


def _known_names(row: Sequence[str], keys: set[str]) -> int:
    return len(keys.intersection(map(column_key, row))) if sum(bool(cell.strip()) for cell in row) > 1 else 0


def _read_workbook(path: Path, keys: set[str]) -> list[Table]:
    import pandas as pd  # It is slow to load, and a set in folders needs none of it.

    try:
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=str, na_filter=False, engine="openpyxl")
    except (OSError, ImportError):
        raise
    except Exception as error:  # Damaged archives raise nearly every built-in type.
        raise DataError(f"{path}: not a workbook that can be read ({first_line(error)}); save it again") from error
    tables = []
    for sheet, cells in sheets.items():
        rows = cells.fillna("").to_numpy(object)
        known = [_known_names(row, keys) for row in rows[:_HEADER_WITHIN]]
        if any(known):
            name, start = f"{path}, sheet {sheet}" if len(sheets) > 1 else str(path), known.index(max(known))
            tables.append(Table(name, list(rows[start:].T), start + 1))
    return tables


def _read_csv(path: Path, keys: set[str]) -> list[Table]:
    import charset_normalizer
    import pandas as pd

    # Left to judge by itself, the library takes a short UTF-8 file with a few odd letters for some code page.
    readings = list(charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=math.inf))
    decoded = min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding))
    code_page = "" if decoded.encoding.startswith("utf") else decoded.encoding
    text = io.TextIOWrapper(io.BytesIO(decoded.output().replace(b"\0", b"")), "utf-8")
    del decoded, readings
    try:
        rows = [
            (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
            for number, line in enumerate(islice(text, _HEADER_WITHIN))
            for separator in ",;\t|"
        ]
        start, separator, header = max(rows, key=lambda row: _known_names(row[2], keys), default=(0, ",", []))
        if not _known_names(header, keys):
            return []
        text.seek(0)
        cells = pd.read_csv(
            text,
            sep=separator,
            names=range(len(header) + _SPARE_COLUMNS),
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            skiprows=start,
        )
    except (csv.Error, pd.errors.ParserError) as error:
        raise DataError(f"{path}: not valid CSV ({first_line(error)}); check its quotes and separators") from error
    text.close()
    columns = [column.to_numpy() for _, column in cells.items()]
    if (overlong := np.any([column != "" for column in columns[len(header) :]], axis=0)).any():
        line = start + 1 + overlong.argmax()
        raise DataError(f"{path}, line {line}: more cells than the header has; quote any {separator!r}")
    return [Table(str(path), columns[: len(header)], start + 1, code_page)]
