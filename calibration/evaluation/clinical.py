"""The clinician's figures: which images are cleared, against which show a critical class.

An image is cleared when it is accepted as a class that is not critical. That is the answer that sends a patient home.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from edge_uq.arrays import Flags, Floats
from edge_uq.calibration import metrics
from edge_uq.calibration.evaluation.bootstrap import UNDEFINED, Bootstrap, Estimate, Figures
from edge_uq.calibration.evaluation.groups import in_order
from edge_uq.calibration.evaluation.scoring import ScoredSets
from edge_uq.data.grouping import GroupedImage
from edge_uq.decision.thresholds import OperatingPoint, calibrated
from edge_uq.decision.verdict import THRESHOLD_REASONS, AcceptRule
from edge_uq.names import class_key
from edge_uq.predictor import Predictor
from edge_uq.result import Reason, Result, Verdict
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

    @classmethod
    def of(cls, predictor: Predictor, images: Sequence[GroupedImage], results: Sequence[Result]) -> "Answers":
        critical, truth = critical_classes(predictor), np.array([class_key(image.example.label) for image in images])
        return cls(
            critical,
            truth,
            np.array([image.group for image in images]),
            truth == np.array([class_key(result.label) for result in results]),
            np.array([result.verdict is Verdict.ACCEPT for result in results]),
            np.array([result.label in critical for result in results]),
            np.array([result.risk for result in results], float),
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

    def among(self, rows: Flags) -> "Answers":
        arrays = {name: value[rows] for name, value in vars(self).items() if name != "critical_classes"}
        return Answers(self.critical_classes, **arrays)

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


class Clearance(FrozenModel):
    """The numbers of images: cleared or not, against critical or not."""

    critical_cleared: int
    critical_not_cleared: int
    other_cleared: int
    other_not_cleared: int

    @classmethod
    def of(cls, answers: Answers) -> "Clearance":
        critical, cleared = answers.critical, answers.cleared
        return cls(
            critical_cleared=int((critical & cleared).sum()),
            critical_not_cleared=int((critical & ~cleared).sum()),
            other_cleared=int((~critical & cleared).sum()),
            other_not_cleared=int((~critical & ~cleared).sum()),
        )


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


def main_figures(answers: Answers, boot: Bootstrap) -> Figures:
    """Return the `MAIN_FIGURES`, and `cleared.CLASS` for each critical class."""
    return _share_figures(answers, boot) | {"risk_auc": _risk_auc(answers, boot)}


def overall_figures(answers: Answers, boot: Bootstrap, resamples: int) -> Figures:
    """Return the main figures, `risk_ece`, and the sensitivity as the promise counts it, by lesion."""
    critical, risk = answers.critical, answers.risk
    lesions = np.unique(answers.lesion[critical])
    caught = ~np.isin(lesions, answers.lesion[critical & answers.cleared])
    return main_figures(answers, boot) | {
        "lesion_sensitivity": Bootstrap(lesions, resamples).share(caught),
        "risk_ece": boot.weighted(lambda w: metrics.ece(risk, critical, w)) if answers.has_risk else UNDEFINED,
    }


def by_group(answers: Answers, groups: Sequence[str], resamples: int) -> dict[str, GroupFigures]:
    """Return the main figures of each group, from the name of each image's group."""
    found = {}
    for name in in_order(groups):
        own = answers.among(np.array([group == name for group in groups]))
        figures = main_figures(own, Bootstrap(own.lesion, resamples))
        found[name] = GroupFigures(
            images=len(own.lesion),
            lesions=len(set(own.lesion)),
            metrics=figures,
            too_small=tuple(figure for figure, estimate in figures.items() if estimate.lesions < MIN_LESIONS),
        )
    return found


def by_sensitivity(scored: ScoredSets, answers: Answers, boot: Bootstrap) -> dict[str, Figures]:
    """Return what a calibration with each stored `--sensitivity` would give here, the deployed one among them."""
    fitted, calibration = scored.fitted(), scored.predictor.decision_rule.calibration
    if not (fitted and calibration and calibration.policy.sensitivity and answers.critical_classes):
        return {}
    others = set(Reason) - THRESHOLD_REASONS
    results, classes = scored.known.results, scored.predictor.classes
    screened = {reason: np.array([reason in one.reasons for one in results]) for reason in others}
    probabilities = np.array([list(result.probabilities.values()) for result in results])
    labels = np.array([classes.index(result.label) for result in results])
    rule = AcceptRule.of(calibration, fitted, classes)
    _, barred = calibrated(scored.summary(scored.known, scored.method).mean, None, calibration, fitted, classes)

    def answers_at(point: OperatingPoint) -> Answers:
        return replace(answers, accepted=rule.at(point).apply(probabilities, screened, labels, barred).accepted)

    each = {point.sensitivity: answers_at(point) for point in fitted.alternatives}
    each[calibration.policy.sensitivity] = answers
    return {f"{rate:g}": _share_figures(each[rate], boot) for rate in sorted(each)}


def npv_by_prevalence(sensitivity: Estimate, specificity: Estimate) -> Figures:
    """Return the NPV if each of `PREVALENCES` were the critical share of the images, with the classes' mix unchanged.

    The interval takes both figures' low ends together, and both high ends, so it errs on the wide side.
    """
    if sensitivity.value is None or specificity.value is None:
        return {}
    ends = np.array([[one.value, one.low, one.high] for one in (sensitivity, specificity)], float).T
    return {
        f"{share:g}": Estimate.from_bounds(
            np.array([metrics.npv_at(share, *end) for end in ends]), sensitivity.n + specificity.n
        )
        for share in PREVALENCES
    }


def _share_figures(answers: Answers, boot: Bootstrap) -> Figures:
    return {name: boot.share(hits, among) for name, (hits, among) in answers.shares().items()}


def _risk_auc(answers: Answers, boot: Bootstrap) -> Estimate:
    if not answers.has_risk:
        return UNDEFINED
    critical = answers.critical
    found = boot.weighted(lambda weights: metrics.auroc(answers.risk, critical, weights))
    # It is only as sure as the smaller side allows.
    return found.model_copy(update={"lesions": min(map(boot.lesions, (critical, ~critical)))}).with_unseen_cases()
