"""The release gate: requirements such as `ece<=0.05` on an evaluation's figures."""

import math
import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from edge_uq.calibration.evaluation import robustness
from edge_uq.calibration.evaluation.bootstrap import UNDEFINED, Estimate, Figures
from edge_uq.calibration.evaluation.clinical import MAIN_FIGURES, MIN_LESIONS, PREVALENCES, critical_classes
from edge_uq.calibration.evaluation.comparison import critical_in_either
from edge_uq.calibration.evaluation.corruptions import CORRUPTIONS
from edge_uq.calibration.evaluation.figures import CLINICAL, OVERALL, PER_CLASS, Evaluation
from edge_uq.calibration.evaluation.groups import column_key
from edge_uq.calibration.evaluation.scoring import UNKNOWN_CLASSES
from edge_uq.calibration.evaluation.selection import UNSEEN
from edge_uq.decision.ood_scores import OOD_SCORES
from edge_uq.errors import UsageError
from edge_uq.names import class_key
from edge_uq.predictor import Predictor
from edge_uq.progress import format_names

EVERY_GROUP = "*"
# Referring every image makes these perfect: the first by clearing none, and the second by accepting none.
_BEST_IF_NONE_CLEARED = ("sensitivity", "lesion_sensitivity", "cleared", "critical_cleared")
_BEST_IF_NONE_ACCEPTED = ("wrongly_accepted", "accepted")

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_FORM = re.compile(r"\s*(.+?)(?::(low|high))?\s*(<=|>=|<|>)\s*(-?\d*\.?\d+(?:e-?\d+)?)\s*", re.IGNORECASE)
_CONDITION = re.compile(r"(.+?)\[([^=\[]+)=(.+)\]")


@dataclass(frozen=True)
class Requirement:
    text: str
    name: str
    side: str
    """`value`, or the `low` or `high` end of its interval."""
    comparison: str
    limit: float
    group: tuple[str, str] | None = None
    """The column of `--by` and the group, where the figure is a group's."""
    corruptions: tuple[str, ...] = ()
    """The rows of `--corruptions` in all of which it must hold, where the figure is theirs."""

    def rule(self, name: str) -> str:
        """Return the requirement as one would type it, with this in the place of the figure's name."""
        return f"{name}{'' if self.side == 'value' else ':' + self.side}{self.comparison}{self.limit:g}"


@dataclass(frozen=True)
class Outcome:
    requirement: str
    passed: bool
    found: str


def parse_requirement(
    text: str,
    predictor: Predictor,
    outside: Sequence[str] = (),
    by: Sequence[str] = (),
    against: Predictor | None = None,
    corruptions: bool = False,
) -> Requirement:
    """Return the requirement, checked against the names that there will be: a slip then costs no long run."""
    if not (match := _FORM.fullmatch(text)):
        raise UsageError(f"--require {text!r}: write it like 'ece<=0.05' or 'recall.mel>=0.8', in quotes")
    wanted, classes, critical = match[1], predictor.classes, critical_classes(predictor)
    names = [*CLINICAL, *OVERALL, *(f"{figure}.{name}" for figure in PER_CLASS for name in classes)]
    names += [name for one in outside for name in outside_figures(one)]
    group, where, choices = None, "", ""
    rows: tuple[str, ...] = ()
    if (condition := _CONDITION.fullmatch(wanted)) and not _find(wanted, names):
        wanted, key, value = condition[1], column_key(condition[2]), condition[3].strip()
        if column := next((column for column in by if column_key(column) == key), None):
            names, group, where = _main_names(critical), (column, value), "for a group, "
        elif key == "corruption":
            if not corruptions:
                raise UsageError(f"--require {text!r}: a figure of changed pictures needs --corruptions")
            names, rows = robustness.figure_names(critical), _corruption_rows(text, value)
            where = "for changed pictures, "
        elif key == "prevalence":
            wanted, names = _at(wanted, key, value), [_at("npv", key, str(share)) for share in PREVALENCES]
        elif key == "sensitivity":
            rates = _stored_sensitivities(predictor)
            shares = [name for name in _main_names(critical) if name != "risk_auc"]
            wanted, names = _at(wanted, key, value), [_at(name, key, rate) for name in shares for rate in rates]
            choices = f"{', '.join(shares)}, at a sensitivity that is stored ({', '.join(rates) or 'none'})"
        else:
            raise UsageError(f"--require {text!r}: a figure of a group needs --by {condition[2].strip()}")
    elif class_key(wanted).startswith("difference."):
        if against is None:
            raise UsageError(f"--require {text!r}: a difference needs --against BUNDLE")
        names = [f"difference.{name}" for name in _main_names(critical_in_either(predictor, against))]
    else:
        choices = (
            f"{', '.join(CLINICAL | OVERALL)}; {', '.join(PER_CLASS)} with .CLASS ({', '.join(classes)}); "
            f"ood.SET, accepted.SET and auroc.SET.SCORE ({', '.join(outside)})"
        )
    if (name := _find(wanted, names)) is None:
        raise UsageError(f"--require {text!r}: no such figure; {where}choose from {choices or ', '.join(names)}")
    return Requirement(text.strip(), name, (match[2] or "value").lower(), match[3], float(match[4]), group, rows)


