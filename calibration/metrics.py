"""Measures of a classifier's quality. `probabilities` is (N, classes); NaN means that a measure is undefined.

`weights` is (N, R): how often each image counts in each of R resamples. With it, a measure is found for all the
resamples at once, and what comes back has a last axis of R.
"""

from typing import Any, TypeAlias

import numpy as np
import scipy  # It loads each part on first use. `stats` takes half a second, and few evaluations need it.

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.decision.mahalanobis import unit_length
from edge_uq.decision.thresholds import MIN_PROBABILITY, Bin

BINS = 10

Weights: TypeAlias = Floats | None
Value: TypeAlias = Any
"""A float or, with weights, (R,)."""


def _totals(values: Floats | Flags, cells: Integers, count: int, weights: Weights = None) -> Floats:
    """Return (count,): the sum of the (N,) values that fall in each cell."""
    if weights is None:
        return np.bincount(cells, values, count).astype(float)
    rows = np.flatnonzero(values)
    return scipy.sparse.csr_array((values[rows].astype(float), (cells[rows], rows)), (count, len(cells))) @ weights


def _ratio(part: Value, whole: Value) -> Value:
    return part / np.where(whole > 0, whole, np.nan)


def _mean_of_defined(values: Floats) -> Value:
    """Return the mean over the first axis, of the values that are not NaN."""
    return _ratio(np.nansum(values, axis=0), np.isfinite(values).sum(axis=0))


def _bin_of(confidence: Floats) -> Integers:
    # Each bin holds its lower edge, and the last also holds 1.
    return np.searchsorted(np.arange(1, BINS) / BINS, confidence, side="right")


def reliability(confidence: Floats, right: Flags) -> tuple[Bin, ...]:
    sums = (_totals(values, _bin_of(confidence), BINS) for values in (np.ones(len(right)), confidence, right))
    return tuple(
        Bin(count=int(count), confidence=sure / count if count else None, accuracy=hits / count if count else None)
        for count, sure, hits in zip(*sums, strict=True)
    )


def ece(confidence: Floats, right: Flags, weights: Weights = None) -> Value:
    """Return the expected calibration error, in bins of 0.1. Ge et al., eq. 8."""
    gaps = _totals(confidence - right, _bin_of(confidence), BINS, weights)
    return _ratio(np.abs(gaps).sum(axis=0), len(right) if weights is None else weights.sum(axis=0))


def mean(values: Floats | Flags, weights: Weights = None, among: Flags | None = None) -> Value:
    """Return the mean of (N,) values, or of those where `among` holds."""
    among, cell = np.ones(len(values), bool) if among is None else among, np.zeros(len(values), int)
    return _ratio(_totals(np.where(among, values, 0), cell, 1, weights)[0], _totals(among, cell, 1, weights)[0])


def balanced_accuracy(right: Flags, labels: Integers, weights: Weights = None) -> Value:
    """Return the mean recall of the classes that are present."""
    hits, counts = (_totals(one, labels, labels.max(initial=0) + 1, weights) for one in (right, np.ones(len(right))))
    return _mean_of_defined(_ratio(hits, counts))


def nll(probabilities: Floats, labels: Integers, weights: Weights = None) -> Value:
    """Return the negative log-likelihood. Ge et al., eq. 9."""
    return mean(-np.log(np.maximum(probabilities[np.arange(len(labels)), labels], MIN_PROBABILITY)), weights)


def brier(probabilities: Floats, labels: Integers, weights: Weights = None) -> Value:
    """Return the squared error, averaged over classes as well as images. Ge et al., eq. 10."""
    return mean(((probabilities - np.eye(probabilities.shape[1])[labels]) ** 2).mean(axis=1), weights)


def auroc(scores: Floats, positive: Flags, weights: Weights = None) -> Value:
    """Return the chance that a positive outscores a negative, a tie counting half."""
    # scikit-learn takes one set of weights at a time, and a bootstrap has a thousand.
    levels = np.unique(scores[positive])
    left, right, count = np.searchsorted(levels, scores), np.searchsorted(levels, scores, "right"), len(levels) + 1
    positives = _totals(positive, left, count, weights)
    below = (_totals(~positive, left, count, weights) + _totals(~positive, right, count, weights)).cumsum(axis=0)
    return _ratio((positives * below).sum(axis=0), positives.sum(axis=0) * below[-1])


