"""From one method's mean probabilities to its scaling and its thresholds."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.calibration import conformal, metrics, risk_control
from edge_uq.calibration.fitting.scaling import Scaling, fit_scaling, held_out_rescaled
from edge_uq.decision import quality, thresholds, uncertainty
from edge_uq.decision.baseline import Baseline, levels
from edge_uq.decision.thresholds import MethodCalibration, OperatingPoint, Policy
from edge_uq.decision.verdict import Decisions, Reasons, apply_accept_rule
from edge_uq.result import Verdict

SENSITIVITIES = (0.9, 0.95, 0.98, 0.99)
"""The thresholds for these are stored too, so that `evaluate` can show what each would give."""


class MethodFitter:
    """Fits any number of methods on the same N images. Without `lesions`, it fits as formats 1 and 2 did."""

    def __init__(self, labels: Integers, lesions: Integers | None, classes: Sequence[str], policy: Policy) -> None:
        self._labels, self._policy, self._is_critical = labels, policy, policy.is_critical(classes)
        self._classes = classes
        self._lesions = np.arange(len(labels)) if lesions is None else lesions
        self._search = risk_control.uncorrected_accept_threshold if lesions is None else risk_control.accept_threshold
        # The error limit counts one photograph of each lesion, chosen without a look at its answer.
        self._counted = np.isin(np.arange(len(labels)), np.unique(self._lesions, return_index=True)[1])
        self.promised = risk_control.promised_groups(labels, self._lesions, classes, policy)
        self._groups = {
            rate: [
                (np.isin(labels, [classes.index(name) for name in group.classes]), group.max_cleared)
                for group in risk_control.promised_groups(
                    labels, self._lesions, classes, policy.model_copy(update={"sensitivity": rate})
                )
            ]
            for rate in (sorted({policy.sensitivity, *SENSITIVITIES}) if policy.sensitivity and self.promised else ())
        }
        self._latest: Scaling | None = None

    def fit(self, mean: Floats, screened: Reasons, measure_thresholds: dict[str, float]) -> MethodCalibration:
        """Return the calibration for (N, classes) mean probabilities. `screened` is as for the accept rule."""
        labels, is_critical, predicted = self._labels, self._is_critical, mean.argmax(axis=1)
        slope, offsets = self._latest = fit_scaling(mean, labels, self._latest)
        rescaled, right = held_out_rescaled(mean, labels, self._lesions, self._latest), predicted == labels
        set_thresholds = conformal.conformal_thresholds(rescaled, labels, is_critical)
        decide = partial(apply_accept_rule, rescaled, predicted, screened, is_critical, set_thresholds)
        # The other conditions only ever refer more, and were fitted on these images, so the bound does not use them.
        clearable_risk = np.where(is_critical[predicted], np.inf, thresholds.risk(rescaled, is_critical))

        def accept_threshold(risk_threshold: float | None) -> float | None:
            # The lesion that set the risk threshold lies just outside it only because it did, so it counts as inside.
            loosest = decide(0, risk_threshold and float(np.nextafter(risk_threshold, 1)))
            eligible = loosest.accepted & self._counted
            return self._search(loosest.confidence[eligible], right[eligible], self._policy.max_error)

        points, ceiling = {}, risk_control.MAX_RISK
        for rate, groups in self._groups.items():
            # A higher sensitivity pools more classes, but must not lose what a lower one gives a class on its own.
            bounded = [(own, most) for own, most in groups if most is not None]
            found = [risk_control.risk_threshold(clearable_risk, own, self._lesions, most) for own, most in bounded]
            ceiling = min([ceiling, *found])
            risk = ceiling if len(bounded) == len(groups) else 0
            points[rate] = OperatingPoint(
                sensitivity=rate, risk_threshold=risk, accept_threshold=accept_threshold(risk)
            )
        chosen = points.pop(self._policy.sensitivity or 0, None)
        accept, max_risk = (
            (chosen.accept_threshold, chosen.risk_threshold) if chosen else (accept_threshold(None), None)
        )
        decisions = decide(accept, max_risk)
        return MethodCalibration(
            slope=slope,
            offsets=tuple(offsets.tolist()),
            conformal_thresholds=tuple(set_thresholds.tolist()),
            accept_threshold=accept,
            risk_threshold=max_risk,
            alternatives=tuple(points.values()),
            ood_thresholds=measure_thresholds,
            bins=metrics.reliability(decisions.confidence, right),
            ece=metrics.ece(decisions.confidence, right),
            accepted=int(decisions.accepted.sum()),
            accepted_wrong=int((decisions.accepted & ~right).sum()),
            baseline=self._baseline(mean, decisions),
        )

    def _baseline(self, mean: Floats, decisions: Decisions) -> Baseline:
        reasons, accepted, predicted = decisions.reasons, decisions.accepted, mean.argmax(axis=1)
        faults = [holds for reason, holds in reasons.items() if reason in quality.RETAKE_REASONS]
        retake = np.any([np.zeros_like(accepted), *faults], axis=0)
        fields: dict[str, Mapping[Any, Flags]] = {
            "verdict": {Verdict.ACCEPT: accepted, Verdict.REFER: ~accepted & ~retake, Verdict.RETAKE: retake},
            "reasons": reasons,
            "label": {name: predicted == number for number, name in enumerate(self._classes)},
        }
        entropy = uncertainty.predictive_entropy(mean[:, None])
        return Baseline(
            counts={
                field: {str(value): int(holds.sum()) for value, holds in values.items() if holds.any()}
                for field, values in fields.items()
            },
            scores={
                "confidence": levels(decisions.confidence),
                "risk": levels(decisions.risk),
                "entropy": levels(entropy),
            },
        )
