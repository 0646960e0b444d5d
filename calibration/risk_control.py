"""The two limits of a calibration, each valid at 90% confidence and counted by lesion.

The sensitivity limit is an order statistic of the critical lesions' risks. The error limit is Learn then Test
(Angelopoulos et al. 2021): exact binomial tests along a fixed sequence of thresholds, which ends at the first failure.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.decision.thresholds import CONFIDENCE_LEVEL, Policy, PromisedGroup

MAX_RISK = 0.5
"""No image is cleared whose lesion is more likely critical than not."""
_CANDIDATES = special.expit(np.linspace(12, 0, 121))
"""The confidence thresholds that are tried, strictest first, down to one half."""


def error_bound(wrong: Integers | int, count: Integers | int) -> Floats:
    """Return the one-sided 90% Clopper-Pearson upper bound on an error rate."""
    return np.where(wrong < count, stats.beta.ppf(CONFIDENCE_LEVEL, wrong + 1, np.maximum(count - wrong, 1)), 1.0)


def min_lesions(rate: float) -> int:
    """Return the number of lesions without an error at which the bound first comes within `rate`."""
    return math.ceil(math.log(1 - CONFIDENCE_LEVEL) / math.log(1 - rate))


def allowed_errors(count: Integers | int, rate: float) -> Integers:
    """Return the most errors among `count` lesions whose bound is within `rate`; -1 where even none is too many."""
    errors = stats.binom.ppf(1 - CONFIDENCE_LEVEL, count, rate).astype(np.int64)
    return np.asarray(errors - (stats.binom.cdf(errors, count, rate) > 1 - CONFIDENCE_LEVEL))


def promised_groups(labels: Integers, lesions: Integers, classes: Sequence[str], policy: Policy) -> list[PromisedGroup]:
    """Return a group for each critical class with enough lesions for the sensitivity, and one for all the others."""
    if policy.sensitivity is None:
        return []
    rate = 1 - policy.sensitivity

    def group(names: Sequence[str]) -> PromisedGroup:
        count = len(np.unique(lesions[np.isin(labels, [classes.index(name) for name in names])]))
        allowed = int(allowed_errors(count, rate))
        return PromisedGroup(classes=tuple(names), lesions=count, max_cleared=None if allowed < 0 else allowed)

    each = [group([name]) for name in policy.critical]
    scarce = [one.classes[0] for one in each if one.max_cleared is None]
    return [one for one in each if one.max_cleared is not None] + ([group(scarce)] if scarce else [])


def risk_threshold(risk: Floats, members: Flags, lesions: Integers, max_cleared: int) -> float:
    """Return the highest threshold with at most `max_cleared` of the member images' lesions strictly below it.

    `risk` is (N,), and infinite for an image that could never be cleared. A lesion counts as cleared when any of its
    photographs is. Taking the lowest of several groups' thresholds needs no correction: the limit can fail only if
    the test of the worst group does.
    """
    order = np.argsort(risk[members], kind="stable")
    lowest_of_each = np.sort(np.unique(lesions[members][order], return_index=True)[1])
    return min(float(risk[members][order][lowest_of_each[max_cleared]]), MAX_RISK)


def accept_threshold(confidence: Floats, right: Flags, max_error: float) -> float | None:
    """Return the lowest confidence threshold that is shown to keep the error within `max_error`, or None.

    Each entry is one photograph of another lesion. The sequence starts where the confidences themselves expect the
    test to pass most surely: at the strictest thresholds, too few lesions are left for any test to pass.
    """
    order = np.argsort(-confidence)
    counts = np.searchsorted(-confidence[order], -_CANDIDATES, "right")
    wrong, expected = (np.r_[0, np.cumsum(each[order])][counts] for each in (~right, 1 - confidence))
    allowed = allowed_errors(counts, max_error)
    start = int(np.argmin(stats.poisson.sf(allowed, expected + 0.01 * max_error * counts)))
    failed = np.flatnonzero(np.r_[wrong[start:] > allowed[start:], True])[0]
    return float(_CANDIDATES[start + failed - 1]) if failed else None


def uncorrected_accept_threshold(confidence: Floats, right: Flags, max_error: float) -> float | None:
    """Return the threshold of formats 1 and 2, whose runs keep no lesion ids: the loosest whose own bound holds."""
    order = np.argsort(-confidence)
    falling = confidence[order]
    within = error_bound(np.cumsum(~right[order]), np.arange(1, len(order) + 1)) <= max_error
    # A threshold takes in all images that tie with it, so only the last of a tie speaks for it.
    usable = within & (falling > np.r_[falling[1:], -1]) & (falling >= _CANDIDATES[-1])
    return float(falling[usable][-1]) if usable.any() else None
