"""Thresholds with finite-sample guarantees: OOD limits, conformal floors and the acceptance threshold."""

import math

import numpy as np
from scipy import stats

from edge_uq.arrays import Flags, Floats, Integers

MISCOVERAGE = 0.05
FEWEST_FOR_A_SET = 19
BOUND_LEVEL = 0.9
_LEAST_ACCEPTED_CONFIDENCE = 0.5
_RETAKE_FALSE_ALARMS = 0.005
# In a set without any clipping or glare, the first white pixel would otherwise be a fault.
_LEAST_QUALITY_LIMITS = (-np.inf, 0.02, 0.01, -np.inf)


def upper_limit(scores: Floats, false_alarms: float) -> float:
    """The score that a new familiar image passes with chance at most `false_alarms`.

    With too few scores for that rate it is the largest one, which flags more, never fewer.
    """
    rank = math.ceil((len(scores) + 1) * (1 - false_alarms) - 1e-9)
    return float(np.sort(scores)[min(rank, len(scores)) - 1])


def quality_limits(scores: Floats) -> Floats:
    """For (N, ...) of `quality.measure`: a tenth beyond what all but 0.5% of usable pictures stay within."""
    found = np.array([upper_limit(column, _RETAKE_FALSE_ALARMS) for column in scores.T[: len(_LEAST_QUALITY_LIMITS)]])
    return np.maximum(found + 0.1 * np.abs(found), _LEAST_QUALITY_LIMITS)


def set_floors(probabilities: Floats, labels: Integers, critical: Flags) -> Floats:
    """For each class, the probability that 95% of its own images reach: class-conditional conformal prediction.

    A critical class with too few images gets 0, which keeps it in every set. Another class falls back on the
    quantile of all non-critical images.
    """
    own = probabilities[np.arange(len(labels)), labels]
    floors = np.zeros(len(critical))
    for label, is_critical in enumerate(critical):
        scores = own[labels == label]
        if len(scores) < FEWEST_FOR_A_SET and not is_critical:
            scores = own[~critical[labels]]
        if len(scores) >= FEWEST_FOR_A_SET:
            floors[label] = -upper_limit(-scores, MISCOVERAGE)
    return floors


def error_bound(wrong: Integers, count: Integers) -> Floats:
    """The one-sided 90% Clopper-Pearson upper bound on an error rate."""
    return np.where(wrong < count, stats.beta.ppf(BOUND_LEVEL, wrong + 1, np.maximum(count - wrong, 1)), 1.0)


def least_confidence(confidence: Floats, right: Flags, max_error: float) -> float | None:
    """The lowest threshold, of at least one half, whose accepted images' error bound is within `max_error`."""
    order = np.argsort(-confidence)
    falling = confidence[order]
    within = error_bound(np.cumsum(~right[order]), np.arange(1, len(order) + 1)) <= max_error
    # A threshold takes in all images that tie with it, so only the last of a tie speaks for it.
    usable = within & (falling > np.r_[falling[1:], -1]) & (falling >= _LEAST_ACCEPTED_CONFIDENCE)
    return float(falling[usable][-1]) if usable.any() else None
