"""From one method's mean probabilities to its scaling and its thresholds. `MethodFitter.fit` lists the steps."""

import decimal
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.calibration import conformal, metrics, risk_control
from edge_uq.calibration.fitting.maker import Inheritance
from edge_uq.calibration.fitting.scaling import Scaling, fit_scaling, held_out_rescaled
from edge_uq.decision import quality, thresholds, uncertainty
from edge_uq.decision.baseline import Baseline, levels
from edge_uq.decision.thresholds import Bin, MakerScaling, MethodCalibration, OperatingPoint, Policy, PromisedGroup
from edge_uq.decision.verdict import AcceptRule, Decisions, Reasons
from edge_uq.result import Verdict

SENSITIVITIES = (0.9, 0.95, 0.98, 0.99)
"""The thresholds for these are stored too, so that `evaluate` can show what each would give."""
# A bundle holds hundreds of calibrations as text, and no set of images settles more digits than these.
_DIGITS = 4


class MethodFitter:
    """Fits any number of methods on the same N images. `lesions` (N,) numbers their lesions, or their patients."""

    def __init__(
        self,
        labels: Integers,
        lesions: Integers,
        classes: Sequence[str],
        policy: Policy,
        site: Inheritance | None = None,
    ) -> None:
        self._labels, self._lesions, self._classes, self._policy = labels, lesions, classes, policy
        self._is_critical = policy.is_critical(classes)
        self._counted = risk_control.one_image_of_each(lesions)
        self._prevalence_offsets = prevalence_offsets(labels, self._is_critical, policy.prevalence)
        rates = sorted({policy.sensitivity, *SENSITIVITIES}) if policy.sensitivity and policy.critical else []
        self.groups = {
            rate: site.groups(rate)
            if site
            else risk_control.promised_groups(labels, lesions, classes, policy.critical, rate)
            for rate in rates
        }
        """For each sensitivity, the groups of critical lesions that it is promised for."""
        self.maker = None
        if site:
            self.maker = site.maker().model_copy(
                update={"prevalence_offsets": tuple(self._prevalence_offsets.tolist())}
            )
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
        # 1. Fit the scaling. Each image is then judged under a scaling that was fitted without its lesion.
        corrected = mean if correction is None else thresholds.rescale(mean, 1, correction)
        slope, offsets = self._latest = fit_scaling(corrected, self._labels, self._latest)
        unshifted = held_out_rescaled(corrected, self._labels, self._lesions, self._latest)
        barred: Flags = np.zeros(len(mean), bool)
        if maker and self.maker:
            makers = thresholds.rescale(mean, maker.slope, np.array(maker.offsets))
            unshifted = thresholds.joined(unshifted, makers, np.isin(self._classes, self.maker.kept))
            barred = np.asarray((makers >= thresholds.maker_limits(self.promised, maker, self._classes)).any(axis=1))
        else:
            offsets = offsets + self._prevalence_offsets
        probabilities = thresholds.rescale(unshifted, 1, self._prevalence_offsets)

        # 2. Fit the prediction sets.
        set_thresholds = conformal.conformal_thresholds(probabilities, self._labels, self._is_critical)
        set_thresholds = np.array([_rounded_down(threshold) for threshold in set_thresholds])
        rule = AcceptRule(self._is_critical, set_thresholds, rules_out=self._policy.rules_out)

        # 3. For each sensitivity, bound the share of critical lesions that are cleared; then, if asked, the error.
        rules = {
            rate: self._with_error_limit(replace(rule, risk_threshold=threshold), probabilities, screened, barred)
            for rate, threshold in self._risk_thresholds(probabilities).items()
        }
        chosen = rules.pop(self._policy.sensitivity or 0, None) or self._with_error_limit(
            rule, probabilities, screened, barred
        )

        # 4. Record what the rule does to these images.
        decisions = chosen.apply(probabilities, screened, barred=barred)
        confidence, right = unshifted.max(axis=1), unshifted.argmax(axis=1) == self._labels
        return MethodCalibration(
            slope=round(slope, _DIGITS),
            offsets=tuple(offsets.round(_DIGITS).tolist()),
            conformal_thresholds=tuple(set_thresholds.tolist()),
            accept_threshold=chosen.accept_threshold,
            risk_threshold=chosen.risk_threshold,
            alternatives=tuple(
                OperatingPoint(
                    sensitivity=rate, risk_threshold=one.risk_threshold or 0, accept_threshold=one.accept_threshold
                )
                for rate, one in rules.items()
            ),
            class_limits=() if self.maker else self._class_limits(probabilities),
            maker=maker,
            ood_thresholds=measure_thresholds,
            bins=tuple(map(_rounded_bin, metrics.reliability(confidence, right))),
            ece=round(metrics.ece(confidence, right), _DIGITS),
            accepted=int(decisions.accepted.sum()),
            accepted_wrong=int((decisions.accepted & (decisions.labels != self._labels)).sum()),
            baseline=self._baseline(mean, decisions),
        )

    @property
    def promised(self) -> list[PromisedGroup]:
        return self.groups.get(self._policy.sensitivity or 0, [])

    def lowest_risks(self, probabilities: Floats, classes: Sequence[str]) -> Floats:
        """Return, in rising order, each lesion's lowest risk among its images of these classes.

        An image that is labelled critical can never be cleared, and counts as infinite. The other conditions for
        `accept` only ever refer more, and were fitted on these images, so the bound does not lean on them.
        """
        members = np.isin(self._labels, [self._classes.index(name) for name in classes])
        own = probabilities[members]
        risk = np.where(self._is_critical[own.argmax(axis=1)], np.inf, thresholds.risk(own, self._is_critical))
        return risk_control.lowest_of_each(risk, self._lesions[members])

    def _risk_thresholds(self, probabilities: Floats) -> dict[float, float]:
        """Return each sensitivity's threshold: the lowest that any of its groups needs, or 0 if one is too small.

        Taking the lowest costs no confidence: the promise can fail only if the bound of the worst group does.
        """
        found, lowest = {}, risk_control.MAX_RISK
        # In rising order. A higher sensitivity pools more classes, but must not lose what a lower one gave a class.
        for rate, groups in self.groups.items():
            for group in groups:
                # Where the maker's lesions bear the promise, none of the site's few may be cleared either.
                risks = self.lowest_risks(probabilities, group.classes)
                if group.max_cleared is not None and risks.size:
                    lowest = min(lowest, float(risks[group.max_cleared]))
            found[rate] = lowest if all(group.max_cleared is not None for group in groups) else 0
        return found

    def _class_limits(self, probabilities: Floats) -> tuple[float | None, ...]:
        """Return the same bound as for the risk, on each class's own probability, where it has lesions enough."""
        limits: list[float | None] = [None] * len(self._classes)
        for group in self.promised:
            if len(group.classes) == 1 and group.max_cleared is not None:
                own = self._labels == (place := self._classes.index(group.classes[0]))
                lowest = risk_control.lowest_of_each(probabilities[own, place], self._lesions[own])
                limits[place] = _rounded_down(lowest[group.max_cleared])
        return tuple(limits)

    def _with_error_limit(
        self, rule: AcceptRule, probabilities: Floats, screened: Reasons, barred: Flags
    ) -> AcceptRule:
        """Return the rule with the lowest confidence threshold that is shown to keep the policy's error limit."""
        if self._policy.max_error is None:
            return rule
        loosest = replace(rule, accept_threshold=0)
        if rule.risk_threshold:
            # The lesion that set the risk threshold lies just outside it only because it did, so it counts as inside.
            loosest = replace(loosest, risk_threshold=float(np.nextafter(rule.risk_threshold, 1)))
        decisions = loosest.apply(probabilities, screened, barred=barred)
        eligible, right = decisions.accepted & self._counted, decisions.labels == self._labels
        threshold = risk_control.accept_threshold(
            decisions.confidence[eligible], right[eligible], self._policy.max_error
        )
        return replace(rule, accept_threshold=threshold)

    def _baseline(self, mean: Floats, decisions: Decisions) -> Baseline:
        reasons, accepted = decisions.reasons, decisions.accepted
        faults = [holds for reason, holds in reasons.items() if reason in quality.RETAKE_REASONS]
        retake = np.any([np.zeros_like(accepted), *faults], axis=0)
        fields: dict[str, Mapping[Any, Flags]] = {
            "verdict": {Verdict.ACCEPT: accepted, Verdict.REFER: ~accepted & ~retake, Verdict.RETAKE: retake},
            "reasons": reasons,
            "label": {name: decisions.labels == number for number, name in enumerate(self._classes)},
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


def _rounded_down(threshold: float) -> float:
    """Return a threshold with fewer digits. A lower one makes sets larger and clears fewer, so its promise holds."""
    return float(decimal.Context(_DIGITS, decimal.ROUND_FLOOR).create_decimal(threshold))


def _rounded_bin(exact: Bin) -> Bin:
    return exact.model_copy(update={name: round(value, _DIGITS) for name, value in exact if value is not None})


def prevalence_offsets(labels: Integers, is_critical: Flags, prevalence: float | None) -> Floats:
    """Return (classes,): Bayes' rule from these labels' critical share to `prevalence`, as offsets to the logits."""
    if prevalence is None:
        return np.zeros(len(is_critical))
    # Half an image on each side keeps the odds finite where one side has none.
    observed = (is_critical[labels].sum() + 0.5) / (len(labels) + 1)
    return is_critical * (special.logit(prevalence) - special.logit(observed))
