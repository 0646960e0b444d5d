"""The layouts of `infer`'s output. Each gives a row as soon as its image is done.

All but the table can be resumed: `name` says what an image's row calls it, and `read` takes a row back.
"""

import csv
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from edge_uq.cli.output.console import log, printable
from edge_uq.cli.output.isic import Submission
from edge_uq.decision.ood_scores import DISTANCES
from edge_uq.decision.verdict import DecisionRule
from edge_uq.errors import UsageError
from edge_uq.progress import format_names
from edge_uq.result import Result, Verdict
from edge_uq.safe_csv import as_text, csv_line

StoredRow = dict[str, Any]
"""A row as it was read back, by the names of a result's fields. A failure has an `error`."""


class JsonLines:
    def name(self, path: str) -> str:
        return path

    def read(self, line: str) -> StoredRow:
        return json.loads(line)

    def header(self) -> str:
        return ""

    def row(self, result: Result) -> str:
        return json.dumps(result.as_json_dict()) + "\n"

    def failure(self, path: str, error: str) -> str:
        return json.dumps({"path": path, "error": error}) + "\n"


class Table:
    def __init__(self, files: Sequence[str], classes: Sequence[str], critical: Mapping[str, str]) -> None:
        """`critical` holds the title of each critical class."""
        self._critical = critical
        self._widths = [max(len(printable(name)) for name in ("label", *names)) for names in (files, classes)]
        self._widths += map(len, ("confidence", "0.001", "entropy", "samples", "ood", "verdict", ""))

    def header(self) -> str:
        return self._line("path", "label", "confidence", "risk", "entropy", "samples", "ood", "verdict", "reasons")

    def row(self, result: Result) -> str:
        # Rounding must not turn near-certainty into certainty.
        confidence = f"{min(result.confidence, 0.999):.3f}"
        risk = "-" if result.risk is None else f"{min(max(result.risk, 0.001), 0.999):.3f}"
        numbers = (confidence, risk, f"{result.entropy:.3f}", str(result.samples))
        ood, reasons = "yes" if result.ood else "no", ", ".join(result.reasons)
        if result.verdict is Verdict.ACCEPT and result.label in self._critical:
            reasons = f"NOT CLEARED: accepted as {self._critical[result.label]}, a critical class"
        return self._line(result.path or "", result.label, *numbers, ood, result.verdict, reasons)

    def failure(self, path: str, error: str) -> str:
        return self._line(path, f"error: {error.removeprefix(f'{path}: ')}")

    def _line(self, *cells: str) -> str:
        return "  ".join(map(str.ljust, map(printable, cells), self._widths)).rstrip() + "\n"


class Csv:
    def __init__(self, classes: Sequence[str]) -> None:
        self._columns = [
            *("path", "label", "confidence", "verdict", "reasons", "prediction_set", "ood"),
            *(f"p_{name}" for name in classes),
            *("entropy", "variance", "bhattacharyya", "mutual_information", *(f"ood_{name}" for name in DISTANCES)),
            *("samples", "method", "model", "backend", "calibration", "error", "risk"),
            *("seed", "bundle_sha256", "image_sha256"),
            *(f"raw_p_{name}" for name in classes),
        ]

    def header(self) -> str:
        return csv_line(self._columns)

    def name(self, path: str) -> str:
        return as_text(path)

    def read(self, line: str) -> StoredRow:
        return dict(zip(self._columns, next(csv.reader([line])), strict=True))

    def row(self, result: Result) -> str:
        fields = result.as_json_dict()
        fields |= {f"p_{name}": value for name, value in result.probabilities.items()}
        fields |= {f"raw_p_{name}": value for name, value in result.raw_probabilities.items()}
        fields |= {f"ood_{name}": value for name, value in result.ood_scores.items()}
        fields |= {name: "|".join(fields[name]) for name in ("reasons", "prediction_set")}
        fields["ood"] = str(result.ood).lower()
        return csv_line(fields.get(name) for name in self._columns)

    def failure(self, path: str, error: str) -> str:
        return csv_line({"path": path, "error": error}.get(name) for name in self._columns)


class Isic:
    def __init__(self, submission: Submission, rule: DecisionRule, files: Sequence[str]) -> None:
        self._submission, self._rule = submission, rule
        if twice := [name for name, count in Counter(Path(file).stem for file in files).items() if count > 1]:
            raise UsageError(f"an ISIC submission names each image once, but several are called {format_names(twice)}")

    def header(self) -> str:
        return csv_line(["image", *self._submission.columns])

    def name(self, path: str) -> str:
        return as_text(Path(path).stem)

    def read(self, line: str) -> StoredRow:
        return {"path": next(csv.reader([line]))[0]}

    def row(self, result: Result) -> str:
        scores = self._submission.scores(result, self._rule.balanced_probabilities(result))
        return csv_line([Path(result.path or "").stem, *scores])

    def failure(self, path: str, error: str) -> str:
        """The format has no place for an error, and a made-up row would be scored."""
        log.error("%s", error)
        return ""


Writer = JsonLines | Table | Csv | Isic
