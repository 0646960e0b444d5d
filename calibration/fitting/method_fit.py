"""From one method's mean probabilities to its scaling and its thresholds. `MethodFitter.fit` lists the steps."""

import decimal
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from edge_uq.arrays import Flags, Floats
from edge_uq.calibration import conformal, metrics, risk_control
from edge_uq.calibration.fitting.promises import Promises
from edge_uq.calibration.fitting.scaling import Scaling, fit_scaling, held_out_rescaled
from edge_uq.decision import quality, thresholds, uncertainty
from edge_uq.decision.baseline import Baseline, levels
from edge_uq.decision.thresholds import Bin, MakerScaling, MethodCalibration, OperatingPoint
from edge_uq.decision.verdict import AcceptRule, Decisions, Reasons
from edge_uq.result import Verdict

# A bundle holds hundreds of calibrations as text, and no set of images settles more digits than these.
_DIGITS = 4


class MethodFitter:
    """Fits any number of methods on the same N images."""

    def __init__(self, promises: Promises) -> None:
        self._promises, self._labels, self._policy = promises, promises.labels, promises.policy
        self._counted = risk_control.one_image_of_each(promises.lesions)
        # Each search for a scaling starts from the one before, which is near.
        self._latest: Scaling | None = None

    def fit(
        self,
        mean: Floats,
        screened: Reasons,
        measure_thresholds: dict[str, float],
        correction: Floats | None = None,
        maker: MakerScaling | None = None,
    ) -> MethodCalibration:
        """Return the calibration for (N, classes) mean probabilities. `screened` is as for the accept rule.

        At a site, `correction` is (N, classes), each from a fit without its lesion, and `maker` is for this method.
        """
        promises, classes = self._promises, self._promises.classes
        (slope, offsets), scaled = self._scale(mean, correction)
        scaled, barred = thresholds.with_makers(scaled, mean, promises.maker, maker, promises.promised, classes)
        probabilities = thresholds.rescale(scaled, 1, promises.prevalence_offsets)
        if not maker:  # A site's prevalence applies only after the join, so `Maker` holds it.
            offsets = offsets + promises.prevalence_offsets

        rule, alternatives = self._accept_rules(probabilities, screened, barred)
        class_limits = [] if maker else promises.class_limits(probabilities)

        decisions = rule.apply(probabilities, screened, barred=barred)
        confidence, right = scaled.max(axis=1), scaled.argmax(axis=1) == self._labels
        return MethodCalibration(
            slope=round(slope, _DIGITS),
            offsets=tuple(offsets.round(_DIGITS).tolist()),
            conformal_thresholds=tuple(rule.conformal_thresholds.tolist()),
            accept_threshold=rule.accept_threshold,
            risk_threshold=rule.risk_threshold,
            alternatives=alternatives,
            class_limits=tuple(None if limit is None else _rounded_down(limit) for limit in class_limits),
            maker=maker,
            ood_thresholds=measure_thresholds,
            bins=tuple(map(_rounded_bin, metrics.reliability(confidence, right))),
            ece=round(metrics.ece(confidence, right), _DIGITS),
            accepted=int(decisions.accepted.sum()),
            accepted_wrong=int((decisions.accepted & (decisions.labels != self._labels)).sum()),
            baseline=self._baseline(mean, decisions),
        )

    def _scale(self, mean: Floats, correction: Floats | None) -> tuple[Scaling, Floats]:
        """Return the scaling, and each image's probabilities under one that was fitted without its lesion."""
        corrected = mean if correction is None else thresholds.rescale(mean, 1, correction)
        self._latest = fit_scaling(corrected, self._labels, self._latest)
        return self._latest, held_out_rescaled(corrected, self._labels, self._promises.lesions, self._latest)

    def _accept_rules(
        self, probabilities: Floats, screened: Reasons, barred: Flags
    ) -> tuple[AcceptRule, tuple[OperatingPoint, ...]]:
        """Return the policy's rule, and the thresholds for the other sensitivities.

        The prediction sets come first, then the bound on cleared critical lesions, and last any bound on the error.
        """
        is_critical = self._promises.is_critical
        exact = conformal.conformal_thresholds(probabilities, self._labels, is_critical)
        set_thresholds = np.array([_rounded_down(threshold) for threshold in exact])

        def rule_with(risk_threshold: float | None) -> AcceptRule:
            rule = AcceptRule(is_critical, set_thresholds, risk_threshold, rules_out=self._policy.rules_out)
            return replace(rule, accept_threshold=self._accept_threshold(rule, probabilities, screened, barred))

        by_sensitivity = self._promises.risk_thresholds(probabilities)
        alternatives = tuple(
            OperatingPoint(sensitivity=rate, risk_threshold=risk, accept_threshold=rule_with(risk).accept_threshold)
            for rate, risk in by_sensitivity.items()
            if rate != self._policy.sensitivity
        )
        return rule_with(by_sensitivity.get(self._policy.sensitivity or 0)), alternatives

    def _accept_threshold(
        self, rule: AcceptRule, probabilities: Floats, screened: Reasons, barred: Flags
    ) -> float | None:
        """Return the lowest confidence threshold that is shown to keep the policy's error limit under this rule."""
        if self._policy.max_error is None:
            return None
        loosest = replace(rule, accept_threshold=0)
        if rule.risk_threshold:
            # The lesion that set the risk threshold lies just outside it only because it did, so it counts as inside.
            loosest = replace(loosest, risk_threshold=float(np.nextafter(rule.risk_threshold, 1)))
        decisions = loosest.apply(probabilities, screened, barred=barred)
        eligible, right = decisions.accepted & self._counted, decisions.labels == self._labels
        return risk_control.accept_threshold(decisions.confidence[eligible], right[eligible], self._policy.max_error)

    def _baseline(self, mean: Floats, decisions: Decisions) -> Baseline:
        reasons, accepted = decisions.reasons, decisions.accepted
        faults = [holds for reason, holds in reasons.items() if reason in quality.RETAKE_REASONS]
        retake = np.any([np.zeros_like(accepted), *faults], axis=0)
        fields: dict[str, Mapping[Any, Flags]] = {
            "verdict": {Verdict.ACCEPT: accepted, Verdict.REFER: ~accepted & ~retake, Verdict.RETAKE: retake},
            "reasons": reasons,
            "label": {name: decisions.labels == number for number, name in enumerate(self._promises.classes)},
        }
        scores = {"confidence": decisions.confidence, "risk": decisions.risk, "entropy": uncertainty.entropy(mean)}
        return Baseline(
            counts={
                field: {str(value): int(holds.sum()) for value, holds in values.items() if holds.any()}
                for field, values in fields.items()
            },
            scores={name: levels(values) for name, values in scores.items()},
        )


def _rounded_down(threshold: float) -> float:
    """Return a threshold with fewer digits. A lower one makes sets larger and clears fewer, so its promise holds."""
    return float(decimal.Context(_DIGITS, decimal.ROUND_FLOOR).create_decimal(threshold))


def _rounded_bin(exact: Bin) -> Bin:
    return exact.model_copy(update={name: round(value, _DIGITS) for name, value in exact if value is not None})
