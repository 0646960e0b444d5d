"""Thresholds from conformal quantiles: for OOD scores, image quality and prediction sets."""

import math

import numpy as np

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.decision import quality

MISCOVERAGE = 0.05
MIN_CONFORMAL_IMAGES = 19


def upper_threshold(scores: Floats, false_alarms: float) -> float:
    """Return the score that a new in-distribution image passes with chance at most `false_alarms`.

    With too few scores for that rate it is the largest one, which flags more, never fewer.
    """
    rank = math.ceil((len(scores) + 1) * (1 - false_alarms) - 1e-9)
    return float(np.sort(scores)[min(rank, len(scores)) - 1])


def outliers(scores: Floats, floor: float = -math.inf, reach: float = 8) -> Flags:
    """Return (N,): those above `floor`, and above the upper quartile by `reach` times its distance from the median."""
    if len(scores) < MIN_CONFORMAL_IMAGES:  # The quartiles of so few say nothing of what is usual.
        return np.zeros(len(scores), bool)
    median, quartile = np.quantile(scores, [0.5, 0.75])
    return scores > max(quartile + reach * (quartile - median), floor)


def robust_threshold(scores: Floats, false_alarms: float) -> float:
    """Return `upper_threshold` of the scores that are no outliers, so that a few bad pictures cannot raise it."""
    return upper_threshold(scores[~outliers(scores)], false_alarms)


def quality_thresholds(scores: Floats) -> Floats:
    """Return a threshold for each of `quality.CHECKS`, from (N, ...) scores. An outlier in one check sets none."""
    checks = list(zip(scores.T, quality.CHECKS.values(), strict=False))
    bad = np.any([outliers(column, check.never_outlier, reach=4) for column, check in checks], axis=0)
    found = []
    for column, check in checks:
        start = upper_threshold(column if bad.all() else column[~bad], check.false_alarms)
        found.append(max(start + check.margin * abs(start), check.floor))
    return np.array(found)


def conformal_thresholds(probabilities: Floats, labels: Integers, critical: Flags) -> Floats:
    """Return per-class conformal thresholds for 95% coverage: (classes,), from (N, classes) probabilities.

    Critical classes with too few images share the quantile of all their images, or else get 0, which keeps them in
    every set. Another class with too few falls back on the quantile of all non-critical images.
    """
    of_true_class = probabilities[np.arange(len(labels)), labels]
    thresholds, scarce = np.zeros(len(critical)), np.bincount(labels, minlength=len(critical)) < MIN_CONFORMAL_IMAGES
    for label, is_critical in enumerate(critical):
        scores = of_true_class[labels == label]
        if scarce[label]:
            scores = of_true_class[(critical & scarce if is_critical else ~critical)[labels]]
        if len(scores) >= MIN_CONFORMAL_IMAGES:
            thresholds[label] = -upper_threshold(-scores, MISCOVERAGE)
    return thresholds
