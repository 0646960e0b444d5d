"""Labelled sets: a folder per class, a label file beside its images, or a folder of such sets."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edge_uq.arrays import Integers
from edge_uq.data.image_index import ImageIndex, folder_split
from edge_uq.data.label_files import USUAL_COLUMNS, Columns
from edge_uq.data.metadata import Metadata, NoImageColumnError, Sheet, read_sheets
from edge_uq.data.names import known_labels, plain_value, split_named
from edge_uq.errors import DataError, UsageError
from edge_uq.folders import find_images, visible_entries, warn_left_out
from edge_uq.names import class_key
from edge_uq.progress import format_names

log = logging.getLogger(__name__)

_ByImage = dict[int, str]
"""What is said of each image, by its position in an index."""

# Large sets are published in folders such as imgs_part_1.
_STORAGE_FOLDER = re.compile(r"(?<![a-z])(images?|imgs?|part|batch|input|photos?|jpe?g|png|dicom)(?![a-z])", re.I)


@dataclass(frozen=True, slots=True)
class Example:
    path: Path
    name: str
    """The path below the set's folder."""
    label: str = ""
    lesion: str = ""
    """What its images share with it: the patient where that is known, and else the lesion."""
    given_split: str = ""
    """`train`, `val` or `test`, where a column or the folders say so."""
    collection: str = ""
    """The labelled set that it came from, where several are read as one."""
    attributes: tuple[str, ...] = ()
    """Its cell in each of the columns' `attributes`, from any table beside it; empty where it has none."""


def read_labelled(data: Path, columns: Columns = USUAL_COLUMNS) -> list[Example]:
    examples = read_examples(data, columns)
    if not examples[0].label:
        raise DataError(f"{data}: the images have no labels; use a folder per class, or a label file beside them")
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
        given = split_named(name)
        for example in read_labelled(data, columns):
            renamed = replace(
                example,
                name=f"{name}/{example.name}",
                given_split=given or example.given_split,
                collection=example.collection if given else f"{name}/{example.collection}".rstrip("/"),
            )
            if examples.setdefault(example.path.resolve(), renamed) is not renamed:
                raise DataError(f"{example.path}: belongs to two of the sets; name each set once")
    ordered = sorted(examples.values(), key=lambda example: example.name)
    spelling = _spellings(example.label for example in ordered)
    return [replace(example, label=spelling[example.label]) for example in ordered]


def read_examples(data: Path, columns: Columns = USUAL_COLUMNS) -> list[Example]:
    """Return the images of a set, by name: all labelled or, for a plain folder of images, none.

    It logs what it understood: the columns, the classes with their counts, and the split.
    """
    if not data.exists():
        raise UsageError(f"{data}: no such file or folder")
    root = data if data.is_dir() else data.parent
    sheets, labelled, unused = _tables(data, root, columns)
    if not labelled and (collections := _collections(data, columns)):
        return read_collections(collections, columns)
    if columns.image and unused and not sheets:
        raise unused[0]
    if columns.label and not labelled:
        raise DataError(f"{data}: no label file has a column called {columns.label}; check --label-column")
    if columns.lesion and not any(sheet.lesions for sheet in sheets):
        raise DataError(f"{data}: no table has lesion ids in a column called {columns.lesion}; check --lesion-column")
    index = ImageIndex(root)
    metadata = Metadata(index, sheets, labelled)
    labels = metadata.labels() if labelled else _folder_labels(index)
    if not labelled and (sheets or unused) and labels and all(map(_STORAGE_FOLDER.search, set(labels.values()))):
        raise _no_labels(sheets[0], columns) if sheets else unused[0]
    groups, splits = metadata.groups(), metadata.splits()
    attributes = [metadata.attribute(name) for name in columns.attributes]
    source, sources = labelled.table.name if labelled else data, {"labels": ["the folders"]} | metadata.sources
    del sheets, labelled, metadata  # A wide table takes more memory than the examples, which can now reuse it.
    examples = _examples(index, labels, groups, splits, attributes)
    if labels:
        _log_understood(source, sources, examples)
    return examples


def read_unlabelled(folder: Path) -> list[Example]:
    """Return every photograph under a folder, whatever its subfolders are called."""
    if not folder.is_dir():
        raise UsageError(f"{folder}: no such folder")
    examples = [Example(folder / name, name) for name in ImageIndex(folder).names]
    if not examples:
        raise DataError(f"{folder}: no images found")
    return examples


def class_numbers(examples: Sequence[Example], classes: Sequence[str]) -> Integers:
    """Return each example's place in `classes`, as (N,); -1 for a label that is not there."""
    places = {class_key(name): number for number, name in enumerate(classes)}
    return np.array([places.get(class_key(example.label), -1) for example in examples], np.int64)


