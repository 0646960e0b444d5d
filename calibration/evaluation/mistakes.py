"""The wrongly accepted images, for `--errors` and the report's thumbnails."""

from dataclasses import dataclass
from pathlib import Path

from edge_uq.calibration.evaluation.clinical import Answers
from edge_uq.calibration.evaluation.scoring import ScoredSets
from edge_uq.data.grouping import GroupedImage
from edge_uq.errors import UsageError
from edge_uq.result import Result
from edge_uq.safe_csv import csv_line
from edge_uq.schema import StrEnum
from edge_uq.storage import write_text

# No column is named as a label file's labels are, so that this file is never taken for one.
_HEADER = csv_line(["path", "error", "true_class", "accepted_as", "confidence", "risk", "lesion_group"])


class Kind(StrEnum):
    """The gravest first."""

    CRITICAL_CLEARED = "critical-cleared"
    CRITICAL_MISNAMED = "critical-misnamed"
    UNKNOWN_CLASS = "unknown-class"
    FALSE_ALARM = "false-alarm"
    OTHER = "other-misnamed"


@dataclass(frozen=True)
class Mistake:
    image: GroupedImage
    result: Result
    kind: Kind


def find_mistakes(scored: ScoredSets) -> list[Mistake]:
    """Return the images that were accepted under a wrong label: the gravest kind first, and within it the surest."""
    labelled, known = scored.labelled(), set(scored.known.images)
    answers = Answers.of(scored.predictor, list(labelled), list(labelled.values()))
    found = []
    for (image, result), wrong, critical, cleared in zip(
        labelled.items(), answers.accepted & ~answers.right, answers.critical, answers.cleared, strict=True
    ):
        if not wrong:
            continue
        if critical:
            kind = Kind.CRITICAL_CLEARED if cleared else Kind.CRITICAL_MISNAMED
        elif image not in known:
            kind = Kind.UNKNOWN_CLASS
        else:
            kind = Kind.OTHER if cleared else Kind.FALSE_ALARM
        found.append(Mistake(image, result, kind))
    return sorted(found, key=lambda mistake: (list(Kind).index(mistake.kind), -mistake.result.confidence))


def check_replaceable(path: Path) -> None:
    """Refuse to write over any CSV file but an earlier list of errors: it could be the label file."""
    if path.is_file() and path.stat().st_size:
        with path.open(encoding="utf-8", errors="replace") as file:
            if file.read(len(_HEADER)) != _HEADER:
                raise UsageError(f"{path}: exists and is not a list of errors; choose another name")


def write_mistakes(path: Path, mistakes: list[Mistake]) -> None:
    lines = [_HEADER]
    for mistake in mistakes:
        example, result = mistake.image.example, mistake.result
        numbers = (result.confidence, result.risk)
        lines.append(
            csv_line([str(example.path), mistake.kind, example.label, result.label, *numbers, mistake.image.group])
        )
    # A file name need not be valid Unicode.
    write_text(path, "".join(lines).encode(errors="backslashreplace").decode())
