"""From samples to results. `apply_accept_rule` is the one rule: calibration fits through it, and inference obeys it."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.decision import quality, thresholds, uncertainty
from edge_uq.decision.ood_scores import OOD_SCORES, Distances, uncertainty_scores
from edge_uq.decision.thresholds import Calibration, MethodCalibration
from edge_uq.result import CalibrationStatus, Reason, Result, Verdict
from edge_uq.sampling.methods import Method
from edge_uq.sampling.stopping import StoppingRule

Reasons = dict[Reason, Flags]
"""For each reason that was checked, (...): the images that it holds for."""


@dataclass(frozen=True)
class Decisions:
    """What the accept rule found for (...) images."""

    confidence: Floats
    risk: Floats
    prediction_sets: Flags
    """(..., classes)"""
    reasons: Reasons

    @property
    def accepted(self) -> Flags:
        """(...): an image is accepted when no reason holds for it."""
        return ~np.any(list(self.reasons.values()), axis=0)


def ood_reasons(scores: dict[str, Floats], ood_thresholds: dict[str, float]) -> Reasons:
    """Return the reasons of the scores that have a threshold. A NaN counts as out of distribution."""
    reasons: Reasons = {}
    for name, threshold in ood_thresholds.items():
        reason = OOD_SCORES[name].reason
        reasons[reason] = ~(scores[name] <= threshold) | reasons.get(reason, False)
    return reasons


def verdict_for(reasons: Collection[Reason]) -> Verdict:
    """Return the verdict that these reasons make. `retake` goes before `refer`."""
    if not reasons:
        return Verdict.ACCEPT
    return Verdict.REFER if quality.RETAKE_REASONS.isdisjoint(reasons) else Verdict.RETAKE


def apply_accept_rule(
    rescaled: Floats,
    labels: Integers,
    screened: Reasons,
    is_critical: Flags,
    conformal_thresholds: Floats,
    accept_threshold: float | None,
    risk_threshold: float | None,
) -> Decisions:
    """Return the decisions on (...) predicted `labels`, given their (..., classes) calibrated probabilities.

    `screened` holds the reasons that do not depend on the probabilities, such as the OOD flags.
    """
    confidence, risk = thresholds.confidence(rescaled, labels), thresholds.risk(rescaled, is_critical)
    within_promise = is_critical[labels] | (risk < (np.inf if risk_threshold is None else risk_threshold))
    sets = thresholds.prediction_sets(rescaled, labels, conformal_thresholds)
    reasons = {
        Reason.UNCERTAIN: ~(confidence >= (np.inf if accept_threshold is None else accept_threshold)),
        Reason.CRITICAL_POSSIBLE: thresholds.other_critical(sets, labels, is_critical) | ~within_promise,
    }
    return Decisions(confidence, risk, sets, screened | reasons)


@dataclass(frozen=True)
class DecisionRule:
    """A bundle's calibration on one back end, ready to turn an image's samples into its result."""

    model: str
    backend: str
    classes: tuple[str, ...]
    calibration: Calibration | None
    distances: Distances | None

    def distance_scores(self, features: Floats, statistics: Floats) -> list[dict[str, Floats]]:
        """Return each image's distances, from (N, D) features and (N, K) statistics.

        Several images at once share one reading of the matrices, which is most of the time that it takes.
        """
        found = self.distances.scores(features, statistics) if self.distances else {}
        return [{name: values[image] for name, values in found.items()} for image in range(len(features))]

    def result(
        self,
        method: Method,
        samples: Floats,
        distances: dict[str, Floats],
        quality_scores: Floats,
        adaptive: bool = False,
    ) -> Result:
        """Return one image's result, from its finite (T, classes) samples, its distances and its quality scores.

        `adaptive` says that the calibration's stopping rule chose T.
        """
        calibration, count = self.calibration, None if adaptive else len(samples)
        samples = samples.astype(np.float64)
        mean = samples.mean(axis=0)
        scores = uncertainty_scores(samples) | distances
        ood = ood_reasons(scores, self.ood_thresholds(method, count))
        faults = quality.faults(quality_scores, calibration.quality_thresholds if calibration else {})
        if calibration and method.calibration_key in calibration.by_method:
            fitted, status = method_calibration(calibration, method, count)
            decisions = apply_accept_rule(
                thresholds.rescale(mean, fitted.slope, np.array(fitted.offsets)),
                np.array(mean.argmax()),
                faults | {Reason.NEW_CAMERA: np.array(calibration.new_camera)} | ood,
                calibration.policy.is_critical(self.classes),
                np.array(fitted.conformal_thresholds),
                fitted.accept_threshold,
                fitted.risk_threshold,
            )
        else:
            status, reasons = CalibrationStatus.NONE, faults | ood | {Reason.UNCALIBRATED: np.array(True)}
            decisions = Decisions(mean.max(), np.array(np.nan), np.ones(len(mean), bool), reasons)
        holding = tuple(reason for reason, holds in decisions.reasons.items() if holds)
        numbers = {name: float(score) for name, score in scores.items()}
        likeliest_first = np.argsort(-mean, kind="stable")
        return Result(
            path=None,
            label=self.classes[mean.argmax()],
            confidence=float(decisions.confidence),
            probabilities=dict(zip(self.classes, mean.tolist(), strict=True)),
            entropy=numbers["entropy"],
            variance=numbers.get("variance"),
            bhattacharyya=numbers.get("bhattacharyya"),
            mutual_information=float(uncertainty.mutual_information(samples)) if len(samples) > 1 else None,
            ood=any(ood.values()),
            ood_scores=numbers,
            prediction_set=tuple(self.classes[i] for i in likeliest_first if decisions.prediction_sets[i]),
            verdict=verdict_for(holding),
            reasons=holding,
            samples=len(samples),
            method=method,
            model=self.model,
            backend=self.backend,
            calibration=status,
            risk=None if status is CalibrationStatus.NONE else float(decisions.risk),
        )

    def stopping_rule(self, method: Method) -> StoppingRule | None:
        """Return None where adaptive sampling was not calibrated."""
        return self.calibration.stopping if self.calibration and method in self.calibration.adaptive else None

    def max_calibrated_samples(self, method: Method) -> int:
        """Return the largest T that was calibrated, or 0."""
        return len(self.calibration.by_method.get(method.calibration_key, ())) if self.calibration else 0

    def ood_thresholds(self, method: Method, samples: int | None) -> dict[str, float]:
        """Return the scores that set `ood`, each with its threshold. No `samples` means adaptive sampling."""
        if self.calibration is None:
            return {}
        measured = {}
        if method.calibration_key in self.calibration.by_method:
            measured = method_calibration(self.calibration, method, samples)[0].ood_thresholds
        return deciding_thresholds(self.calibration.distance_thresholds, measured, self.calibration.ood_measure)


def deciding_thresholds(
    distances: dict[str, float], measures: dict[str, float], chosen_measure: str | None
) -> dict[str, float]:
    """Return the thresholds that set `ood`: every distance's, and that of a chosen uncertainty measure."""
    return dict(sorted(distances.items())) | {name: value for name, value in measures.items() if name == chosen_measure}


def method_calibration(
    calibration: Calibration, method: Method, samples: int | None
) -> tuple[MethodCalibration, CalibrationStatus]:
    """Return the calibration of this method at this T or, above the largest that was measured, at the largest.

    No `samples` means adaptive sampling.
    """
    inherited = calibration.inherited or calibration.new_camera
    status = CalibrationStatus.INHERITED if inherited else CalibrationStatus.MEASURED
    if samples is None:
        return calibration.adaptive[method], status
    by_samples = calibration.by_method[method.calibration_key]
    if method.is_sampled and samples > len(by_samples):
        return by_samples[-1], CalibrationStatus.OTHER_T
    return by_samples[samples - 1 if method.is_sampled else 0], status