def _tables(data: Path, root: Path, columns: Columns) -> tuple[list[Sheet], Sheet | None, list[DataError]]:
    """Return the tables in the set's folder, the one that holds its labels, and why any other file is not used.

    Every table counts, since the ISIC challenges keep lesion ids apart from the labels.
    """
    named = data if data.is_file() else None
    sheets, faults = read_sheets(root, columns, named)
    offered = [sheet for sheet in sheets if sheet.path == named or not named]
    labelled = [sheet for sheet in offered if sheet.labels]
    for path, fault in faults.items():
        unrelated = isinstance(fault, NoImageColumnError)
        # Unless another is named, a table that cannot be read may be the one that was meant.
        if path == named or not (named or unrelated or path.suffix.lower() in (".xls", ".ods")):
            raise fault
        if not (unrelated and labelled):
            log.warning("%s is not used: %s", path.name, fault)
    if len(labelled) > 1:
        listed = format_names(sheet.table.name.removeprefix(f"{root}/") for sheet in labelled)
        raise DataError(f"{root}: several label files or sheets ({listed}); name one file, with one sheet of labels")
    if not labelled and (unclear := [sheet for sheet in offered if named or not sheet.is_metadata]):
        raise _no_labels(unclear[0], columns)
    return sheets, next(iter(labelled), None), list(faults.values())


def _no_labels(sheet: Sheet, columns: Columns) -> DataError:
    if not len(sheet.table):
        return DataError(f"{sheet.table.name}: no rows below its header; export it again")
    return DataError(
        f"{sheet.table.name}: no labels in one-hot columns or under {format_names(columns.choices()[1])}; "
        f"give --label-column with one of its columns ({format_names(filter(None, sheet.table.header), 30)})"
    )


def _collections(root: Path, columns: Columns) -> list[Path]:
    """Return the subfolders that hold images, if they are labelled sets of their own and not classes."""
    folders = [entry for entry in visible_entries(root) if entry.is_dir()]
    if any(sheet.labels.tell_classes_apart() for folder in folders for sheet in read_sheets(folder, columns)[0]):
        return [folder for folder in folders if next(find_images(folder), None)]
    return []


def _folder_labels(index: ImageIndex) -> _ByImage:
    """Return the class of each image that has one: its first folder that is not a split."""
    if not index.names:
        raise DataError(f"{index.root}: no images found")
    folders = [name.rpartition("/")[0] for name in index.names]
    classes = {one: next((part for part in one.split("/") if not split_named(part)), "") for one in set(folders)}
    known = known_labels(set(classes.values()))
    labels = {image: label for image, folder in enumerate(folders) if known[label := classes[folder]]}
    if labels:
        outside = [name for image, name in enumerate(index.names) if image not in labels]
        warn_left_out(index.root, "images are in no class folder", outside)
    return labels


def _examples(
    index: ImageIndex, labels: _ByImage, groups: _ByImage, splits: _ByImage, attributes: list[_ByImage]
) -> list[Example]:
    """Return the labelled images by name or, where there are no labels, all of them."""
    spelling = _spellings(labels.values())
    examples, moved = [], []
    for image in sorted(labels or range(len(index.names)), key=index.names.__getitem__):
        name = index.names[image]
        by_folder = folder_split(name.rpartition("/")[0])
        if (split := splits.get(image, by_folder)) != by_folder and by_folder:
            moved.append(name)
        cells = tuple(attribute.get(image, "") for attribute in attributes)
        label = spelling[labels[image]] if labels else ""
        examples.append(Example(index.root / name, name, label, groups.get(image, ""), split, "", cells))
    if moved:
        log.warning(
            "%s: %d images lie in another split's folder, and follow the split column: %s",
            *(index.root, len(moved), format_names(moved)),
        )
    return examples


def _spellings(labels: Iterable[str]) -> dict[str, str]:
    """Return for each label the first spelling of its class."""
    first: dict[str, str] = {}
    return {
        label: first.setdefault(class_key(plain_value(label)), unicodedata.normalize("NFC", label))
        for label in dict.fromkeys(labels)
    }


def _log_understood(source: Path | str, columns: dict[str, list[str]], examples: Sequence[Example]) -> None:
    kinds = [kind for kind in ("images", "labels", "lesions", "patients", "the split") if kind in columns]
    classes = sorted(Counter(example.label for example in examples).items())
    given = Counter(example.given_split for example in examples)
    splits = [f"{split or 'in none'} {given[split]}" for split in ("train", "val", "test", "") if given[split]]
    log.info(
        "%s: %s; %d images: %s; split: %s",
        source,
        ", ".join(f"{kind} from {' and '.join(columns[kind])}" for kind in kinds),
        len(examples),
        format_names((f"{label} {count}" for label, count in classes), 30),
        ", ".join(splits) if any(given) else "none given",
    )
