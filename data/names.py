"""What the names of classes, lesions and splits mean, however people spell them."""

import re
import unicodedata
from collections.abc import Collection

_PLACEHOLDER = re.compile(
    r"[\s?.\-_/\u2013\u2014]*|[<(\[]?(n[./]? ?[ad]\.?|nan|nat|null|\\n|none|nil|tb[cd]|missing|pending|blank|empty"
    r"|un(known|labell?ed|specified|defined|assigned|available)|no[ _-]?(label|data|diagnosis)"
    r"|not[ _-]?(known|available|applicable|recorded|reported|specified|provided|given|labell?ed))[>)\]]?"
    r"|#(n/a|na|nv|value!|ref!|null!|name\?|div/0!|num!)"
)
_WHOLE_NUMBER = re.compile(r"-?\d+[.,]0+|-?\d([.,]\d+)?e\+0\d")
_GRADES = {"mild", "moderate", "severe", "low", "medium", "high"}

_SPLIT_WORDS = {
    "train": "train|training|trn|trainval|trainvalid",
    "val": "val|valid|validation|validate|validating|dev|development|tune|tuning|calib|calibration",
    "test": "test|testing|tst|eval|evaluation|holdout|heldout",
}
_AROUND_SPLIT = "(?:set|data|dataset|split|subset|images?|imgs?|photos|files|dir|folder|seg)*"
_SPLIT_NAMES = {
    split: re.compile(f"{_AROUND_SPLIT}(?:{words}){_AROUND_SPLIT}") for split, words in _SPLIT_WORDS.items()
}


def plain_value(cell: str) -> str:
    """Return a label or an id in lower case, with single spaces, and with a whole number such as `1.0` as `1`."""
    text = " ".join(unicodedata.normalize("NFKC", cell).lower().split())
    if _WHOLE_NUMBER.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))
    return text


def known_id(cell: str) -> str:
    """Return the id of a lesion or a patient; empty for a placeholder such as `NA`."""
    text = plain_value(cell)
    return "" if text == "-1" or _PLACEHOLDER.fullmatch(text) else text


def known_labels(cells: Collection[str]) -> dict[str, str]:
    """Return the label that each of a column's cells stands for; empty for a placeholder such as `N/A`.

    The other cells decide two cases: `none` is a class among grades, and `-1` is one unless classes count from 0.
    """
    plain = {cell: plain_value(cell) for cell in cells}
    labels = set(plain.values())

    def meant(label: str) -> str:
        if label == "none" and labels & _GRADES:
            return label
        if _PLACEHOLDER.fullmatch(label) or (label == "-1" and "0" in labels):
            return ""
        return label.removesuffix(".") if label.removesuffix(".") in labels else label

    return {cell: meant(label) for cell, label in plain.items()}


def split_named(name: str) -> str:
    """Return `train`, `val` or `test` for a usual name of one, such as `Training_Set`; otherwise an empty string."""
    letters = re.sub(r"[\W\d_]+", "", plain_value(name))
    return next((split for split, pattern in _SPLIT_NAMES.items() if pattern.fullmatch(letters)), "")
