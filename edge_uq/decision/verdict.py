"""From samples to results. Calibration fits through `AcceptRule`, and inference obeys it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.decision import limits, quality, thresholds, uncertainty
from edge_uq.decision.correction import CORRECTION
from edge_uq.decision.limits import Limit, Scores
from edge_uq.decision.ood_scores import OOD_SCORES, Distances, uncertainty_scores
from edge_uq.decision.thresholds import Calibration, MethodCalibration, OperatingPoint
from edge_uq.result import CalibrationStatus, Reason, Result, Verdict
from edge_uq.sampling.methods import Method
from edge_uq.sampling.stopping import StoppingRule

Reasons = dict[Reason, Flags]
"""For each reason that was checked, (...): the images that it holds for."""
THRESHOLD_REASONS = frozenset({Reason.UNCERTAIN, Reason.CRITICAL_POSSIBLE, Reason.CRITICAL_LIKELY})
"""Those that `AcceptRule` finds from the probabilities."""


@dataclass(frozen=True)
class Decisions:
    """What the accept rule found for (...) images."""

    labels: Integers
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
    return limits.failures(limits.ood_limits(ood_thresholds), scores)


def picture_faults(
    quality_scores: Floats | None, stored: dict[str, float], scores: dict[str, Floats], disabled: Collection[Reason]
) -> Reasons:
    """Return the reasons of the checks that have `stored` thresholds and, from the network's `scores`, the learnt."""
    learnt = limits.learnt_limits(scores, disabled)
    if quality_scores is None:
        return limits.failures(learnt, scores)
    return limits.failures(limits.quality_limits(stored) + learnt, scores | quality.by_name(quality_scores))


def verdict_for(reasons: Collection[Reason]) -> Verdict:
    """Return the verdict that these reasons make. `retake` goes before `refer`."""
    if not reasons:
        return Verdict.ACCEPT
    return Verdict.REFER if quality.RETAKE_REASONS.isdisjoint(reasons) else Verdict.RETAKE


