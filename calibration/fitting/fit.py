"""From held-out samples to a calibration for each method and T."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edge_uq.arrays import Floats
from edge_uq.calibration import conformal
from edge_uq.calibration.fitting.early_stopping import risk_rule
from edge_uq.calibration.fitting.measurement import CalibrationOutputs
from edge_uq.calibration.fitting.method_fit import MethodFitter
from edge_uq.calibration.fitting.parzen import parzen_threshold
from edge_uq.calibration.fitting.promises import Promises
from edge_uq.calibration.fitting.screening import Screening, distance_levels, fit_screening
from edge_uq.calibration.samples import Samples, running_means, summarise, thinned
from edge_uq.decision.correction import CORRECTION
from edge_uq.decision.ood_scores import OOD_SCORES
from edge_uq.decision.thresholds import Calibration, MakerScaling, MethodCalibration, Policy, calibrated, risk
from edge_uq.decision.verdict import deciding_thresholds, method_calibration, ood_reasons
from edge_uq.sampling.methods import MAX_T, Method
from edge_uq.sampling.stopping import StoppingRule

log = logging.getLogger(__name__)

Taken = int | StoppingRule
"""How many samples of each image count: T, or as many as a rule takes."""


@dataclass(frozen=True)
class UnlabelledSamples:
    """Unlabelled images from where the model is used, for Parzen-window thresholds."""

    samples: dict[Method, Samples]
    measure: str
    """The measure that will set `ood`, beside the distances."""


def fit_calibration(
    outputs: CalibrationOutputs,
    classes: Sequence[str],
    policy: Policy,
    field: UnlabelledSamples | None = None,
    earlier: Calibration | None = None,
    knows_lesions: bool = True,
) -> Calibration:
    """Return the calibration of every method at every T, and under the stopping rule.

    `earlier` is that of the bundle which is calibrated again.
    """
    inherited = earlier if earlier and earlier.by_method.keys() >= outputs.samples.keys() else None
    promises = Promises(outputs.labels, outputs.lesions, classes, policy, inherited, knows_lesions)
    fitter, correction = MethodFitter(promises), outputs.distances.get(CORRECTION)
    screening = fit_screening(outputs, policy, earlier)
    always_screened = screening.reasons(outputs)
    thinned_samples = {method: thinned(samples) for method, samples in outputs.samples.items()}

    def fit(method: Method, taken: Taken, mean: Floats) -> MethodCalibration:
        measures = _measure_thresholds(thinned_samples[method], method, taken, field)
        screened = always_screened
        if field:
            deciding = deciding_thresholds({}, measures, field.measure)
            screened = screened | ood_reasons(summarise(outputs.samples[method], taken, correction).scores, deciding)
        maker = _maker_scaling(inherited, method, taken) if inherited else None
        return fitter.fit(mean, screened, measures, correction, maker)

    def fit_each_count(method: Method, samples: Samples) -> tuple[MethodCalibration, ...]:
        wanted = nested_counts(method, samples)
        return tuple(fit(method, T, mean) for T, mean in enumerate(running_means(samples), 1) if T in wanted)

    calibration = Calibration(
        class_counts=tuple(np.bincount(outputs.labels, minlength=len(classes)).tolist()),
        by_method={method: fit_each_count(method, samples) for method, samples in outputs.samples.items()},
        lesions=len(np.unique(outputs.lesions)) if knows_lesions else None,
        promised=tuple(promises.promised),
        maker=promises.maker,
        **_label_free_fields(outputs, screening, policy, field),
    )
    # Dropout's samples share one backbone pass, so stopping early would save nothing.
    if not (viewed := [method for method in outputs.samples if method.varies_views]):
        return calibration
    rule = _stopping_rule(outputs, viewed, calibration, classes)
    adaptive = {
        method: fit(method, rule, summarise(outputs.samples[method], rule, correction).mean) for method in viewed
    }
    return calibration.model_copy(update={"stopping": rule, "adaptive": adaptive})


def refit_without_labels(
    earlier: Calibration, outputs: CalibrationOutputs, policy: Policy, field: UnlabelledSamples | None
) -> Calibration:
    """Return the earlier calibration with the thresholds of the checks and the OOD scores fitted to a new camera."""

    def refit(fitted: MethodCalibration, samples: Floats, method: Method, taken: Taken) -> MethodCalibration:
        measures = _measure_thresholds(samples, method, taken, field)
        return fitted.model_copy(update={"ood_thresholds": measures, "baseline": None})

    by_method, adaptive = {}, {}
    for method, each_count in earlier.by_method.items():
        samples = thinned(outputs.samples[method])
        pairs = zip(each_count, nested_counts(method, samples), strict=False)
        by_method[method] = tuple(refit(fitted, samples, method, T) for fitted, T in pairs)
        if earlier.stopping and method in earlier.adaptive:
            adaptive[method] = refit(earlier.adaptive[method], samples, method, earlier.stopping)
    fields = _label_free_fields(outputs, fit_screening(outputs, policy, earlier), policy, field)
    return earlier.model_copy(update=fields | {"by_method": by_method, "adaptive": adaptive, "new_camera": True})


def _label_free_fields(
    outputs: CalibrationOutputs, screening: Screening, policy: Policy, field: UnlabelledSamples | None
) -> dict[str, Any]:
    return {
        "policy": policy,
        "quality_thresholds": screening.quality_thresholds,
        "distance_thresholds": screening.distance_thresholds,
        "distance_levels": distance_levels(outputs),
        "distance_images": len(outputs.labels),
        "ood_measure": field.measure if field else None,
    }


def _stopping_rule(
    outputs: CalibrationOutputs, viewed: list[Method], calibration: Calibration, classes: Sequence[str]
) -> StoppingRule:
    """Return a rule that settles the side of the risk threshold, where that alone decides, or else the class."""
    networks = outputs.samples[Method.SINGLE].shape[1] if Method.SINGLE in outputs.samples else 1
    rule = StoppingRule.up_to(min(outputs.samples[method].shape[1] for method in viewed), networks)
    pilot, policy = at_last_checkpoint(calibration.by_method[viewed[0]], rule), calibration.policy
    if not (policy.rules_out and pilot.risk_threshold):
        return rule
    samples, correction = outputs.samples[viewed[0]][:, : rule.checkpoints[-1]], outputs.distances.get(CORRECTION)
    probabilities, _ = calibrated(samples.mean(axis=1), correction, calibration, pilot, classes)
    is_critical = policy.is_critical(classes)
    low_risk = risk(probabilities, is_critical) < pilot.risk_threshold
    return risk_rule(samples, networks, pilot, is_critical, float(low_risk.mean()), correction)


def _maker_scaling(earlier: Calibration, method: Method, taken: Taken) -> MakerScaling:
    """Return the first maker's scaling and limits for this method, at this T or adaptive."""
    T = taken if isinstance(taken, int) else None
    if T is None and method not in earlier.adaptive:
        T = MAX_T
    fitted, _ = method_calibration(earlier, method, T)
    return fitted.maker or MakerScaling(slope=fitted.slope, offsets=fitted.offsets, class_limits=fitted.class_limits)


def at_last_checkpoint(by_samples: Sequence[MethodCalibration], rule: StoppingRule) -> MethodCalibration:
    return by_samples[rule.checkpoints[-1] - 1]


def nested_counts(method: Method, samples: Samples) -> range:
    """Return each T to calibrate. Samples nest, so one pass at the largest T calibrates every smaller one."""
    return range(1 if method.is_sampled else samples.shape[1], samples.shape[1] + 1)


def _measure_thresholds(
    samples: Floats, method: Method, taken: Taken, field: UnlabelledSamples | None
) -> dict[str, float]:
    """Return the thresholds of the uncertainty measures."""
    scores = summarise(samples, taken).scores
    found = {name: conformal.upper_threshold(values, OOD_SCORES[name].false_alarms) for name, values in scores.items()}
    if field:
        in_field = summarise(field.samples[method], taken).scores
        crossings = {name: parzen_threshold(scores[name], in_field[name]) for name in scores}
        found |= {name: crossing for name, crossing in crossings.items() if crossing is not None}
        if taken == field.samples[method].shape[1] > 1 and crossings[field.measure] is None:
            log.warning("%s: the densities of %s do not cross; its 5%% threshold stays", method, field.measure)
    return found
