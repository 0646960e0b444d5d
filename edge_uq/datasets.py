"""Labelled sets: a folder per class, or a label CSV beside its images."""

import filecmp
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from edge_uq.arrays import Integers
from edge_uq.errors import DataError, UsageError
from edge_uq.folders import IMAGE_SUFFIXES, find_images, visible_entries
from edge_uq.label_files import LABEL_COLUMNS, NoImageColumnError, Row, read_rows
from edge_uq.progress import some

log = logging.getLogger(__name__)

_GIVEN_PARTS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_GIVEN_PARTS |= dict.fromkeys(("val", "valid", "validation"), "val")


@dataclass(frozen=True)
class Example:
    path: Path
    name: str
    """The path below the set's folder."""
    label: str = ""
    lesion: str = ""
    given_part: str = ""
    """`train`, `val` or `test`, where the folders say so."""


def read_labelled(data: Path) -> list[Example]:
    examples = read_examples(data)
    if not examples[0].label:
        raise DataError(f"{data}: the images have no labels; use a folder per class, or a label CSV beside them")
    return examples


def read_examples(data: Path) -> list[Example]:
    """The images of a set, by name: all labelled or, for a plain folder of images, none."""
    if not data.exists():
        raise UsageError(f"{data}: no such file or folder")
    label_file = (data, read_rows(data)) if data.is_file() else _only_label_file(data)
    examples = _from_label_file(*label_file) if label_file else _from_folders(data)
    return sorted(examples, key=lambda example: example.name)


def read_unlabelled(folder: Path) -> list[Example]:
    """Every image under a folder, whatever its subfolders are called."""
    if not folder.is_dir():
        raise UsageError(f"{folder}: no such folder")
    examples = [Example(path, path.relative_to(folder).as_posix()) for path in find_images(folder)]
    if not examples:
        raise DataError(f"{folder}: no images found")
    return examples


def class_numbers(examples: Sequence[Example], classes: Sequence[str]) -> Integers:
    """Each example's place in `classes`, in any letter case; -1 for a label that is not there."""
    places = {name.lower(): number for number, name in enumerate(classes)}
    return np.array([places.get(example.label.lower(), -1) for example in examples], np.int64)


def _tables(folder: Path) -> list[Path]:
    return [entry for entry in visible_entries(folder) if entry.suffix.lower() in (".csv", ".tsv")]


def _only_label_file(folder: Path) -> tuple[Path, list[Row]] | None:
    labelled, unclear = [], []
    for path in _tables(folder):
        try:
            rows = read_rows(path)
        except NoImageColumnError:
            rows = []
        if any(row.label for row in rows):
            labelled.append((path, rows))
        elif not any(row.lesion for row in rows):
            # It may have been meant as labels: if nothing else is, its own error will say what it lacks.
            unclear.append(path)
    if len(labelled) > 1:
        raise DataError(f"{folder}: several label files ({some(path.name for path, _ in labelled)}); name one")
    if labelled:
        return labelled[0]
    return (unclear[0], read_rows(unclear[0])) if unclear else None


def _key(name: str) -> str:
    """An image's name as people write it: any letter case, either slash, with or without its extension."""
    path = PurePosixPath(name.replace("\\", "/").lower())
    return str(path.with_suffix("") if path.suffix in IMAGE_SUFFIXES else path)


def _lesions_beside(folder: Path, label_file: Path | None = None) -> dict[str, str]:
    """Lesion ids from the other CSVs in a folder; the ISIC challenges keep them apart from the labels."""
    lesions: dict[str, str] = {}
    for path in _tables(folder):
        if path != label_file:
            try:
                lesions |= {_key(row.image): row.lesion for row in read_rows(path) if row.lesion}
            except NoImageColumnError:
                continue
            except DataError as error:
                log.warning("not used for lesion ids: %s", error)
    return lesions


def _from_label_file(path: Path, rows: list[Row]) -> list[Example]:
    if not any(row.label for row in rows):
        raise DataError(f"{path}: no labels; use one-hot columns, or a column called one of {', '.join(LABEL_COLUMNS)}")
    root = path.parent
    files: dict[str, list[Path]] = defaultdict(list)
    for file in find_images(root):
        parts = file.relative_to(root).parts
        for tail in {_key("/".join(parts[start:])) for start in range(len(parts))} | {_key(str(file.absolute()))}:
            files[tail].append(file)
    lesions = _lesions_beside(root, path)
    examples: dict[Path, Example] = {}
    missing = []
    for row in (row for row in rows if row.label):
        matches = files.get(_key(row.image), [])
        if len(matches) > 1:
            matches = [file for file in matches if file.as_posix().endswith(row.image)] or matches
        # Some downloads of HAM10000 hold every image twice.
        if not all(filecmp.cmp(matches[0], other, shallow=False) for other in matches[1:]):
            raise DataError(f"{path}, line {row.line}: {row.image} could be {some(matches)}; give its path")
        if not matches:
            missing.append(row.image or f"line {row.line}")
            continue
        file = matches[0]
        name = file.relative_to(root)
        lesion = row.lesion or lesions.get(_key(row.image), "")
        example = Example(file, name.as_posix(), row.label, lesion, _GIVEN_PARTS.get(name.parts[0].lower(), ""))
        if (earlier := examples.setdefault(file, example)).label != row.label:
            raise DataError(f"{path}, line {row.line}: {row.image} is both {earlier.label} and {row.label}; keep one")
    if not examples:
        raise DataError(f"{path}: none of its images ({some(missing)}) is under {root}; put the file beside them")
    _left_out(path, "rows have no image", missing)
    _left_out(path, "rows have no label", [row.image or f"line {row.line}" for row in rows if not row.label])
    return list(examples.values())


def _from_folders(root: Path) -> list[Example]:
    lesions = _lesions_beside(root)
    spelling: dict[str, str] = {}
    examples = []
    for example in read_unlabelled(root):
        *folders, file = example.name.split("/")
        given = _GIVEN_PARTS.get(folders[0].lower(), "") if folders else ""
        label = next(iter(folders[bool(given) :]), "")
        label = spelling.setdefault(label.lower(), label)
        examples.append(Example(example.path, example.name, label, lesions.get(_key(file), ""), given))
    labelled = [example for example in examples if example.label]
    if labelled:
        _left_out(root, "images are in no class folder", [example.name for example in examples if not example.label])
    return labelled or examples


def _left_out(source: Path, what: str, names: Iterable[str]) -> None:
    if listed := list(names):
        log.warning("%s: %d %s and are left out: %s", source, len(listed), what, some(listed))
