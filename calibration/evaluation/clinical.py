"""The clinician's figures: which images are cleared, against which show a critical class.

An image is cleared when it is accepted as a class that is not critical. That is the answer that sends a patient home.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from edge_uq.arrays import Flags, Floats
from edge_uq.calibration import metrics
from edge_uq.calibration.evaluation.bootstrap import UNDEFINED, Bootstrap, Estimate, Figures
from edge_uq.calibration.evaluation.groups import in_order
from edge_uq.data.grouping import GroupedImage
from edge_uq.names import class_key
from edge_uq.predictor import Predictor
from edge_uq.result import Result, Verdict
from edge_uq.schema import FrozenModel

MAIN_FIGURES = ("sensitivity", "specificity", "npv", "risk_auc", "accepted", "accepted_accuracy", "accuracy")
"""With `cleared.CLASS` for each critical class, these are given for every group, threshold and comparison."""
MIN_LESIONS = 30
"""A group's figure is too uncertain to judge by when it rests on fewer."""
PREVALENCES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)


@dataclass(frozen=True)
class Answers:
    """The truth about N images, and what one bundle answered. Every array is (N,)."""

    critical_classes: tuple[str, ...]
    truth: NDArray[np.str_]
    """The `class_key` of each image's class."""
    lesion: NDArray[np.str_]
    right: Flags
    accepted: Flags
    called_critical: Flags
    risk: Floats
    """NaN without a calibration."""
    flagged: Flags
    """Unfamiliar, or sent back for a retake."""

    @classmethod
    def of(cls, predictor: Predictor, images: Sequence[GroupedImage], results: Iterable[Result]) -> "Answers":
        """No result is kept, since those of very many images would fill a device's memory."""
        rows = [(result.label, result.verdict, result.risk, result.ood) for result in results]
        labels, verdicts, risks, ood = zip(*rows, strict=True)
        critical, truth = critical_classes(predictor), np.array([class_key(image.example.label) for image in images])
        return cls(
            critical,
            truth,
            lesion=np.array([image.group for image in images]),
            right=truth == np.array([class_key(label) for label in labels]),
            accepted=np.array([verdict is Verdict.ACCEPT for verdict in verdicts]),
            called_critical=np.isin(labels, critical),
            risk=np.array(risks, float),
            flagged=np.array([verdict is Verdict.RETAKE for verdict in verdicts]) | np.array(ood),
        )

    @property
    def critical(self) -> Flags:
        return np.isin(self.truth, [class_key(name) for name in self.critical_classes])

    @property
    def cleared(self) -> Flags:
        return self.accepted & ~self.called_critical

    @property
    def has_risk(self) -> bool:
        return bool(self.critical_classes) and bool(np.isfinite(self.risk).all())

    @cached_property
    def boot(self) -> Bootstrap:
        return Bootstrap(self.lesion)

    def among(self, rows: Flags | slice) -> "Answers":
        return replace(self, **{array.name: getattr(self, array.name)[rows] for array in fields(self)[1:]})

    def shares(self) -> dict[str, tuple[Flags, Flags]]:
        """Return the main figures that are shares: for each, the images that count for it and those it is among."""
        critical, cleared, everyone = self.critical, self.cleared, np.ones(len(self.truth), bool)
        return {
            "sensitivity": (~cleared, critical),
            "specificity": (cleared, ~critical & bool(self.critical_classes)),
            # Where no image is critical, an NPV of 1 would be true and would mean nothing.
            "npv": (~critical, cleared & critical.any()),
            "accepted": (self.accepted, everyone),
            "accepted_accuracy": (self.right, self.accepted),
            "accuracy": (self.right, everyone),
        } | {f"cleared.{name}": (cleared, self.truth == class_key(name)) for name in self.critical_classes}


class GroupFigures(FrozenModel):
    images: int
    lesions: int
    metrics: Figures
    too_small: tuple[str, ...]
    """The figures that rest on fewer than `MIN_LESIONS` lesions."""


def critical_classes(predictor: Predictor) -> tuple[str, ...]:
    calibration = predictor.decision_rule.calibration
    return calibration.policy.critical if calibration else ()


def rules_out(predictor: Predictor) -> bool:
    """Return whether `accept` means harmless and nothing else."""
    calibration = predictor.decision_rule.calibration
    return calibration is not None and calibration.policy.rules_out


def clearance(answers: Answers) -> dict[str, int]:
    """Return the numbers of images: critical or not, against cleared or not."""
    counts = np.bincount(2 * ~answers.critical + ~answers.cleared, minlength=4).tolist()
    names = ("critical_cleared", "critical_not_cleared", "other_cleared", "other_not_cleared")
    return dict(zip(names, counts, strict=True))


def share_figures(answers: Answers) -> Figures:
    return {name: answers.boot.share(hits, among) for name, (hits, among) in answers.shares().items()}


def main_figures(answers: Answers) -> Figures:
    """Return the `MAIN_FIGURES`, and `cleared.CLASS` for each critical class."""
    boot, critical, auc = answers.boot, answers.critical, UNDEFINED
    if answers.has_risk:
        auc = boot.weighted(partial(metrics.auroc, answers.risk, critical))
        # It is only as sure as the smaller side allows.
        auc = auc.model_copy(update={"lesions": min(boot.lesions(critical), boot.lesions(~critical))})
    return share_figures(answers) | {"risk_auc": auc.with_unseen_cases()}


def overall_figures(answers: Answers) -> Figures:
    """Return the main figures, `risk_ece`, and the sensitivity as the promise counts it, by lesion."""
    lesions = np.unique(answers.lesion[answers.critical])
    caught = ~np.isin(lesions, answers.lesion[answers.critical & answers.cleared])
    risk_ece = partial(metrics.ece, answers.risk, answers.critical)
    return main_figures(answers) | {
        "lesion_sensitivity": Bootstrap(lesions).share(caught),
        "risk_ece": answers.boot.weighted(risk_ece) if answers.has_risk else UNDEFINED,
    }


def by_group(answers: Answers, groups: Sequence[str]) -> dict[str, GroupFigures]:
    """Return the main figures of each group, from the name of each image's group."""
    found = {}
    for name in in_order(groups):
        members = answers.among(np.array([group == name for group in groups]))
        figures = main_figures(members)
        found[name] = GroupFigures(
            images=len(members.lesion),
            lesions=len(set(members.lesion)),
            metrics=figures,
            too_small=tuple(figure for figure, estimate in figures.items() if estimate.lesions < MIN_LESIONS),
        )
    return found


def npv_by_prevalence(sensitivity: Estimate, specificity: Estimate) -> Figures:
    """Return the NPV if each of `PREVALENCES` were the critical share of the images, with the classes' mix unchanged.

    The interval takes both figures' low ends together, and both high ends, so it errs on the wide side.
    """
    if sensitivity.value is None or specificity.value is None:
        return {}
    ends = np.array([[one.value, one.low, one.high] for one in (sensitivity, specificity)], float).T
    found = {}
    for share in PREVALENCES:
        value, low, high = (metrics.npv_at(share, *pair) for pair in ends)
        found[f"{share:g}"] = Estimate.of(value, low, high, sensitivity.n + specificity.n)
    return found
