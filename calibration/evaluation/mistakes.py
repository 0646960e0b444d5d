"""The wrongly accepted images, for `--errors` and the report's thumbnails."""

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


def find_mistakes(scored: ScoredSets) -> list[tuple[Kind, GroupedImage, Result]]:
    """Return the images that were accepted under a wrong label: the gravest kind first, and within it the surest."""
    labelled, known, found = scored.labelled(), set(scored.known.images), []
    answers = Answers.of(scored.predictor, list(labelled), labelled.values())
    wrong, critical, cleared = answers.accepted & ~answers.right, answers.critical, answers.cleared
    for row, (image, result) in enumerate(labelled.items()):
        if not wrong[row]:
            continue
        if critical[row]:
            kind = Kind.CRITICAL_CLEARED if cleared[row] else Kind.CRITICAL_MISNAMED
        elif image not in known:
            kind = Kind.UNKNOWN_CLASS
        else:
            kind = Kind.OTHER if cleared[row] else Kind.FALSE_ALARM
        found.append((kind, image, result))
    return sorted(found, key=lambda mistake: (list(Kind).index(mistake[0]), -mistake[2].confidence))


def check_replaceable(path: Path) -> None:
    """Refuse to write over any CSV file but an earlier list of errors: it could be the label file."""
    if path.is_file() and path.stat().st_size:
        with path.open(encoding="utf-8", errors="replace") as file:
            if file.read(len(_HEADER)) != _HEADER:
                raise UsageError(f"{path}: exists and is not a list of errors; choose another name")


def write_mistakes(path: Path, scored: ScoredSets) -> None:
    lines = [_HEADER]
    for kind, image, result in find_mistakes(scored):
        names = [str(image.example.path), kind, image.example.label, result.label]
        lines.append(csv_line([*names, result.confidence, result.risk, image.group]))
    # A file name need not be valid Unicode.
    write_text(path, "".join(lines).encode(errors="backslashreplace").decode())