def outside_figures(name: str) -> list[str]:
    """Return the names of the figures of one set that should be unfamiliar."""
    return [f"ood.{name}", f"accepted.{name}", *(f"auroc.{name}.{score}" for score in OOD_SCORES)]


def check(requirements: Sequence[Requirement], evaluation: Evaluation) -> list[Outcome]:
    """Return each requirement's outcome. A figure fails if it could not be measured, or is met by doing nothing.

    The gate also fails when its figures leave out some of the data, or rest on images that the model has met.
    """
    if not requirements:
        return []
    # Each figure, beside the main figures of the answers that it comes from.
    main, against = evaluation.metrics, evaluation.against
    figures = {name: (estimate, main) for name, estimate in main.items()}
    figures |= {_at("npv", "prevalence", share): (npv, main) for share, npv in evaluation.npv_by_prevalence.items()}
    for rate, at_rate in evaluation.by_sensitivity.items():
        figures |= {_at(name, "sensitivity", rate): (estimate, at_rate) for name, estimate in at_rate.items()}
    if against:
        figures |= {f"difference.{name}": (change, against.this) for name, change in against.difference.items()}
    outcomes = []
    for one in requirements:
        if one.group:
            outcomes += _judge_groups(one, *one.group, evaluation)
        elif one.corruptions:
            outcomes.append(_judge_corruptions(one, evaluation))
        else:
            outcomes.append(Outcome(one.text, *_judge(one, *figures.get(one.name, (UNDEFINED, main)))))
    if evaluation.overlap and evaluation.split == UNSEEN:
        outcomes.append(Outcome("images that the model has not met", False, "none; --split all judges these anyway"))
    if evaluation.unknown_classes and not any(one.name in outside_figures(UNKNOWN_CLASSES) for one in requirements):
        found = (
            f"{format_names(evaluation.unknown_classes, 20)} left out; rename each to a class of the model's, or if it "
            f"is truly another diagnosis, require a figure of it, such as 'accepted.{UNKNOWN_CLASSES}<=0.1'"
        )
        outcomes.append(Outcome("every class of the data is in the figures", False, found))
    if evaluation.unreadable:
        found = f"{evaluation.unreadable} cannot be read and are left out; mend or remove them"
        outcomes.append(Outcome("every image is in the figures", False, found))
    return outcomes


