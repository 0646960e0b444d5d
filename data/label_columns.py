"""A table's labels: a column of names as in HAM10000, or one-hot columns as in the ISIC challenges."""

import logging
from collections.abc import Collection
from functools import cache
from itertools import combinations

import numpy as np

from edge_uq.data.label_files import Columns
from edge_uq.data.names import known_id, known_labels, plain_value
from edge_uq.data.tables import Table, column_key
from edge_uq.errors import DataError
from edge_uq.progress import format_names

log = logging.getLogger(__name__)

# The ISIC 2019 test labels carry the weights beside their classes, and pandas writes its row numbers so.
_NOT_CLASSES = ("scoreweight", "validationweight", "", "unnamed:0", "index")
# ISIC 2017 marks these two, and a row with neither is a naevus.
_ISIC_2017 = {"melanoma", "seborrheic_keratosis"}
# More rows without a mark than this share are no slips, but a class that has no column.
_MAX_UNMARKED = 0.1


class LabelColumns:
    """The columns of a table that could hold its labels. It is false where there are none."""

    def __init__(self, table: Table, columns: Columns, taken: Collection[int]) -> None:
        """`taken` are the columns that hold something else."""
        self._table = table
        named = {table.header[column]: _labels(table.cells(column)) for column in table.find(columns.choices()[1])}
        self._named = {name: labels for name, labels in named.items() if any(labels)}
        self._one_hot = [] if columns.label else _one_hot_columns(table, {*taken, *table.find(named)})
        # Beside a column of labels, columns of zeros and ones are metadata unless they are named after its classes.
        classes = {plain_value(table.header[column]) for column in self._one_hot}
        if named and all(classes.isdisjoint(labels) for labels in self._named.values()):
            self._one_hot = []

    def __bool__(self) -> bool:
        return bool(self._named or self._one_hot)

    def tell_classes_apart(self) -> bool:
        return bool(self._one_hot) or any(len(set(labels) - {""}) > 1 for labels in self._named.values())

    def read(self) -> tuple[str, list[str]]:
        """Return where the labels came from, and each row's: in lower case, and empty where it has none."""
        table, found = self._table, {f"column {name}": labels for name, labels in self._named.items()}
        if self._one_hot:
            found["the one-hot columns"] = _one_hot_labels(table, self._one_hot)
        for (first, ours), (second, theirs) in combinations(found.items(), 2):
            if not _agree(ours, theirs):
                offered = (f"{name} ({format_names(sorted(set(found[name]) - {''}), 3)})" for name in found)
                raise DataError(
                    f"{table.name}: {first} and {second} could both be the label, and they disagree; "
                    f"choose with --label-column from {format_names(offered, 10)}"
                )
        source = min(found, key=lambda name: found[name].count(""))
        if table.code_page and (unsure := [label for label in set(found[source]) if not label.isascii()]):
            raise DataError(
                f"{table.name}: its text is in a legacy code page, in which labels such as {min(unsure)} can be read "
                "in several ways; save it as UTF-8"
            )
        return source, found[source]


def _labels(cells: list[str]) -> list[str]:
    return list(map(known_labels(set(cells)).__getitem__, cells))


def _agree(first: list[str], second: list[str]) -> bool:
    """Return whether two columns name the same classes, perhaps in other words, wherever both give one."""
    pairs = {pair for pair in set(zip(first, second, strict=True)) if all(pair)}
    ours, theirs = {one for one, _ in pairs}, {other for _, other in pairs}
    swapped = any(one != other and one in theirs for one, other in pairs)
    return len(pairs) == len(ours) == len(theirs) > 0 and not swapped


def _mark(cell: str) -> str:
    """Return `1` or `0` for a cell that holds one, an empty string for a placeholder, and else the cell."""
    otherwise = cell if known_id(cell) else ""
    try:
        return {0.0: "0", 1.0: "1"}.get(float(plain_value(cell).replace(",", ".")), otherwise)
    except ValueError:
        return {"false": "0", "true": "1"}.get(cell.lower(), otherwise)


def _one_hot_columns(table: Table, taken: Collection[int]) -> list[int]:
    """Return the columns of zeros and ones, if they are the greater part: metadata has yes-or-no columns too."""
    others = [n for n, name in enumerate(table.header) if n not in taken and column_key(name) not in _NOT_CLASSES]
    marks = {column: found for column in others if (found := list(filter(None, map(_mark, table.sample(column)))))}
    binary = [column for column, found in marks.items() if 2 * (found.count("0") + found.count("1")) >= len(found)]
    return binary if len(binary) > 1 and 2 * len(binary) >= len(marks) else []


def _one_hot_labels(table: Table, columns: list[int]) -> list[str]:
    classes = [plain_value(table.header[column]) for column in columns]
    ones, zeros = np.zeros((2, len(table), len(columns)), bool)
    for place, column in enumerate(columns):
        marks = list(map(cache(_mark), table.cells(column)))
        if odd := set(marks) - {"0", "1", ""}:
            row = next(row for row, mark in enumerate(marks) if mark in odd)
            raise DataError(
                f"{table.name}, line {table.lines[row]}: column {classes[place]} holds {marks[row]!r}; "
                "a class column holds only 0 and 1"
            )
        ones[:, place], zeros[:, place] = (np.array(marks, object) == mark for mark in "10")
    if len(twice := np.flatnonzero(ones.sum(axis=1) > 1)):
        marked = " and ".join(classes[place] for place in np.flatnonzero(ones[twice[0]]))
        raise DataError(f"{table.name}, line {table.lines[twice[0]]}: marked as {marked}; keep one class")
    labels = np.where(ones.any(axis=1), np.array(classes, object)[ones.argmax(axis=1)], "")
    unmarked = np.flatnonzero(zeros.any(axis=1) & ~ones.any(axis=1))
    if {name.replace(" ", "_") for name in classes} == _ISIC_2017:
        labels[unmarked] = "nevus"
    elif len(unmarked):
        lines = format_names(table.lines[row] for row in unmarked)
        fault = f"{table.name}: {len(unmarked)} rows are zero in every one-hot column (lines {lines})"
        if len(unmarked) > _MAX_UNMARKED * len(table):
            raise DataError(f"{fault}; add a column for their class, or remove the rows if they have no label")
        log.warning("%s, so they have no label", fault)
    return labels.tolist()
