"""Labelled sets: a folder per class, a label CSV beside its images, or a folder of such sets."""

import filecmp
import logging
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from edge_uq.arrays import Integers
from edge_uq.data.label_files import USUAL_COLUMNS, Columns, NoImageColumnError, Row, read_rows
from edge_uq.errors import DataError, UsageError
from edge_uq.folders import IMAGE_SUFFIXES, find_images, visible_entries
from edge_uq.progress import format_names

log = logging.getLogger(__name__)

_GIVEN_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_GIVEN_SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")


@dataclass(frozen=True)
class Example:
    path: Path
    name: str
    """The path below the set's folder."""
    label: str = ""
    lesion: str = ""
    given_split: str = ""
    """`train`, `val` or `test`, where the folders say so."""
    collection: str = ""
    """The labelled set that it came from, where several are read as one."""
    attributes: tuple[str, ...] = ()
    """Its cell in each of the columns' `attributes`, from any table beside it; empty where it has none."""


def read_labelled(data: Path, columns: Columns = USUAL_COLUMNS) -> list[Example]:
    examples = read_examples(data, columns)
    if not examples[0].label:
        raise DataError(f"{data}: the images have no labels; use a folder per class, or a label CSV beside them")
    return examples


def read_collections(sets: Sequence[Path], columns: Columns = USUAL_COLUMNS) -> list[Example]:
    """Return the images of several labelled sets as one set. Each name starts with that of its set's folder."""
    if len(sets) == 1:
        return read_labelled(sets[0], columns)
    examples: dict[Path, Example] = {}
    taken: set[str] = set()
    for data in sets:
        name = (data.parent if data.is_file() else data).resolve().name
        while name in taken:
            name += "_"
        taken.add(name)
        given = _GIVEN_SPLITS.get(name.lower(), "")
        for example in read_labelled(data, columns):
            renamed = replace(
                example,
                name=f"{name}/{example.name}",
                given_split=given or example.given_split,
                collection=example.collection if given else f"{name}/{example.collection}".rstrip("/"),
            )
            if examples.setdefault(example.path.resolve(), renamed) is not renamed:
                raise DataError(f"{example.path}: belongs to two of the sets; name each set once")
    return _spelt_alike(sorted(examples.values(), key=lambda example: example.name))


def read_examples(data: Path, columns: Columns = USUAL_COLUMNS) -> list[Example]:
    """Return the images of a set, by name: all labelled or, for a plain folder of images, none."""
    if not data.exists():
        raise UsageError(f"{data}: no such file or folder")
    tables = _read_tables(data if data.is_dir() else data.parent, columns, data)
    lesions = {
        _key(row.image): row.lesion for rows in tables.values() if isinstance(rows, list) for row in rows if row.lesion
    }
    if path := data if data.is_file() else _only_label_file(data, tables):
        if isinstance(rows := tables[path], DataError):
            raise rows
        examples = _from_label_file(path, rows, lesions, columns)
    elif collections := _collections(data, columns):
        return read_collections(collections, columns)
    elif columns.label:
        raise DataError(f"{data}: no label file has a column called {columns.label}; check --label-column")
    else:
        examples = _from_folders(data, lesions)
    if columns.lesion and not lesions:
        raise DataError(f"{data}: no table has lesion ids in a column called {columns.lesion}; check --lesion-column")
    for other, fault in tables.items():
        if isinstance(fault, DataError) and not isinstance(fault, NoImageColumnError):
            log.warning("%s is not used for lesion ids: %s", other.name, fault)
    if columns.attributes:
        examples = _with_attributes(examples, [rows for rows in tables.values() if isinstance(rows, list)], columns)
    return sorted(examples, key=lambda example: example.name)


def read_unlabelled(folder: Path) -> list[Example]:
    """Every image under a folder, whatever its subfolders are called."""
    if not folder.is_dir():
        raise UsageError(f"{folder}: no such folder")
    examples = [Example(path, path.relative_to(folder).as_posix()) for path in find_images(folder)]
    if not examples:
        raise DataError(f"{folder}: no images found")
    return examples


def class_key(name: str) -> str:
    """Return what two names share when they mean the same class. Every comparison of class names goes through here.

    Letter case and outer spaces do not count. Nor does the Unicode form: macOS writes an accented letter as two
    characters, and spreadsheets as one.
    """
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name.strip()).casefold())


def class_numbers(examples: Sequence[Example], classes: Sequence[str]) -> Integers:
    """Return each example's place in `classes`, as (N,); -1 for a label that is not there."""
    places = {class_key(name): number for number, name in enumerate(classes)}
    return np.array([places.get(class_key(example.label), -1) for example in examples], np.int64)


def _read_tables(folder: Path, columns: Columns, data: Path) -> dict[Path, list[Row] | DataError]:
    """Every table in the folder: the ISIC challenges keep lesion ids apart from the labels."""
    paths = [entry for entry in visible_entries(folder) if entry.suffix.lower() in (".csv", ".tsv") and entry.is_file()]
    tables: dict[Path, list[Row] | DataError] = {}
    for path in dict.fromkeys([*paths, *[data] * data.is_file()]):
        try:
            tables[path] = read_rows(path, columns)
        except DataError as error:
            tables[path] = error
    return tables


