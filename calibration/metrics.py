"""Measures of a classifier's quality. `probabilities` is (N, classes); NaN means that a measure is undefined."""

import numpy as np
from scipy import stats

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.decision.mahalanobis import unit_length
from edge_uq.decision.thresholds import MIN_PROBABILITY, Bin

BINS = 10


def _bin_sums(confidence: Floats, right: Flags) -> tuple[Integers, Floats, Floats]:
    # Each bin holds its lower edge, and the last also holds 1.
    place = np.searchsorted(np.arange(1, BINS) / BINS, confidence, side="right")
    return np.bincount(place, minlength=BINS), np.bincount(place, confidence, BINS), np.bincount(place, right, BINS)  # type: ignore[return-value]


def reliability(confidence: Floats, right: Flags) -> tuple[Bin, ...]:
    return tuple(
        Bin(count=int(count), confidence=sure / count if count else None, accuracy=hits / count if count else None)
        for count, sure, hits in zip(*_bin_sums(confidence, right), strict=True)
    )


def ece(confidence: Floats, right: Flags) -> float:
    """Return the expected calibration error, in bins of 0.1. Ge et al., eq. 8."""
    _, sure, hits = _bin_sums(confidence, right)
    return float(np.abs(sure - hits).sum() / len(confidence))


def mean(values: Floats | Flags) -> float:
    return float(values.mean()) if len(values) else np.nan


def balanced_accuracy(right: Flags, labels: Integers) -> float:
    """Return the mean recall of the classes that are present."""
    counts = np.bincount(labels)
    return mean(np.bincount(labels, right)[counts > 0] / counts[counts > 0])


def nll(probabilities: Floats, labels: Integers) -> float:
    """Return the negative log-likelihood. Ge et al., eq. 9."""
    return mean(-np.log(np.maximum(probabilities[np.arange(len(labels)), labels], MIN_PROBABILITY)))


def brier(probabilities: Floats, labels: Integers) -> float:
    """Return the squared error, averaged over classes as well as images. Ge et al., eq. 10."""
    return mean((probabilities - np.eye(probabilities.shape[1])[labels]) ** 2)


def auroc(scores: Floats, positive: Flags) -> float:
    """Return the chance that a positive outscores a negative, a tie counting half."""
    # scikit-learn's checks take ten times as long as this, and a bootstrap makes many thousands of calls.
    negatives, positives = np.sort(scores[~positive]), scores[positive]
    if not len(negatives):
        return np.nan
    below = (np.searchsorted(negatives, positives) + np.searchsorted(negatives, positives, "right")) / 2
    return mean(below) / len(negatives)


def roc_auc(probabilities: Floats, labels: Integers) -> float:
    """Return the AUROC of each present class against the rest, averaged."""
    return mean(np.array([auroc(probabilities[:, label], labels == label) for label in np.unique(labels)]))


def referral_by_share(uncertainty: Floats, right: Flags, labels: Integers, shares: Floats) -> Floats:
    """Return (len(shares), 2): accuracy and balanced accuracy after the most uncertain share is referred."""
    surest = np.argsort(uncertainty, kind="stable")
    kept = [surest[: len(surest) - round(share * len(surest))] for share in shares]
    return np.array([[mean(right[k]), balanced_accuracy(right[k], labels[k])] for k in kept])


def referral_by_threshold(uncertainty: Floats, right: Flags, labels: Integers, limits: Floats) -> Floats:
    """Return (len(limits), 3): accuracy, balanced accuracy and the share referred, when all above each limit is."""
    kept = [uncertainty <= limit for limit in limits]
    return np.array([[mean(right[k]), balanced_accuracy(right[k], labels[k]), mean(~k)] for k in kept])


def nearest_similarity(features: Floats, training_features: Floats) -> Floats:
    """Return (N,): each image's cosine similarity to the nearest training image. Ge et al., section 4.3."""
    training = unit_length(training_features).T
    blocks = np.array_split(unit_length(features), len(features) // 256 + 1)
    return np.concatenate([(block @ training).max(axis=1) for block in blocks])


def spearman(first: Floats, second: Floats) -> float:
    if min(np.ptp(first), np.ptp(second)) == 0:
        return np.nan
    return float(stats.spearmanr(first, second).statistic)
