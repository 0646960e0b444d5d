"""Dividing a set's images into groups by a column of its label file, for `--by`."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence

from edge_uq.data.datasets import Example
from edge_uq.data.names import known_labels
from edge_uq.errors import UsageError
from edge_uq.names import class_key
from edge_uq.progress import format_names

COLLECTION = "collection"
MISSING = "not recorded"
MAX_GROUPS = 60
_AGE_BANDS = {0: "0-29", 30: "30-49", 50: "50-69", 70: "70+"}
_MAX_AGE = 120
_NUMBER = re.compile(r"-?(?:\d+(?:[.,]\d+)?(?:e[+-]\d+)?|inf)")

Grouping = dict[Example, str]
"""The name of each image's group."""


def column_key(name: str) -> str:
    """Return what the spellings of one column's or group's name share, such as `Skin tone` and `skin_tone`."""
    return re.sub(r"[\s_-]+", "_", class_key(name))


def read_groups(
    examples: Sequence[Example], columns: Sequence[str], needed: Sequence[tuple[str, str]] = ()
) -> dict[str, Grouping]:
    """Return each column's grouping. The examples' `attributes` hold the cells of these columns, in this order."""
    groupings = {}
    for place, column in enumerate(columns):
        cells = [example.attributes[place] for example in examples]
        if column_key(column) == COLLECTION and not any(cells):
            cells = [example.collection for example in examples]
            if not any(cells):
                raise UsageError(f"--by {column}: DATA is one labelled set, not a folder of several")
        if not any(cells):
            raise UsageError(f"--by {column}: no image has a value in a column of that name; check the label file")
        is_age, spelling = "age" in column_key(column).split("_"), dict[str, str]()
        meanings = known_labels(dict.fromkeys(cells))
        names = {cell: _group_name(cell, meaning, is_age) for cell, meaning in meanings.items()}
        names = {cell: spelling.setdefault(column_key(name), name) for cell, name in names.items()}
        if len(spelling) > MAX_GROUPS:
            raise UsageError(
                f"--by {column}: its {len(spelling)} different values are more than {MAX_GROUPS} groups; "
                "add a column that holds bands of them"
            )
        groupings[column] = {example: names[cell] for example, cell in zip(examples, cells, strict=True)}
    for column, group in needed:
        present = in_order(groupings[column].values())
        if column_key(group) not in map(column_key, present):
            choices = format_names(present, MAX_GROUPS)
            raise UsageError(f"--require: {column} has no group {group!r}; choose from {choices}")
    return groupings


def in_order(names: Iterable[str]) -> list[str]:
    """Return each name once: those that start with a number by that number, then the alphabet, then `not recorded`."""

    def place(name: str) -> tuple[bool, float, str]:
        number = re.match(r"\d+(?:\.\d+)?", name)
        return name == MISSING, float(number[0] if number else "inf"), column_key(name)

    return sorted(set(names), key=place)


def _group_name(cell: str, meaning: str, is_age: bool) -> str:
    """`meaning` is the cell as `known_labels` reads it: empty for a placeholder, and `3` for `3.0`."""
    # Registries write -1 for any value that is not known, and 999 for such an age.
    if meaning in ("", "-1"):
        return MISSING
    if is_age and _NUMBER.fullmatch(meaning):
        age = float(meaning.replace(",", "."))
        return list(_AGE_BANDS.values())[bisect_right(list(_AGE_BANDS), age) - 1] if 0 <= age <= _MAX_AGE else MISSING
    return cell if cell.lower() == meaning else meaning
