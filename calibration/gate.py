"""The release gate: requirements such as `ece<=0.05` on an evaluation's figures."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

from edge_uq.calibration.evaluation import Evaluation
from edge_uq.errors import UsageError

OVERALL = (
    *("accepted", "accepted_accuracy", "ood", "balanced_accuracy", "accuracy", "roc_auc"),
    *("ece", "ece_raw", "nll", "brier", "samples", "similarity_spearman"),
)
PER_CLASS = ("recall", "wrongly_accepted", "coverage", "precision", "confidence", "confidence_raw")
OOD_SCORES = ("lesion", "image", "entropy", "variance", "bhattacharyya")

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_FORM = re.compile(r"\s*(.+?)(?::(low|high))?\s*(<=|>=|<|>)\s*(-?\d*\.?\d+(?:e-?\d+)?)\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Requirement:
    text: str
    name: str
    side: str
    """`value`, or the `low` or `high` end of its interval."""
    comparison: str
    limit: float


@dataclass(frozen=True)
class Outcome:
    requirement: str
    passed: bool
    found: str


def parse_requirement(text: str, classes: Sequence[str], outside: Sequence[str]) -> Requirement:
    """Checked against the names that there will be, so that a slip costs no long run."""
    match = _FORM.fullmatch(text)
    if not match:
        raise UsageError(f"--require {text!r}: write it like 'ece<=0.05' or 'recall.mel>=0.8', in quotes")
    names = [*OVERALL, *(f"{figure}.{name}" for figure in PER_CLASS for name in classes)]
    names += [f"{figure}.{name}" for figure in ("ood", "accepted") for name in outside]
    names += [f"auroc.{name}.{score}" for name in outside for score in OOD_SCORES]
    name = {name.lower(): name for name in names}.get(match[1].lower())
    if name is None:
        raise UsageError(
            f"--require {text!r}: no such figure; choose from {', '.join(OVERALL)}; {', '.join(PER_CLASS)} with "
            f".CLASS ({', '.join(classes)}); ood.SET, accepted.SET and auroc.SET.SCORE ({', '.join(outside)})"
        )
    return Requirement(text.strip(), name, (match[2] or "value").lower(), match[3], float(match[4]))


def check(requirements: Sequence[Requirement], evaluation: Evaluation) -> list[Outcome]:
    """A figure that could not be measured fails. So does a gate that fell back on images the model has met."""
    outcomes = []
    for requirement in requirements:
        estimate = evaluation.metrics.get(requirement.name)
        value = getattr(estimate, requirement.side, None)
        passed = value is not None and _COMPARISONS[requirement.comparison](value, requirement.limit)
        outcomes.append(Outcome(requirement.text, passed, str(estimate or "undefined")))
    if requirements and evaluation.overlap and evaluation.split == "unseen":
        outcomes.append(Outcome("images that the model has not met", False, "none; --split all judges these anyway"))
    return outcomes
