"""Thresholds with finite-sample guarantees: for OOD scores, image quality, prediction sets and `accept`."""

import math

import numpy as np
from scipy import stats

from edge_uq.arrays import Flags, Floats, Integers

MISCOVERAGE = 0.05
MIN_CONFORMAL_IMAGES = 19
BOUND_LEVEL = 0.9
_MIN_ACCEPTED_CONFIDENCE = 0.5
_RETAKE_FALSE_ALARMS = 0.005
# In a set without any clipping or glare, the first white pixel would otherwise be a fault.
_MIN_QUALITY_LIMITS = (-np.inf, 0.02, 0.01, -np.inf)


def upper_threshold(scores: Floats, false_alarms: float) -> float:
    """Return the score that a new in-distribution image passes with chance at most `false_alarms`.

    With too few scores for that rate it is the largest one, which flags more, never fewer.
    """
    rank = math.ceil((len(scores) + 1) * (1 - false_alarms) - 1e-9)
    return float(np.sort(scores)[min(rank, len(scores)) - 1])


def quality_thresholds(scores: Floats) -> Floats:
    """Return (faults,) from (N, ...) scores: a tenth beyond what all but 0.5% of usable pictures stay within."""
    found = np.array([upper_threshold(column, _RETAKE_FALSE_ALARMS) for column in scores.T[: len(_MIN_QUALITY_LIMITS)]])
    return np.maximum(found + 0.1 * np.abs(found), _MIN_QUALITY_LIMITS)


def conformal_thresholds(probabilities: Floats, labels: Integers, critical: Flags) -> Floats:
    """Return per-class conformal thresholds for 95% coverage: (classes,), from (N, classes) probabilities.

    A critical class with too few images gets 0, which keeps it in every set. Another class falls back on the
    quantile of all non-critical images.
    """
    own = probabilities[np.arange(len(labels)), labels]
    thresholds = np.zeros(len(critical))
    for label, is_critical in enumerate(critical):
        scores = own[labels == label]
        if len(scores) < MIN_CONFORMAL_IMAGES and not is_critical:
            scores = own[~critical[labels]]
        if len(scores) >= MIN_CONFORMAL_IMAGES:
            thresholds[label] = -upper_threshold(-scores, MISCOVERAGE)
    return thresholds


def error_bound(wrong: Integers, count: Integers) -> Floats:
    """Return the one-sided 90% Clopper-Pearson upper bound on an error rate."""
    return np.where(wrong < count, stats.beta.ppf(BOUND_LEVEL, wrong + 1, np.maximum(count - wrong, 1)), 1.0)


def accept_threshold(confidence: Floats, right: Flags, max_error: float) -> float | None:
    """Return the lowest threshold, of at least one half, whose accepted images' error bound is within `max_error`."""
    order = np.argsort(-confidence)
    falling = confidence[order]
    within = error_bound(np.cumsum(~right[order]), np.arange(1, len(order) + 1)) <= max_error
    # A threshold takes in all images that tie with it, so only the last of a tie speaks for it.
    usable = within & (falling > np.r_[falling[1:], -1]) & (falling >= _MIN_ACCEPTED_CONFIDENCE)
    return float(falling[usable][-1]) if usable.any() else None
