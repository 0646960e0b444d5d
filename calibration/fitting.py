"""From held-out samples to a calibration for each method and T."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_uq import quality, thresholds
from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.calibration import limits, metrics
from edge_uq.calibration.confidence import fit_scaling, held_out_rescaled
from edge_uq.calibration.parzen import parzen_threshold
from edge_uq.calibration.summaries import Summary, summarise
from edge_uq.methods import Method
from edge_uq.progress import some
from edge_uq.result import Reason
from edge_uq.stopping import StoppingRule
from edge_uq.thresholds import Calibration, Policy, Procedure

log = logging.getLogger(__name__)

FALSE_ALARMS = {"lesion": 0.04, "image": 0.01, "entropy": 0.05, "variance": 0.05, "bhattacharyya": 0.05}


@dataclass(frozen=True)
class HeldOut:
    """All that a calibration needs from N images that shaped neither the weights nor the distances."""

    samples: dict[Method, Floats]
    """For each method, (N, T, classes)."""
    labels: Integers
    distances: dict[str, Floats]
    quality_limits: Floats | None = None
    """For each of `quality.FAULTS`."""


@dataclass(frozen=True)
class Field:
    """Unlabelled images from where the model is used, for Parzen-window thresholds."""

    samples: dict[Method, Floats]
    measure: str
    """The measure that will set `ood`, beside the distances."""


def fit_calibration(held: HeldOut, classes: Sequence[str], policy: Policy, field: Field | None = None) -> Calibration:
    distance_limits = ood_limits(held.distances)
    far = np.any([held.distances[name] > limit for name, limit in distance_limits.items()], axis=0)
    critical = np.isin(classes, policy.critical)

    def fit(method: Method, taken: int | StoppingRule) -> Procedure:
        summary = summarise(held.samples[method], taken)
        spread = spread_limits(summary, method, taken, field)
        unfamiliar = far
        if field and field.measure in spread:
            unfamiliar = far | (summary.scores[field.measure] > spread[field.measure])
        return _fit_procedure(summary.mean, held.labels, unfamiliar, critical, policy.max_error, spread)

    # Dropout's samples share one backbone pass, so stopping early would save nothing.
    viewed = {method: samples.shape[1] for method, samples in held.samples.items() if method.varies_views}
    networks = held.samples[Method.SINGLE].shape[1] if Method.SINGLE in held.samples else 1
    rule = StoppingRule.up_to(min(viewed.values()), networks) if viewed else None
    calibration = Calibration(
        policy=policy,
        class_counts=tuple(np.bincount(held.labels, minlength=len(classes)).tolist()),
        distance_limits=distance_limits,
        ood_measure=field.measure if field else None,
        procedures={
            method: tuple(fit(method, count) for count in nested_counts(method, samples))
            for method, samples in held.samples.items()
        },
        quality_limits=named_quality_limits(held.quality_limits),
        stopping=rule,
        adaptive={method: fit(method, rule) for method in viewed if rule},
    )
    _say_what_limits_it(calibration, classes)
    _say_if_it_guesses(held, classes)
    return calibration


def ood_limits(scores: dict[str, Floats]) -> dict[str, float]:
    return {name: limits.upper_limit(values, FALSE_ALARMS[name]) for name, values in scores.items()}


def named_quality_limits(found: Floats | None) -> dict[Reason, float]:
    return {} if found is None else dict(zip(quality.FAULTS, found.tolist(), strict=True))


def nested_counts(method: Method, samples: Floats) -> range:
    """Samples nest, so one pass at the largest T calibrates every smaller one."""
    return range(1 if method.is_sampled else samples.shape[1], samples.shape[1] + 1)


def spread_limits(summary: Summary, method: Method, taken: int | StoppingRule, field: Field | None) -> dict[str, float]:
    """The limits of the paper's measures."""
    scores = summary.scores
    found = ood_limits(scores)
    if field:
        in_field = summarise(field.samples[method], taken).scores
        crossings = {name: parzen_threshold(scores[name], in_field[name]) for name in scores}
        found |= {name: crossing for name, crossing in crossings.items() if crossing is not None}
        if taken == field.samples[method].shape[1] > 1 and crossings[field.measure] is None:
            log.warning("%s: the densities of %s do not cross; its 5%% limit stays", method, field.measure)
    return found


def _fit_procedure(
    mean: Floats,
    labels: Integers,
    unfamiliar: Flags,
    critical: Flags,
    max_error: float,
    spread: dict[str, float],
) -> Procedure:
    slope, offsets = fit_scaling(mean, labels)
    predicted, rescaled = mean.argmax(axis=1), held_out_rescaled(mean, labels)
    floors = limits.set_floors(rescaled, labels, critical)
    confidence, right = thresholds.confidence(rescaled, predicted), predicted == labels
    sets = thresholds.prediction_sets(rescaled, predicted, floors)
    eligible = ~unfamiliar & ~thresholds.other_critical(sets, predicted, critical)
    least = limits.least_confidence(confidence[eligible], right[eligible], max_error)
    accepted = eligible & (confidence >= (np.inf if least is None else least))
    return Procedure(
        slope=slope,
        offsets=tuple(offsets.tolist()),
        set_floors=tuple(floors.tolist()),
        least_confidence=least,
        ood_limits=spread,
        bins=metrics.reliability(confidence, right),
        ece=metrics.ece(confidence, right),
        accepted=int(accepted.sum()),
        accepted_wrong=int((accepted & ~right).sum()),
    )


def _say_what_limits_it(calibration: Calibration, classes: Sequence[str]) -> None:
    counts = dict(zip(classes, calibration.class_counts, strict=True))
    if few := [
        f"{name} ({counts[name]})" for name in calibration.policy.critical if counts[name] < limits.FEWEST_FOR_A_SET
    ]:
        log.warning(
            "critical classes with under %d calibration images stay in every prediction set, "
            "so no other label is accepted: %s",
            limits.FEWEST_FOR_A_SET,
            some(few, 20),
        )
    if never := [method for method, fitted in calibration.procedures.items() if fitted[-1].least_confidence is None]:
        log.warning(
            "%s: every image will be referred; no threshold shows an error within %g on %d calibration images",
            some(never),
            calibration.policy.max_error,
            sum(counts.values()),
        )


def _say_if_it_guesses(held: HeldOut, classes: Sequence[str]) -> None:
    present = len(np.unique(held.labels))
    for samples in list(held.samples.values())[:1]:
        score = metrics.balanced_accuracy(samples.mean(axis=1).argmax(axis=1) == held.labels, held.labels)
        if present > 1 and score < 1 / present + 0.05:
            log.warning(
                "its balanced accuracy on the calibration images is %.2f, no better than guessing; "
                "check the preprocessing, and that its outputs are in the order %s",
                score,
                some(classes, 20),
            )
