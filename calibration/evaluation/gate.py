"""The release gate: requirements such as `ece<=0.05` on an evaluation's figures."""

import math
import operator
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from edge_uq.calibration.evaluation import robustness
from edge_uq.calibration.evaluation.bootstrap import UNDEFINED, Estimate, Figures
from edge_uq.calibration.evaluation.clinical import MAIN_FIGURES, MIN_LESIONS, PREVALENCES, critical_classes
from edge_uq.calibration.evaluation.comparison import critical_in_either
from edge_uq.calibration.evaluation.corruptions import CORRUPTIONS
from edge_uq.calibration.evaluation.figures import Evaluation
from edge_uq.calibration.evaluation.groups import column_key
from edge_uq.calibration.evaluation.scoring import UNKNOWN_CLASSES
from edge_uq.calibration.evaluation.selection import UNSEEN
from edge_uq.decision.ood_scores import OOD_SCORES
from edge_uq.errors import UsageError
from edge_uq.names import class_key
from edge_uq.predictor import Predictor
from edge_uq.progress import format_names

SIMILARITY = "similarity_spearman"
CLINICAL = ("sensitivity", "lesion_sensitivity", "specificity", "npv", "risk_auc", "risk_ece")
OVERALL = (
    *("accepted", "accepted_accuracy", "ood", "balanced_accuracy", "accuracy", "roc_auc"),
    *("ece", "ece_raw", "nll", "brier", "samples", SIMILARITY),
)
PER_CLASS = ("cleared", "recall", "wrongly_accepted", "coverage", "precision", "confidence", "confidence_raw")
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
    match = _FORM.fullmatch(text)
    if not match:
        raise UsageError(f"--require {text!r}: write it like 'ece<=0.05' or 'recall.mel>=0.8', in quotes")
    wanted, group, classes = match[1], None, predictor.classes
    rows: tuple[str, ...] = ()
    main, condition = _main_names(critical_classes(predictor)), _CONDITION.fullmatch(wanted)
    overall = [*CLINICAL, *OVERALL, *(f"{figure}.{name}" for figure in PER_CLASS for name in classes)]
    overall += [name for one in outside for name in outside_figures(one)]
    if condition and not _find(wanted, overall):
        wanted, key, value = condition[1], column_key(condition[2]), condition[3].strip()
        if column := next((column for column in by if column_key(column) == key), None):
            names, group, choices = main, (column, value), f"for a group, choose from {', '.join(main)}"
        elif key == "corruption":
            if not corruptions:
                raise UsageError(f"--require {text!r}: a figure of changed pictures needs --corruptions")
            names, rows = robustness.figure_names(critical_classes(predictor)), _corruption_rows(text, value)
            choices = f"for changed pictures, choose from {', '.join(names)}"
        elif key == "prevalence":
            names = [f"npv[prevalence={share:g}]" for share in PREVALENCES]
            wanted, choices = f"{wanted}[{key}={_plain_number(value)}]", f"choose from {', '.join(names)}"
        elif key == "sensitivity":
            rates, shares = _stored_sensitivities(predictor), [name for name in main if name != "risk_auc"]
            names = [f"{name}[sensitivity={rate}]" for name in shares for rate in rates]
            wanted = f"{wanted}[{key}={_plain_number(value)}]"
            choices = f"choose from {', '.join(shares)}, at a sensitivity that is stored ({', '.join(rates) or 'none'})"
        else:
            raise UsageError(f"--require {text!r}: a figure of a group needs --by {condition[2].strip()}")
    elif class_key(wanted).startswith("difference."):
        if against is None:
            raise UsageError(f"--require {text!r}: a difference needs --against BUNDLE")
        names = [f"difference.{name}" for name in _main_names(critical_in_either(predictor, against))]
        choices = f"choose from {', '.join(names)}"
    else:
        names = overall
        choices = (
            f"choose from {', '.join(CLINICAL + OVERALL)}; {', '.join(PER_CLASS)} with .CLASS ({', '.join(classes)}); "
            f"ood.SET, accepted.SET and auroc.SET.SCORE ({', '.join(outside)})"
        )
    if (name := _find(wanted, names)) is None:
        raise UsageError(f"--require {text!r}: no such figure; {choices}")
    return Requirement(text.strip(), name, (match[2] or "value").lower(), match[3], float(match[4]), group, rows)


def outside_figures(name: str) -> list[str]:
    """Return the names of the figures of one set that should be unfamiliar."""
    return [f"ood.{name}", f"accepted.{name}", *(f"auroc.{name}.{score}" for score in OOD_SCORES)]


def named_groups(requirements: Iterable[Requirement]) -> list[tuple[str, str]]:
    """Return the column and the group of each requirement on a single group."""
    return [one.group for one in requirements if one.group and one.group[1] != EVERY_GROUP]