def _with_attributes(examples: list[Example], tables: list[list[Row]], columns: Columns) -> list[Example]:
    cells: dict[str, list[tuple[str, ...]]] = defaultdict(list)
    for row in (row for rows in tables for row in rows):
        cells[_key(row.image)].append(row.attributes)

    def attributes(example: Example) -> tuple[str, ...]:
        parts = example.name.split("/")
        tails = [_key(str(example.path.absolute())), *(_key("/".join(parts[start:])) for start in range(len(parts)))]
        rows = [row for tail in tails for row in cells.get(tail, ())]
        return tuple(next((row[i] for row in rows if row[i]), "") for i in range(len(columns.attributes)))

    return [replace(example, attributes=attributes(example)) for example in examples]


def _collections(root: Path, columns: Columns) -> list[Path]:
    """Return the subfolders that hold images, if they are labelled sets of their own and not classes."""
    folders = [entry for entry in visible_entries(root) if entry.is_dir()]
    tables = (rows for folder in folders for rows in _read_tables(folder, columns, folder).values())
    if not any(isinstance(rows, list) and len({row.label for row in rows} - {""}) > 1 for rows in tables):
        return []
    return [folder for folder in folders if next(find_images(folder), None)]


def _only_label_file(folder: Path, tables: dict[Path, list[Row] | DataError]) -> Path | None:
    labelled, unclear = [], []
    for path, rows in tables.items():
        if isinstance(rows, NoImageColumnError):
            rows = []
        if isinstance(rows, DataError):
            raise rows
        if any(row.label for row in rows):
            labelled.append(path)
        elif not any(row.lesion for row in rows):
            # It may have been meant as labels: if nothing else is, its own error will say what it lacks.
            unclear.append(path)
    if len(labelled) > 1:
        raise DataError(f"{folder}: several label files ({format_names(path.name for path in labelled)}); name one")
    return next(iter(labelled + unclear), None)


def _key(name: str) -> str:
    """An image's name as people write it: any letter case, either slash, with or without its extension."""
    path = PurePosixPath(class_key(name.replace("\\", "/")))
    return str(path.with_suffix("") if path.suffix in IMAGE_SUFFIXES else path)


def _from_label_file(path: Path, rows: list[Row], lesions: dict[str, str], columns: Columns) -> list[Example]:
    if not any(row.label for row in rows):
        raise DataError(
            f"{path}: no labels in one-hot columns or under {format_names(columns.choices()[1])}; give --label-column"
        )
    root = path.parent
    files: dict[str, list[Path]] = defaultdict(list)
    for file in (found := list(find_images(root))):
        parts = file.relative_to(root).parts
        for tail in {_key("/".join(parts[start:])) for start in range(len(parts))} | {_key(str(file.absolute()))}:
            files[tail].append(file)
    examples: dict[Path, Example] = {}
    missing, conflicts = [], []
    for row in (row for row in rows if row.label):
        matches = files.get(_key(row.image), [])
        if len(matches) > 1:
            matches = [file for file in matches if file.as_posix().endswith(row.image)] or matches
        # Some downloads of HAM10000 hold every image twice.
        if not all(filecmp.cmp(matches[0], other, shallow=False) for other in matches[1:]):
            raise DataError(f"{path}, line {row.line}: {row.image} could be {format_names(matches)}; give its path")
        if not matches:
            missing.append(row.image or f"line {row.line}")
            continue
        file = matches[0]
        name = file.relative_to(root)
        lesion = row.lesion or lesions.get(_key(row.image), "")
        example = Example(file, name.as_posix(), row.label, lesion, _GIVEN_SPLITS.get(name.parts[0].lower(), ""))
        if (earlier := examples.setdefault(file, example)).label != row.label:
            conflicts.append(f"line {row.line}: {row.image} is both {earlier.label} and {row.label}")
    if conflicts:
        raise DataError(
            f"{path}: {len(conflicts)} rows conflict with earlier ones ({format_names(conflicts, 20)}); keep one label"
        )
    if not examples:
        raise DataError(
            f"{path}: none of its images ({format_names(missing)}) is under {root}; put the file beside them"
        )
    _left_out(path, "rows have no image", missing)
    _left_out(path, "rows have no label", [row.image or f"line {row.line}" for row in rows if not row.label])
    named = {file for row in rows for file in files.get(_key(row.image), ())}
    _left_out(path, "images have no row", [file.relative_to(root).as_posix() for file in found if file not in named])
    return list(examples.values())


def _from_folders(root: Path, lesions: dict[str, str]) -> list[Example]:
    examples = []
    for example in read_unlabelled(root):
        *folders, file = example.name.split("/")
        given = _GIVEN_SPLITS.get(folders[0].lower(), "") if folders else ""
        label = next(iter(folders[bool(given) :]), "")
        examples.append(Example(example.path, example.name, label, lesions.get(_key(file), ""), given))
    labelled = [example for example in examples if example.label]
    if labelled:
        _left_out(root, "images are in no class folder", [example.name for example in examples if not example.label])
    return _spelt_alike(labelled) or examples


def _spelt_alike(examples: list[Example]) -> list[Example]:
    """Return the examples with each class spelt as its first image has it."""
    spelling: dict[str, str] = {}
    return [
        replace(one, label=spelling.setdefault(class_key(one.label), unicodedata.normalize("NFC", one.label)))
        for one in examples
    ]


def _left_out(source: Path, what: str, names: Iterable[str]) -> None:
    if listed := list(names):
        log.warning("%s: %d %s and are left out: %s", source, len(listed), what, format_names(listed))
