"""The two limits of a calibration, each valid at 90% confidence and counted by lesion.

The sensitivity limit is an order statistic of the critical lesions' risks. The error limit is Learn then Test
(Angelopoulos et al. 2021): exact binomial tests along a fixed sequence of thresholds, which ends at the first failure.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.decision.thresholds import CONFIDENCE_LEVEL, DEFAULT_SENSITIVITY, PromisedGroup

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


def promised_groups(
    labels: Integers, lesions: Integers, classes: Sequence[str], critical: Sequence[str], sensitivity: float
) -> list[PromisedGroup]:
    """Return a group for each critical class with enough lesions for the sensitivity, and one for all the others.

    Nothing is known of a class without a lesion, so no bound on the others covers it. It then takes their place.
    """
    rate = 1 - sensitivity

    def group(names: Sequence[str]) -> PromisedGroup:
        count = len(np.unique(lesions[np.isin(labels, [classes.index(name) for name in names])]))
        allowed = int(allowed_errors(count, rate))
        # A pool's misses could all be of one hard class. Higher sensitivities inherit the default's threshold.
        if len(names) > 1 and sensitivity <= DEFAULT_SENSITIVITY:
            allowed = min(allowed, 0)
        return PromisedGroup(classes=tuple(names), lesions=count, max_cleared=None if allowed < 0 else allowed)

    each = [group([name]) for name in critical]
    scarce = [one.classes[0] for one in each if one.max_cleared is None]
    absent = [one.classes[0] for one in each if not one.lesions]
    if absent and group(scarce).max_cleared is not None:
        scarce = absent
    return [one for one in each if one.max_cleared is not None] + ([group(scarce)] if scarce else [])


def lowest_of_each(risk: Floats, lesions: Integers) -> Floats:
    """Return each lesion's lowest risk, in rising order. A lesion counts as cleared when any of its photographs is.

    The entry at place k is therefore the highest threshold that clears at most k lesions.
    """
    order = np.argsort(risk, kind="stable")
    return risk[order][np.sort(np.unique(lesions[order], return_index=True)[1])]


def one_image_of_each(lesions: Integers) -> Flags:
    """Return (N,): one image of each lesion or patient, so that the error limit counts independent answers.

    It is drawn at random. The first by name would be of the same class for every patient who has several.
    """
    order = np.random.default_rng(0).permutation(len(lesions))
    chosen = np.zeros(len(lesions), bool)
    chosen[order[np.unique(lesions[order], return_index=True)[1]]] = True
    return chosen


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
