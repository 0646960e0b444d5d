"""From held-out samples to a calibration for each method and T."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.calibration import conformal, metrics
from edge_uq.calibration.fitting.measurement import CalibrationOutputs
from edge_uq.calibration.fitting.parzen import parzen_threshold
from edge_uq.calibration.fitting.scaling import fit_scaling, held_out_rescaled
from edge_uq.calibration.outputs import Summary, summarise
from edge_uq.decision import quality
from edge_uq.decision.ood_scores import OOD_SCORES
from edge_uq.decision.thresholds import Calibration, MethodCalibration, Policy
from edge_uq.decision.verdict import Reasons, apply_accept_rule, deciding_thresholds, ood_reasons
from edge_uq.progress import format_names
from edge_uq.result import Reason
from edge_uq.sampling.methods import Method
from edge_uq.sampling.stopping import StoppingRule

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UnlabelledSamples:
    """Unlabelled images from where the model is used, for Parzen-window thresholds."""

    samples: dict[Method, Floats]
    measure: str
    """The measure that will set `ood`, beside the distances."""


def fit_calibration(
    held: CalibrationOutputs, classes: Sequence[str], policy: Policy, field: UnlabelledSamples | None = None
) -> Calibration:
    distance_thresholds = ood_thresholds(held.distances)
    critical = policy.is_critical(classes)

    def fit(method: Method, taken: int | StoppingRule) -> MethodCalibration:
        summary = summarise(held.samples[method], taken)
        measures = measure_thresholds(summary, method, taken, field)
        deciding = deciding_thresholds(distance_thresholds, measures, field.measure if field else None)
        screened = ood_reasons(held.distances | summary.scores, deciding)
        return _fit_method(summary.mean, held.labels, screened, critical, policy.max_error, measures)

    # Dropout's samples share one backbone pass, so stopping early would save nothing.
    viewed = {method: samples.shape[1] for method, samples in held.samples.items() if method.varies_views}
    networks = held.samples[Method.SINGLE].shape[1] if Method.SINGLE in held.samples else 1
    rule = StoppingRule.up_to(min(viewed.values()), networks) if viewed else None
    calibration = Calibration(
        policy=policy,
        class_counts=tuple(np.bincount(held.labels, minlength=len(classes)).tolist()),
        distance_thresholds=distance_thresholds,
        ood_measure=field.measure if field else None,
        by_method={
            method: tuple(fit(method, count) for count in nested_counts(method, samples))
            for method, samples in held.samples.items()
        },
        quality_thresholds=named_quality_thresholds(held.quality_thresholds),
        stopping=rule,
        adaptive={method: fit(method, rule) for method in viewed if rule},
    )
    _warn_of_too_few_images(calibration, classes)
    _warn_if_it_guesses(held, classes)
    return calibration


def ood_thresholds(scores: dict[str, Floats]) -> dict[str, float]:
    return {name: conformal.upper_threshold(values, OOD_SCORES[name].false_alarms) for name, values in scores.items()}


def named_quality_thresholds(found: Floats | None) -> dict[Reason, float]:
    return {} if found is None else dict(zip(quality.FAULTS, found.tolist(), strict=True))


def nested_counts(method: Method, samples: Floats) -> range:
    """Return each T to calibrate. Samples nest, so one pass at the largest T calibrates every smaller one."""
    return range(1 if method.is_sampled else samples.shape[1], samples.shape[1] + 1)


def measure_thresholds(
    summary: Summary, method: Method, taken: int | StoppingRule, field: UnlabelledSamples | None
) -> dict[str, float]:
    """Return the thresholds of the uncertainty measures."""
    scores = summary.scores
    found = ood_thresholds(scores)
    if field:
        in_field = summarise(field.samples[method], taken).scores
        crossings = {name: parzen_threshold(scores[name], in_field[name]) for name in scores}
        found |= {name: crossing for name, crossing in crossings.items() if crossing is not None}
        if taken == field.samples[method].shape[1] > 1 and crossings[field.measure] is None:
            log.warning("%s: the densities of %s do not cross; its 5%% threshold stays", method, field.measure)
    return found


def _fit_method(
    mean: Floats, labels: Integers, screened: Reasons, is_critical: Flags, max_error: float, measures: dict[str, float]
) -> MethodCalibration:
    slope, offsets = fit_scaling(mean, labels)
    predicted, rescaled = mean.argmax(axis=1), held_out_rescaled(mean, labels)
    set_thresholds = conformal.conformal_thresholds(rescaled, labels, is_critical)
    decide = partial(apply_accept_rule, rescaled, predicted, screened, is_critical, set_thresholds)
    loosest, right = decide(0), predicted == labels
    confidence = loosest.confidence
    threshold = conformal.accept_threshold(confidence[loosest.accepted], right[loosest.accepted], max_error)
    accepted = decide(threshold).accepted
    return MethodCalibration(
        slope=slope,
        offsets=tuple(offsets.tolist()),
        conformal_thresholds=tuple(set_thresholds.tolist()),
        accept_threshold=threshold,
        ood_thresholds=measures,
        bins=metrics.reliability(confidence, right),
        ece=metrics.ece(confidence, right),
        accepted=int(accepted.sum()),
        accepted_wrong=int((accepted & ~right).sum()),
    )


def _warn_of_too_few_images(calibration: Calibration, classes: Sequence[str]) -> None:
    counts = dict(zip(classes, calibration.class_counts, strict=True))
    if few := [
        f"{name} ({counts[name]})"
        for name in calibration.policy.critical
        if counts[name] < conformal.MIN_CONFORMAL_IMAGES
    ]:
        log.warning(
            "critical classes with under %d calibration images stay in every prediction set, "
            "so no other label is accepted: %s",
            conformal.MIN_CONFORMAL_IMAGES,
            format_names(few, 20),
        )
    if never := [method for method, fitted in calibration.by_method.items() if fitted[-1].accept_threshold is None]:
        log.warning(
            "%s: every image will be referred; no threshold shows an error within %g on %d calibration images",
            format_names(never),
            calibration.policy.max_error,
            sum(counts.values()),
        )


def _warn_if_it_guesses(held: CalibrationOutputs, classes: Sequence[str]) -> None:
    present = len(np.unique(held.labels))
    for samples in list(held.samples.values())[:1]:
        score = metrics.balanced_accuracy(samples.mean(axis=1).argmax(axis=1) == held.labels, held.labels)
        if present > 1 and score < 1 / present + 0.05:
            log.warning(
                "its balanced accuracy on the calibration images is %.2f, no better than guessing; "
                "check the preprocessing, and that its outputs are in the order %s",
                score,
                format_names(classes, 20),
            )