def _judge(requirement: Requirement, estimate: Estimate, beside: Figures) -> tuple[bool, str]:
    """Return whether the figure passes, and what was found. `beside` are the main figures of the same answers."""
    name, value = requirement.name, getattr(estimate, requirement.side)
    if value is None or not _COMPARISONS[requirement.comparison](value, requirement.limit):
        return False, str(estimate)
    kind = re.split(r"[.\[]", name.removeprefix("difference."))[0]
    if name != "accepted" and kind in _BEST_IF_NONE_CLEARED + _BEST_IF_NONE_ACCEPTED and beside["accepted"].value == 0:
        return False, f"{estimate}, but only because no image is accepted"
    if kind in _BEST_IF_NONE_CLEARED and beside["specificity"].value == 0:
        return False, f"{estimate}, but only because no harmless lesion is cleared"
    return True, str(estimate)


def _judge_groups(requirement: Requirement, column: str, wanted: str, evaluation: Evaluation) -> list[Outcome]:
    """Return an outcome for each group that is meant. Where one is too small, only its interval's safe end can pass."""
    safe_side, outcomes = "low" if requirement.comparison.startswith(">") else "high", []
    for name, group in evaluation.by_group[column].items():
        if wanted == EVERY_GROUP or column_key(wanted) == column_key(name):
            text = requirement.rule(f"{requirement.name}[{column}={name}]")
            estimate = group.metrics[requirement.name]
            passed, found = _judge(requirement, estimate, group.metrics)
            if passed and requirement.name in group.too_small and requirement.side != safe_side:
                passed, found = False, f"{found}, but on only {estimate.lesions} lesions; it takes {MIN_LESIONS}"
            outcomes.append(Outcome(text if wanted == EVERY_GROUP else requirement.text, passed, found))
    return outcomes or [Outcome(requirement.text, False, "none of the scored images is in this group")]


def _judge_corruptions(requirement: Requirement, evaluation: Evaluation) -> Outcome:
    """Judge the row that is worst for the requirement. Clearing nothing is idle only on unchanged pictures."""
    measured = {row.name: row.metrics[requirement.name] for row in evaluation.corruptions}
    rows = {name: measured.get(name, UNDEFINED) for name in requirement.corruptions}

    def margin(name: str) -> float:
        if (value := getattr(rows[name], requirement.side)) is None:
            return -math.inf
        return float(value if requirement.comparison.startswith(">") else -value)

    worst = min(rows, key=margin)
    passed, found = _judge(requirement, rows[worst], evaluation.metrics)
    return Outcome(requirement.text, passed, f"{worst}: {found}")


def _corruption_rows(text: str, wanted: str) -> tuple[str, ...]:
    """Return the rows that a condition names: one, a change's three, or those of every change."""
    rows = []
    for change, strength in robustness.steps():
        name = robustness.row_name(change, strength)
        if (wanted == EVERY_GROUP and strength) or column_key(wanted) in (column_key(change), column_key(name)):
            rows.append(name)
    if not rows:
        raise UsageError(
            f"--require {text!r}: no such change; choose {EVERY_GROUP}, {robustness.UNCHANGED} or one of "
            f"{', '.join(CORRUPTIONS)}, and add -1, -2 or -3 for a single strength"
        )
    return tuple(rows)


def _main_names(critical: Sequence[str]) -> list[str]:
    return [*MAIN_FIGURES, *(f"cleared.{name}" for name in critical)]


def _find(wanted: str, names: Iterable[str]) -> str | None:
    return {class_key(name): name for name in names}.get(class_key(wanted))


def _at(name: str, key: str, number: str) -> str:
    """Return the name of a figure at a prevalence or a sensitivity, in which 0.90 is 0.9."""
    plain = f"{float(number):g}" if re.fullmatch(r"\d*\.?\d+", number) else number
    return f"{name}[{key}={plain}]"


def _stored_sensitivities(predictor: Predictor) -> list[str]:
    calibration = predictor.decision_rule.calibration
    if calibration is None or calibration.policy.sensitivity is None:
        return []
    others = {point.sensitivity for fits in calibration.by_method.values() for point in fits[0].alternatives}
    return [f"{rate:g}" for rate in sorted({calibration.policy.sensitivity, *others})]
