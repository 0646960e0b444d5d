"""What the tables beside a set's images say about each: its label, its lesion or patient, and its split."""

import filecmp
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations
from pathlib import Path

from edge_uq.data.image_index import ANNOTATION_WORDS, ImageIndex
from edge_uq.data.label_columns import LabelColumns
from edge_uq.data.label_files import PATIENT_COLUMNS, Columns
from edge_uq.data.names import known_id, plain_value, split_named
from edge_uq.data.tables import Table, column_key, read_tables
from edge_uq.errors import DataError
from edge_uq.folders import IMAGE_SUFFIXES, visible_entries, warn_left_out
from edge_uq.progress import format_names

log = logging.getLogger(__name__)

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".ods")
_SPLIT_COLUMNS = ("split", "subset", "partition", "set", "datasplit")
_FLAG_COLUMNS = {"isvalid": "val", "isval": "val", "istest": "test"}
_NOT_PHOTOGRAPHS = re.compile(rf"(?:^|[ _-])(?:{ANNOTATION_WORDS}|label|thumb\w*)(?:[ _-]|path|file|$)")

_Matches = list[Sequence[int]]
"""For each row, the images that it may mean."""


class NoImageColumnError(DataError):
    """The table may have nothing to do with the images."""


class Sheet:
    """A table, with the columns that could be the image, the lesion, the patient, the split and the label."""

    def __init__(self, path: Path, table: Table, columns: Columns) -> None:
        self.path, self.table, self._columns = path, table, columns
        self.images = _image_columns(table, columns)
        self.lesions = table.find(columns.choices()[2])[:1]
        self.patients = table.find(PATIENT_COLUMNS)[:1]
        self.splits = _split_columns(table)

    @cached_property
    def labels(self) -> LabelColumns:
        return LabelColumns(self.table, self._columns, [*self.images, *self.lesions, *self.patients, *self.splits])

    @property
    def is_metadata(self) -> bool:
        return bool(self.lesions or self.patients or self.splits or self.table.find(self._columns.attributes))

    def ids(self, column: int) -> list[str]:
        return list(map(cache(known_id), self.table.cells(column)))


def read_sheets(folder: Path, columns: Columns, named: Path | None = None) -> tuple[list[Sheet], dict[Path, DataError]]:
    """Return the tables in a folder, and the fault of each file that gave none."""
    image, label, lesion = columns.choices()
    sheets, faults = [], {}
    # A workbook that is open has a lock file beside it.
    files = [path for path in visible_entries(folder, _TABLE_SUFFIXES) if path.is_file() and path.name[:2] != "~$"]
    for path in dict.fromkeys([*files, named] if named else files):
        try:
            found = [Sheet(path, table, columns) for table in read_tables(path, [*image, *label, *lesion])]
            if not (found := [sheet for sheet in found if sheet.images or (sheet.lesions and not columns.image)]):
                mend = "check --image-column" if columns.image else "give --image-column"
                raise NoImageColumnError(
                    f"{path}: no header row names an image column ({format_names(image, 20)}); {mend}"
                )
            sheets += found
        except DataError as error:
            faults[path] = error
    return sheets, faults


def _holds_paths(table: Table, column: int) -> bool:
    cells = table.sample(column)
    return 2 * sum(cell.lower().endswith(tuple(IMAGE_SUFFIXES)) for cell in cells) > len(cells)


def _image_columns(table: Table, columns: Columns) -> list[int]:
    """Return the columns that are named so or hold file names. Beside another, row numbers are none of them."""
    named = table.find(columns.choices()[0])
    if columns.image:
        return named
    paths = [
        column
        for column, name in enumerate(table.header)
        if not _NOT_PHOTOGRAPHS.search(name.lower()) and _holds_paths(table, column)
    ]
    found = list(dict.fromkeys([*named, *paths]))
    numbers = [column for column in found if all(plain_value(cell).isdecimal() for cell in table.sample(column))]
    if paths:
        return [column for column in found if column not in numbers]
    return [column for column in found if column not in numbers or column_key(table.header[column]) != "id"] or found