def check(requirements: Sequence[Requirement], evaluation: Evaluation) -> list[Outcome]:
    """Return each requirement's outcome. A figure fails if it could not be measured, or is met by doing nothing.

    The gate also fails when its figures leave out some of the data, or rest on images that the model has met.
    """
    figures = evaluation.metrics | {f"npv[prevalence={p}]": npv for p, npv in evaluation.npv_by_prevalence.items()}
    # The figures of the answers that a figure comes from, where those are not the deployed ones on all images.
    answers: dict[str, Figures] = {}
    for rate, own in evaluation.by_sensitivity.items():
        figures |= {f"{name}[sensitivity={rate}]": estimate for name, estimate in own.items()}
        answers |= {f"{name}[sensitivity={rate}]": own for name in own}
    if evaluation.against:
        figures |= {f"difference.{name}": estimate for name, estimate in evaluation.against.difference.items()}
        answers |= {f"difference.{name}": evaluation.against.this for name in evaluation.against.difference}
    outcomes = []
    for one in requirements:
        if one.group:
            outcomes += _judge_groups(one, *one.group, evaluation)
        elif one.corruptions:
            outcomes.append(_judge_corruptions(one, evaluation))
        else:
            outcomes.append(
                _judge(one, one.text, figures.get(one.name, UNDEFINED), answers.get(one.name, evaluation.metrics))
            )
    if requirements and evaluation.overlap and evaluation.split == UNSEEN:
        outcomes.append(Outcome("images that the model has not met", False, "none; --split all judges these anyway"))
    names_unknown = any(one.name in outside_figures(UNKNOWN_CLASSES) for one in requirements)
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


def _judge(requirement: Requirement, text: str, estimate: Estimate, beside: Figures) -> Outcome:
    """`beside` are the main figures of the same answers."""
    value = getattr(estimate, requirement.side)
    passed = value is not None and _COMPARISONS[requirement.comparison](value, requirement.limit)
    if passed and (cause := _idleness(requirement.name, beside)):
        return Outcome(text, False, f"{estimate}, but only because {cause}")
    return Outcome(text, passed, str(estimate))


def _idleness(name: str, figures: Figures) -> str | None:
    """Return what the bundle never does, if that alone makes the figure of this name perfect."""
    kind = re.split(r"[.\[]", name.removeprefix("difference."))[0]
    if name != "accepted" and kind in _BEST_IF_NONE_CLEARED + _BEST_IF_NONE_ACCEPTED and figures["accepted"].value == 0:
        return "no image is accepted"
    if kind in _BEST_IF_NONE_CLEARED and figures["specificity"].value == 0:
        return "no harmless lesion is cleared"
    return None


def _judge_groups(requirement: Requirement, column: str, wanted: str, evaluation: Evaluation) -> list[Outcome]:
    """Return an outcome for each group that is meant. Where one is too small, only its interval's safe end can pass."""
    safe_side, outcomes = "low" if requirement.comparison.startswith(">") else "high", []
    for name, group in evaluation.by_group[column].items():
        if wanted == EVERY_GROUP or column_key(wanted) == column_key(name):
            text = requirement.rule(f"{requirement.name}[{column}={name}]")
            estimate = group.metrics[requirement.name]
            outcome = _judge(requirement, text if wanted == EVERY_GROUP else requirement.text, estimate, group.metrics)
            if outcome.passed and requirement.name in group.too_small and requirement.side != safe_side:
                found = f"{estimate}, but on only {estimate.lesions} lesions; it takes {MIN_LESIONS}"
                outcome = Outcome(outcome.requirement, False, found)
            outcomes.append(outcome)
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
    outcome = _judge(requirement, requirement.text, rows[worst], evaluation.metrics)
    return replace(outcome, found=f"{worst}: {outcome.found}")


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


def _main_names(critical: Collection[str]) -> list[str]:
    return [*MAIN_FIGURES, *(f"cleared.{name}" for name in critical)]


def _find(wanted: str, names: Iterable[str]) -> str | None:
    return {class_key(name): name for name in names}.get(class_key(wanted))


def _plain_number(text: str) -> str:
    """Return a number as the figures' names spell it, so that 0.90 is 0.9. Other text is kept."""
    return f"{float(text):g}" if re.fullmatch(r"\d*\.?\d+", text) else text


def _stored_sensitivities(predictor: Predictor) -> list[str]:
    calibration = predictor.decision_rule.calibration
    if calibration is None or calibration.policy.sensitivity is None:
        return []
    others = {point.sensitivity for own in calibration.by_method.values() for point in own[0].alternatives}
    return [f"{rate:g}" for rate in sorted({calibration.policy.sensitivity, *others})]