@dataclass(frozen=True)
class AcceptRule:
    """The thresholds of one method at one T, and what a policy does with them."""

    is_critical: Flags
    conformal_thresholds: Floats
    risk_threshold: float | None = None
    accept_threshold: float | None = None
    rules_out: bool = False

    @classmethod
    def of(cls, calibration: Calibration, fitted: MethodCalibration, classes: Sequence[str]) -> "AcceptRule":
        policy, sets = calibration.policy, np.array(fitted.conformal_thresholds)
        return cls(policy.is_critical(classes), sets, fitted.risk_threshold, fitted.accept_threshold, policy.rules_out)

    def at(self, point: OperatingPoint) -> "AcceptRule":
        """Return the rule for another sensitivity."""
        return replace(self, risk_threshold=point.risk_threshold, accept_threshold=point.accept_threshold)

    def limits(self) -> list[Limit]:
        if self.rules_out:
            return limits.rule_out_limits(self.risk_threshold)
        of_critical = {at: float(self.conformal_thresholds[at]) for at in np.flatnonzero(self.is_critical).tolist()}
        return limits.selective_limits(self.accept_threshold, self.risk_threshold, of_critical)

    def scores(self, probabilities: Floats, labels: Integers, barred: Flags | bool) -> dict[str, np.ndarray]:
        """Return what its `limits` read. `chance` and `is label` are (..., classes), and the others (...)."""
        return {
            "chance": probabilities,
            "is label": np.arange(len(self.is_critical)) == labels[..., None],
            "confidence": np.take_along_axis(probabilities, labels[..., None], axis=-1)[..., 0],
            "risk": thresholds.risk(probabilities, self.is_critical),
            "called critical": self.is_critical[labels],
            "barred": np.asarray(barred),
        }

    def apply(
        self, probabilities: Floats, screened: Reasons, labels: Integers | None = None, barred: Flags | bool = False
    ) -> Decisions:
        """Return the decisions on (..., classes) calibrated probabilities, whose likeliest classes are the `labels`.

        `screened` holds the reasons that do not depend on the probabilities, such as the OOD flags. A `barred`
        image is not cleared however low its risk.
        """
        labels = np.asarray(probabilities.argmax(axis=-1)) if labels is None else labels
        scores = self.scores(probabilities, labels, barred)
        sets = thresholds.prediction_sets(probabilities, labels, self.conformal_thresholds)
        reasons = screened | limits.failures(self.limits(), scores)
        return Decisions(labels, scores["confidence"], scores["risk"], sets, reasons)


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
        faults = limits.failures(self.picture_limits(distances), distances | quality.by_name(quality_scores))
        if calibration and self.max_calibrated_samples(method):
            fitted, status = method_calibration(calibration, method, count)
            probabilities, barred = thresholds.calibrated(
                mean, distances.get(CORRECTION), calibration, fitted, self.classes
            )
            screened = faults | {Reason.NEW_CAMERA: np.array(calibration.new_camera)} | ood
            leading = probabilities if calibration.calibrated_labels else mean
            rule = AcceptRule.of(calibration, fitted, self.classes)
            decisions = rule.apply(probabilities, screened, np.array(leading.argmax()), barred)
        else:
            status, reasons = CalibrationStatus.NONE, faults | ood | {Reason.UNCALIBRATED: np.array(True)}
            probabilities = leading = mean
            decisions = Decisions(np.array(mean.argmax()), mean.max(), np.array(np.nan), mean >= 0, reasons)
        holding = tuple(reason for reason, holds in decisions.reasons.items() if holds)
        numbers = {name: float(score) for name, score in scores.items() if name in OOD_SCORES}
        likeliest_first = np.argsort(-leading, kind="stable")
        return Result(
            path=None,
            label=self.classes[decisions.labels],
            confidence=float(decisions.confidence),
            probabilities=dict(zip(self.classes, probabilities.tolist(), strict=True)),
            raw_probabilities=dict(zip(self.classes, mean.tolist(), strict=True)),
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

    def balanced_probabilities(self, result: Result) -> Floats:
        """Return (classes,): the result's probabilities if all classes were equally common.

        Their likeliest class is the decision that scores best in balanced accuracy.
        """
        calibration = self.calibration
        if result.calibration is CalibrationStatus.NONE or not (calibration and calibration.calibrated_labels):
            return np.array(list(result.raw_probabilities.values()))
        weights = np.array(list(result.probabilities.values())) / calibration.class_shares(self.classes)
        return weights / weights.sum()

    def corrections(self, features: Floats) -> Floats | None:
        """Return any site's correction for (..., D) features."""
        return self.distances.correction(features) if self.distances and self.distances.correction else None

    def stopping_rule(self, method: Method) -> StoppingRule | None:
        """Return None where adaptive sampling was not calibrated."""
        return self.calibration.stopping if self.calibration and method in self.calibration.adaptive else None

    def max_calibrated_samples(self, method: Method) -> int:
        """Return the largest T that was calibrated, or 0."""
        return len(self.calibration.of_method(method)) if self.calibration else 0

    def picture_limits(self, scores: Scores) -> list[Limit]:
        """Return the rows of the measured checks, and of the learnt one's among the network's `scores`."""
        if self.calibration is None:
            return limits.quality_limits({})
        learnt = limits.learnt_limits(scores, self.calibration.policy.disabled_checks)
        return limits.quality_limits(self.calibration.quality_thresholds) + learnt

    def ood_thresholds(self, method: Method, samples: int | None) -> dict[str, float]:
        """Return the scores that set `ood`, each with its threshold. No `samples` means adaptive sampling."""
        if self.calibration is None:
            return {}
        measured = {}
        if self.max_calibrated_samples(method):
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
    by_samples = calibration.of_method(method)
    if method.is_sampled and samples > len(by_samples):
        return by_samples[-1], CalibrationStatus.OTHER_T
    return by_samples[samples - 1 if method.is_sampled else 0], status