def roc_curve(scores: Floats, positive: Flags) -> Floats:
    """Return (points, 2): the false and the true positive rate as the threshold falls, from (0, 0) to (1, 1)."""
    levels, places = np.unique(-scores, return_inverse=True)
    flagged = [_totals(own, places + 1, len(levels) + 1).cumsum() for own in (~positive, positive)]
    return np.stack([_ratio(counts, counts[-1]) for counts in flagged], axis=1)


def roc_auc(probabilities: Floats, labels: Integers, weights: Weights = None) -> Value:
    """Return the AUROC of each present class against the rest, averaged."""
    return _mean_of_defined(np.array([auroc(probabilities[:, n], labels == n, weights) for n in np.unique(labels)]))


def npv_at(prevalence: float, sensitivity: float, specificity: float) -> float:
    """Return the negative predictive value where this share of all cases is positive, by Bayes' rule."""
    true_negatives = specificity * (1 - prevalence)
    return float(_ratio(true_negatives, true_negatives + (1 - sensitivity) * prevalence))


def _accuracies(hits: Floats, counts: Floats) -> list[Floats]:
    """Return the accuracy and the balanced accuracy, each (...), from (classes, ...) counts."""
    return [_ratio(hits.sum(axis=0), counts.sum(axis=0)), _mean_of_defined(_ratio(hits, counts))]


def referral_by_share(
    uncertainty: Floats, right: Flags, labels: Integers, shares: Floats, weights: Weights = None
) -> Floats:
    """Return (len(shares), 2): accuracy and balanced accuracy after the most uncertain share is referred."""
    surest = np.argsort(uncertainty, kind="stable")
    right, labels = right[surest], labels[surest]
    times = np.ones((len(surest), 1)) if weights is None else weights[surest]
    running, resample = times.cumsum(axis=0), np.arange(times.shape[1])
    wanted = running[-1] - np.round(np.outer(shares, running[-1]))
    # The last image that is kept may count several times, of which some are referred.
    last = np.array([np.count_nonzero(running < count, axis=0) for count in wanted])
    excess = running[last, resample] - wanted

    def kept(members: Flags) -> Floats:
        so_far = np.zeros((members.sum() + 1, len(resample)))
        np.cumsum(times[members], axis=0, out=so_far[1:])
        return so_far[members.cumsum()[last], resample] - members[last] * excess

    hits, misses = (np.array([kept(own & (labels == n)) for n in np.unique(labels)]) for own in (right, ~right))
    found = np.stack(_accuracies(hits, hits + misses), axis=1)
    return found[..., 0] if weights is None else found


def referral_by_threshold(
    uncertainty: Floats, right: Flags, labels: Integers, limits: Floats, weights: Weights = None
) -> Floats:
    """Return (len(limits), 3): accuracy, balanced accuracy and the share referred, when all above each limit is.

    The limits rise.
    """
    classes, steps = labels.max() + 1, len(limits) + 1
    cells = labels * steps + np.searchsorted(limits, uncertainty)
    sums = (_totals(one, cells, classes * steps, weights) for one in (right, np.ones(len(right))))
    hits, counts = (one.reshape(classes, steps, *one.shape[1:]).cumsum(axis=1) for one in sums)
    kept = counts.sum(axis=0)
    return np.stack([*_accuracies(hits, counts), (kept[-1] - kept) / kept[-1]], axis=1)[:-1]


def nearest_similarity(features: Floats, training_features: Floats) -> Floats:
    """Return (N,): each image's cosine similarity to the nearest training image. Ge et al., section 4.3."""
    training = unit_length(training_features).T
    blocks = np.array_split(unit_length(features), len(features) // 256 + 1)
    return np.concatenate([(block @ training).max(axis=1) for block in blocks])


def spearman(first: Floats, second: Floats) -> float:
    if min(np.ptp(first), np.ptp(second)) == 0:
        return np.nan
    return float(scipy.stats.spearmanr(first, second).statistic)