def _split_columns(table: Table) -> list[int]:
    """Return the columns that are named so and name a split, or that name several splits under any other name."""
    found = []
    for column, name in enumerate(table.header):
        key, splits = column_key(name), {split_named(cell) for cell in table.categories(column, 12) if known_id(cell)}
        named_so = key in _FLAG_COLUMNS or key == "split" or (key in _SPLIT_COLUMNS and any(splits))
        if named_so or (len(splits) > 1 and all(splits)):
            found.append(column)
    return found


@dataclass(frozen=True)
class _Joined:
    sheet: Sheet
    key: int
    """The column that says which images a row is about."""
    matches: _Matches

    def by_image(self, cells: Sequence[str]) -> Iterator[tuple[int, str]]:
        return ((image, cell) for images, cell in zip(self.matches, cells, strict=True) if cell for image in images)


class Metadata:
    """The tables of one folder, joined to its images. Each result maps an image's position to what is said of it."""

    def __init__(self, index: ImageIndex, sheets: Sequence[Sheet], labelled: Sheet | None) -> None:
        self._index, self._labelled = index, labelled
        self.sources: dict[str, list[str]] = {}
        """For each kind of fact, the columns that it was read from."""
        # Where tables differ, the label file is read last and so counts.
        ordered = sorted(sheets, key=lambda sheet: sheet is labelled)
        self._joined = [self._join(sheet) for sheet in ordered if sheet.images]
        self._lesions = self._ids("lesions")
        # MILK10k labels lesions, and its metadata or its folders say which images show them.
        if by_lesion := [sheet for sheet in ordered if not sheet.images]:
            shown: dict[str, list[int]] = {}
            for image, lesion in self._lesions.items():
                shown.setdefault(lesion, []).append(image)
            for sheet in by_lesion:
                ids = sheet.ids(sheet.lesions[0])
                matches = [shown.get(one) or index.in_folder(one) or index.matches(one) for one in ids]
                self._joined.append(_Joined(sheet, sheet.lesions[0], matches))
            self._lesions = self._ids("lesions")

    def _join(self, sheet: Sheet) -> _Joined:
        table = sheet.table
        found = {column: list(map(self._index.matches, table.cells(column))) for column in sheet.images}
        for first, second in combinations(found, 2):
            for line, ours, theirs in zip(table.lines, found[first], found[second], strict=True):
                if ours and theirs and ours is not theirs and set(ours).isdisjoint(theirs):
                    files = " and ".join(self._index.names[images[0]] for images in (ours, theirs))
                    raise DataError(
                        f"{table.name}, line {line}: columns {table.header[first]} and {table.header[second]} could "
                        f"both be the image, and they name {files}; choose with --image-column"
                    )
        best = max(found, key=lambda column: (sum(map(bool, found[column])), -sum(map(len, found[column]))))
        return _Joined(sheet, best, found[best])

    def _note(self, kind: str, sheet: Sheet, column: int) -> None:
        source = f"column {sheet.table.header[column]}"
        if sheet is not self._labelled:
            source += f" of {sheet.path.name}"
        if source not in self.sources.setdefault(kind, []):
            self.sources[kind].append(source)

    def _ids(self, kind: str) -> dict[int, str]:
        found: dict[int, str] = {}
        for joined in self._joined:
            for column in joined.sheet.lesions if kind == "lesions" else joined.sheet.patients:
                found.update(joined.by_image(joined.sheet.ids(column)))
                self._note(kind, joined.sheet, column)
        return found

    def groups(self) -> dict[int, str]:
        """Return each image's patient where that is known, from any image of its lesion, and else its lesion.

        Two patients may share a lesion id, since some sets number the lesions within each patient.
        """
        patients = {image: f"patient {one}" for image, one in self._ids("patients").items()}
        owners = {self._lesions[image]: patient for image, patient in patients.items() if image in self._lesions}
        return {image: owners.get(lesion, lesion) for image, lesion in self._lesions.items()} | patients

    def splits(self) -> dict[int, str]:
        found: dict[int, str] = {}
        for joined in self._joined:
            table = joined.sheet.table
            for column in joined.sheet.splits:
                if not (splits := _read_splits(table, column)):
                    continue
                self._note("the split", joined.sheet, column)
                for image, split in joined.by_image(splits):
                    if found.setdefault(image, split) != split:
                        raise DataError(
                            f"{table.name}: {self._index.names[image]} is in both {found[image]} and {split}, by "
                            f"{' and '.join(self.sources['the split'])}; keep one split for each image"
                        )
        return found

    def attribute(self, name: str) -> dict[int, str]:
        """Return the cells of the column so named, from the first table that fills it for an image."""
        found: dict[int, str] = {}
        for joined in self._joined:
            for column in joined.sheet.table.find([name]):
                found = dict(joined.by_image(joined.sheet.table.cells(column))) | found
        return found

    def labels(self) -> dict[int, str]:
        """Return the label file's labels, and count and name the rows and images that are left out."""
        joined = next(joined for joined in self._joined if joined.sheet is self._labelled)
        table, names = joined.sheet.table, self._index.names
        source, labels = joined.sheet.labels.read()
        self._note("images", joined.sheet, joined.key)
        self.sources["labels"] = [source]
        found: dict[int, str] = {}
        missing, unlabelled, conflicts = [], [], []
        for line, cell, label, images in zip(table.lines, table.cells(joined.key), labels, joined.matches, strict=True):
            if not label:
                unlabelled.append(cell or f"line {line}")
                continue
            if not images:
                missing.append(cell or f"line {line}")
            elif len(images) > 1 and joined.sheet.images:
                images = [self._only_image(images, cell, f"{table.name}, line {line}")]
            for image in images:
                if (earlier := found.setdefault(image, label)) != label:
                    conflicts.append(f"line {line}: {cell} is both {earlier} and {label}")
        if conflicts:
            raise DataError(
                f"{table.name}: {len(conflicts)} rows conflict with earlier ones ({format_names(conflicts, 20)}); "
                "keep one label"
            )
        if table.code_page and (unsure := [cell for cell in missing if not cell.isascii()]):
            raise DataError(
                f"{table.name}: its text is in a legacy code page, in which names such as {unsure[0]} can be read in "
                "several ways; save it as UTF-8"
            )
        if not found:
            mend = "put the file beside them" if joined.sheet.images else "add their metadata, or give --image-column"
            raise DataError(
                f"{table.name}: none of its images ({format_names(missing)}) is under {self._index.root}; {mend}"
            )
        named = {image for images in joined.matches for image in images}
        warn_left_out(table.name, "rows have no image", missing)
        warn_left_out(table.name, "rows have no label", unlabelled)
        warn_left_out(table.name, "images have no row", [n for at, n in enumerate(names) if at not in named])
        kinds = Counter(kind for image, kind in self.attribute("image_type").items() if image in found)
        if len(kinds) > 1:
            listed = format_names(f"{kind} {count}" for kind, count in kinds.items())
            log.warning("%s: the images are of several types (%s); remove any that are not wanted", table.name, listed)
        return found

    def _only_image(self, images: Sequence[int], cell: str, place: str) -> int:
        root, names = self._index.root, self._index.names
        images = [image for image in images if f"/{names[image]}".endswith(f"/{cell}")] or images
        # ISIC 2020 has every image as a JPEG and as DICOM, and some downloads of HAM10000 hold every image twice.
        images = [image for image in images if not names[image].lower().endswith(".dcm")] or images
        first, *others = (root / names[image] for image in images)
        if not all(filecmp.cmp(first, other, shallow=False) for other in others):
            raise DataError(f"{place}: {cell} could be {format_names([first, *others])}; give its path")
        return images[0]


def _read_splits(table: Table, column: int) -> list[str]:
    """Return each row's split, empty where it has none; or no rows, where the column names no split."""
    name, cells = table.header[column], table.cells(column)
    flagged = _FLAG_COLUMNS.get(column_key(name))
    flags = {"1": flagged, "true": flagged, "0": "train", "false": "train"} if flagged else {}
    splits = {cell: flags.get(plain_value(cell)) or split_named(cell) for cell in set(cells)}
    odd = sorted(cell for cell, split in splits.items() if not split and known_id(cell))
    if odd:
        raise DataError(
            f"{table.name}, line {table.lines[cells.index(odd[0])]}: column {name} holds {format_names(odd)}; "
            "write train, val or test there, or rename the column if it is not the split"
        )
    return [splits[cell] for cell in cells] if any(splits.values()) else []
