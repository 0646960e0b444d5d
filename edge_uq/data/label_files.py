"""Label CSVs: a column of labels as in HAM10000, or one-hot columns as in the ISIC challenges."""

import csv
import io
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer
from pydantic import Field

from edge_uq.errors import DataError
from edge_uq.progress import format_names
from edge_uq.schema import FrozenModel

MAX_FILE_BYTES = 32_000_000
# Where a file has several of these, the earliest counts.
IMAGE_COLUMNS = ("image_id", "image", "isic_id", "image_name", "filename", "file_name", "file", "path", "id")
LABEL_COLUMNS = ("dx", "label", "class", "diagnosis", "target")
LESION_COLUMNS = ("lesion_id", "lesion")
# The ISIC 2019 test labels carry these beside their classes.
_NOT_CLASSES = ("score_weight", "validation_weight")


class Columns(FrozenModel):
    """The names of a label file's columns, where they are not the usual ones."""

    image: str | None = None
    label: str | None = None
    lesion: str | None = None
    attributes: tuple[str, ...] = Field(default=(), exclude=True)
    """Further columns to read, such as the sex or the site, for figures by group."""

    def choices(self) -> list[tuple[str, ...]]:
        """For the image, the label and the lesion: the names that may hold it."""
        usual = (IMAGE_COLUMNS, LABEL_COLUMNS, LESION_COLUMNS)
        return [(_column_name(name),) if name else names for (_, name), names in zip(self, usual, strict=False)]


USUAL_COLUMNS = Columns()


class NoImageColumnError(DataError):
    """The table may have nothing to do with the images."""


@dataclass(frozen=True)
class Row:
    line: int
    image: str
    label: str
    """Lower case; empty where the file gives none."""
    lesion: str
    attributes: tuple[str, ...] = ()
    """Its cell in each of the columns' `attributes`; empty where it has none."""


def read_rows(path: Path, columns: Columns = USUAL_COLUMNS) -> list[Row]:
    """Every row that holds anything. A file of metadata alone gives rows without labels."""
    header, lines = _table(path, columns)
    image, label, lesion = (next((name for name in names if name in header), "") for names in columns.choices())
    for name in (image, label, lesion):
        if name and list(map(_column_name, header)).count(name) > 1:
            raise DataError(f"{path}: two columns are named {name}; keep one")
    attributes = [
        {_column_name(name): name for name in header}.get(_column_name(one), "") for one in columns.attributes
    ]
    records = [(line, dict(zip(header, cells, strict=False))) for line, cells in lines]
    classes = (
        [] if label or columns.label else _one_hot_columns(header, [record for _, record in records], {image, lesion})
    )
    return [
        Row(
            line,
            record.get(image, ""),
            _one_hot_label(record, classes, f"{path}, line {line}") if classes else record.get(label, "").lower(),
            record.get(lesion, "").lower() if lesion else "",
            tuple(record.get(name, "") for name in attributes),
        )
        for line, record in records
    ]


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _table(path: Path, columns: Columns) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header, and the numbered rows below it. The header is the first row that names an image column."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(
            f"{path}: larger than {MAX_FILE_BYTES // 10**6} MB; keep only the image, label and lesion columns"
        )
    text = unicodedata.normalize("NFC", str(charset_normalizer.from_path(path).best() or ""))
    choices = columns.choices()
    known = {name for names in choices for name in names}
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
        except csv.Error as error:
            raise DataError(f"{path}, line {reader.line_num}: not valid CSV ({error})") from error
        for position, (_, cells) in enumerate(rows[:50]):
            if sum(map(bool, cells)) < 2 or not set(map(_column_name, cells)) & set(choices[0]):
                continue
            header = [_column_name(cell) if _column_name(cell) in known else cell.lower() for cell in cells]
            body = [(line, row) for line, row in rows[position + 1 :] if row != cells]
            for line, row in body:
                if any(row[len(header) :]):
                    raise DataError(f"{path}, line {line}: more cells than the header has; quote any {separator!r}")
            return [name or f"#{index}" for index, name in enumerate(header)], body
    mend = "check --image-column" if columns.image else "give --image-column"
    raise NoImageColumnError(f"{path}: no header row names an image column ({format_names(choices[0], 20)}); {mend}")


def _mark(cell: str) -> bool | None:
    """Whether a cell holds a one or a zero; None for anything else."""
    try:
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    except ValueError:
        return {"false": False, "true": True}.get(cell.lower())


def _one_hot_columns(header: list[str], records: list[dict[str, str]], taken: set[str]) -> list[str]:
    """The columns of zeros and ones, if they are the greater part: metadata has a few yes-or-no columns too."""
    others = [name for name in header if name not in {*taken, *_NOT_CLASSES} and not name.startswith("#")]
    cells = {name: filled for name in others if (filled := [record[name] for record in records if record.get(name)])}
    columns = [name for name, own in cells.items() if 2 * sum(_mark(cell) is not None for cell in own) >= len(own)]
    return columns if len(columns) > 1 and 2 * len(columns) >= len(cells) else []


def _one_hot_label(record: dict[str, str], classes: list[str], place: str) -> str:
    marks = {name: _mark(record.get(name) or "0") for name in classes}
    for name, mark in marks.items():
        if mark is None:
            raise DataError(f"{place}: column {name} holds {record[name]!r}; a class column holds only 0 and 1")
    marked = [name for name, mark in marks.items() if mark]
    if len(marked) > 1:
        raise DataError(f"{place}: marked as {' and '.join(marked)}; keep one class")
    return marked[0] if marked else ""
