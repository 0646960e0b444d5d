"""The release gate: requirements such as `ece<=0.05` on an evaluation's figures."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

from edge_uq.calibration.evaluation.figures import Evaluation
from edge_uq.calibration.evaluation.scoring import UNKNOWN_CLASSES
from edge_uq.data.datasets import class_key
from edge_uq.decision.ood_scores import OOD_SCORES
from edge_uq.errors import UsageError
from edge_uq.progress import format_names

OVERALL = (
    *("accepted", "accepted_accuracy", "ood", "balanced_accuracy", "accuracy", "roc_auc"),
    *("ece", "ece_raw", "nll", "brier", "samples", "similarity_spearman"),
)
PER_CLASS = ("recall", "wrongly_accepted", "coverage", "precision", "confidence", "confidence_raw")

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
    """Return the requirement, checked against the names that there will be: a slip then costs no long run."""
    match = _FORM.fullmatch(text)
    if not match:
        raise UsageError(f"--require {text!r}: write it like 'ece<=0.05' or 'recall.mel>=0.8', in quotes")
    names = [*OVERALL, *(f"{figure}.{name}" for figure in PER_CLASS for name in classes)]
    names += [f"{figure}.{name}" for figure in ("ood", "accepted") for name in outside]
    names += [f"auroc.{name}.{score}" for name in outside for score in OOD_SCORES]
    name = {class_key(name): name for name in names}.get(class_key(match[1]))
    if name is None:
        raise UsageError(
            f"--require {text!r}: no such figure; choose from {', '.join(OVERALL)}; {', '.join(PER_CLASS)} with "
            f".CLASS ({', '.join(classes)}); ood.SET, accepted.SET and auroc.SET.SCORE ({', '.join(outside)})"
        )
    return Requirement(text.strip(), name, (match[2] or "value").lower(), match[3], float(match[4]))


def check(requirements: Sequence[Requirement], evaluation: Evaluation) -> list[Outcome]:
    """Return each requirement's outcome. A figure that could not be measured fails.

    The gate also fails when its figures leave out some of the data, or rest on images that the model has met.
    """
    outcomes = []
    for requirement in requirements:
        estimate = evaluation.metrics.get(requirement.name)
        value = getattr(estimate, requirement.side, None)
        passed = value is not None and _COMPARISONS[requirement.comparison](value, requirement.limit)
        outcomes.append(Outcome(requirement.text, passed, str(estimate or "undefined")))
    if requirements and evaluation.overlap and evaluation.split == "unseen":
        outcomes.append(Outcome("images that the model has not met", False, "none; --split all judges these anyway"))
    names_unknown = any(one.name.split(".")[1:2] == [UNKNOWN_CLASSES] for one in requirements)
    if requirements and evaluation.unknown_classes and not names_unknown:
        found = (
            f"{format_names(evaluation.unknown_classes, 20)} left out; rename each to a class of the model's, or if it "
            f"is truly another diagnosis, require a figure of it, such as 'accepted.{UNKNOWN_CLASSES}<=0.1'"
        )
        outcomes.append(Outcome("every class of the data is in the figures", False, found))
    if requirements and evaluation.unreadable:
        found = f"{evaluation.unreadable} cannot be read and are left out; mend or remove them"
        outcomes.append(Outcome("every image is in the figures", False, found))
    return outcomes
