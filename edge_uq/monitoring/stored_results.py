"""Reading back the results that `infer --out` or a host has stored, as JSON lines or CSV."""

import csv
import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from pydantic import BaseModel, ValidationError

from edge_uq.decision.ood_scores import DISTANCES
from edge_uq.errors import UsageError
from edge_uq.result import Reason, Verdict
from edge_uq.sampling.methods import Method
from edge_uq.schema import first_error


class StoredResult(BaseModel, allow_inf_nan=False):
    """The fields of a result that monitoring reads. A host may store others beside them."""

    bundle_sha256: str
    image_sha256: str | None = None
    method: Method
    samples: int
    backend: str
    verdict: Verdict
    reasons: tuple[Reason, ...]
    label: str
    confidence: float
    risk: float | None = None
    entropy: float
    ood_scores: dict[str, float]


def read_results(path: Path) -> Iterator[StoredResult | None]:
    """Yield each row's result, or None for an image that had no answer. A last row that is cut short is left out."""
    if not path.exists() or path.is_dir():
        raise UsageError(f"{path}: no such file; `edge-uq infer --out` writes one")
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        for number, line, columns in _lines(file, path):
            try:
                fields = _from_csv(line, columns) if columns else json.loads(line)
                yield None if fields.get("error") else StoredResult.model_validate(fields)
            except (ValueError, AttributeError) as error:
                if line.endswith(("\n", "\r")):
                    cause = first_error(error) if isinstance(error, ValidationError) else "it is damaged"
                    raise UsageError(f"{path}, line {number}: not a result of this release ({cause})") from error


def _lines(file: TextIO, path: Path) -> Iterator[tuple[int, str, list[str] | None]]:
    """Yield each row's line number and text, and the names of the columns if the file is CSV."""
    filled = ((number, line) for number, line in enumerate(file, 1) if line.strip(" \t\r\n,"))
    for number, first in filled:
        columns = None if first.lstrip().startswith("{") else next(csv.reader([first.lower()]))
        if columns and "verdict" not in columns:
            raise UsageError(f"{path}: not results as `edge-uq infer` writes them: JSON lines, or CSV with commas")
        for row in filled if columns else chain([(number, first)], filled):
            yield *row, columns


def _from_csv(line: str, columns: list[str]) -> dict[str, Any]:
    cells = {name: cell for name, cell in zip(columns, next(csv.reader([line])), strict=True) if cell}
    return cells | {
        "reasons": cells["reasons"].split("|") if "reasons" in cells else [],
        "ood_scores": {name: cells[f"ood_{name}"] for name in DISTANCES if f"ood_{name}" in cells},
    }
