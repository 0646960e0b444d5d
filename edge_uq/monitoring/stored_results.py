"""Reading back the results that `infer --out` or a host has stored, as JSON lines or CSV."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from edge_uq.bundle.store import Bundle
from edge_uq.decision.ood_scores import DISTANCES
from edge_uq.errors import UsageError
from edge_uq.names import class_key
from edge_uq.result import Reason, Verdict
from edge_uq.safe_csv import as_text
from edge_uq.sampling.methods import Method
from edge_uq.schema import first_error

log = logging.getLogger(__name__)

_SEPARATORS = ",;\t"
# Not 1,234, which may be a thousand and more.
_DECIMAL_COMMA = re.compile(r"(?![1-9]\d{0,2},\d{3}$)\d+,\d+(e[-+]?\d+)?", re.IGNORECASE)
_ANY_CASE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
_POINT = BeforeValidator(
    lambda value: value.replace(",", ".") if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value) else value
)
_Score = Annotated[float, _POINT]
# Sums of probabilities may pass 1 by a rounding error.
_Chance = Annotated[float, Field(ge=0, le=1.001), _POINT]
_Header = tuple[str, list[str]]
"""A CSV's separator and columns."""


class StoredResult(BaseModel, allow_inf_nan=False, coerce_numbers_to_str=True):
    """The fields of a result that monitoring reads. A host may store others beside them."""

    bundle_sha256: Annotated[str, _ANY_CASE]
    image_sha256: Annotated[str | None, _ANY_CASE] = None
    method: Annotated[Method, _ANY_CASE]
    samples: int = Field(ge=0)
    backend: Annotated[str, _ANY_CASE]
    verdict: Annotated[Verdict, _ANY_CASE]
    reasons: tuple[Annotated[Reason, _ANY_CASE], ...]
    label: str
    confidence: _Chance
    risk: _Chance | None = None
    entropy: _Score
    ood_scores: dict[str, _Score]


class Row(NamedTuple):
    path: str | None
    result: StoredResult | None
    """None for an image that had no answer."""


def read_rows(path: Path, bundle: Bundle) -> Iterator[Row]:
    """Yield a file's rows. A title, or a last row that is cut short, is left out with a warning."""
    if not path.exists() or path.is_dir():
        raise UsageError(f"{path}: no such file; `edge-uq infer --out` writes one")
    # A CSV has an apostrophe before a name such as `+ve`.
    classes = {class_key(spelt): name for name in bundle.manifest.classes for spelt in (as_text(name), name)}
    with path.open("rb") as content:
        # Windows PowerShell's `>` writes UTF-16.
        file = io.TextIOWrapper(content, json.detect_encoding(content.peek(4)), "replace", newline="")
        for number, text, header in _records(enumerate(file, 1), path):
            try:
                fields = _from_csv(text, *header) if header else _from_json(text)
                failed = fields.get("error") and not fields.get("verdict")
                result = None if failed else StoredResult.model_validate(fields)
            except (ValueError, TypeError, AttributeError, RecursionError, csv.Error) as error:
                if not (isinstance(error, ValidationError) or "\n" in text or "\r" in text):
                    log.warning("%s, line %d: the last row is cut short, and is left out", path, number)
                    continue
                shape = "its cells do not match the header" if header else "it is not one JSON object"
                cause = first_error(error) if isinstance(error, ValidationError) else shape
                raise UsageError(
                    f"{path}, line {number}: not a result of this release ({cause}); mend or remove the row"
                ) from error
            if result and result.bundle_sha256 == bundle.sha256:
                if class_key(result.label) not in classes:
                    raise UsageError(f"{path}, line {number}: the bundle has no class {result.label}; mend the label")
                result.label = classes[class_key(result.label)]
            yield Row(str(fields["path"]) if fields.get("path") else None, result)


def _header(line: str, place: str) -> _Header | None:
    """Return the header of a CSV, if this line is one."""
    for separator in _SEPARATORS:
        columns = [name.strip(' "\r\n\ufeff').lower() for name in line.split(separator)]
        if "verdict" in columns and "label" in columns:
            for name, field in StoredResult.model_fields.items():
                count = columns.count(name)
                if count > 1 or (count == 0 and field.is_required() and name != "ood_scores"):
                    raise UsageError(f"{place}: needs one column called {name}, and has {count}; mend the header")
            return separator, columns
    return None


def _records(lines: Iterator[tuple[int, str]], path: Path) -> Iterator[tuple[int, str, _Header | None]]:
    """Yield each row's first line number and its text and, in a CSV, its header. Joined files have several of those."""
    header: _Header | None = None
    titles: list[int] = []
    any_row = False
    for number, line in lines:
        text = line.lstrip("\ufeff")
        if not text.strip(f' "\r\n{_SEPARATORS}'):
            continue
        if text.lstrip().startswith('{"') or (not header and (any_row or text.lstrip().startswith("{"))):
            any_row = True
            yield number, text, None
        elif found := _header(text, f"{path}, line {number}"):
            header = found
        elif header:
            # A quoted cell may hold line breaks.
            while text.count('"') % 2 and (more := next(lines, None)):
                text += more[1]
            yield number, text, header
        elif text.split()[:2] == ["path", "label"] or text.lower().startswith("image,mel,"):
            raise UsageError(
                f"{path}: a table or an ISIC submission does not say which bundle and method gave its rows; "
                "have `edge-uq infer` write --format jsonl or csv"
            )
        else:
            titles.append(number)
    if titles and not (header or any_row):
        raise UsageError(f"{path}: not results as `edge-uq infer` writes them: JSON lines, or CSV with its header")
    if titles:
        log.warning("%s: lines %d to %d come before the results, and are left out", path, titles[0], titles[-1])


def _from_csv(text: str, separator: str, columns: list[str]) -> dict[str, Any]:
    (cells,) = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    cells = [cell.strip() for cell in cells]
    if len(cells) < len(columns) or any(cells[len(columns) :]) or text.count('"') % 2:
        raise ValueError(text)
    fields = {name: cell for name, cell in zip(columns, cells, strict=False) if cell}
    return fields | {
        "reasons": fields["reasons"].split("|") if "reasons" in fields else [],
        "ood_scores": {name: fields[f"ood_{name}"] for name in DISTANCES if f"ood_{name}" in fields},
    }


def _from_json(text: str) -> dict[str, Any]:
    fields = json.loads(text, object_pairs_hook=lambda pairs: {name.lower(): value for name, value in pairs})
    # The service's `/explain` wraps its result.
    return fields if "verdict" in fields else fields.get("result", fields)
