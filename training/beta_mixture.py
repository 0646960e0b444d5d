"""Telling wrong labels from right ones by their loss, with a beta mixture. Arazo et al. 2019."""

import numpy as np
from scipy import special, stats

from edge_uq.arrays import Floats, Integers

_MIN_LOSSES = 20
_MAX_DOUBTED = 0.4
_EDGE = 1e-4


def noise_posterior(losses: Floats, iterations: int = 10) -> Floats:
    """Return (N,): for each loss, the posterior of the high-loss part of a two-part beta mixture.

    All zeros where the losses are too few or too alike to tell two parts.
    """
    nothing = np.zeros(len(losses))
    if len(losses) < _MIN_LOSSES:
        return nothing
    # A few extreme losses would squeeze the rest into one corner, so the fit leaves out the tails.
    low, high = np.percentile(losses, (2, 98))
    if not high - low > 1e-6:
        return nothing
    scaled = np.clip((losses.astype(np.float64) - low) / (high - low), _EDGE, 1 - _EDGE)
    inner = scaled[(losses >= low) & (losses <= high)]
    alpha, beta, share = np.array([1.0, 2.0]), np.array([2.0, 1.0]), np.array([0.5, 0.5])

    def responsibility(points: Floats) -> Floats:
        return special.softmax(np.log(share) + stats.beta.logpdf(points[:, None], alpha, beta), axis=1)

    for _ in range(iterations):
        weights = responsibility(inner) + 1e-12
        share = weights.mean(axis=0)
        mean = inner @ weights / weights.sum(axis=0)
        variance = ((inner[:, None] - mean) ** 2 * weights).sum(axis=0) / weights.sum(axis=0)
        concentration = np.maximum(mean * (1 - mean) / np.maximum(variance, 1e-8) - 1, 1e-2)
        alpha, beta = mean * concentration, (1 - mean) * concentration

    # A ratio of beta densities can turn back at either end. A higher loss must never look cleaner, so the
    # posterior is held flat below its lowest point and kept from falling above it.
    order = np.argsort(losses, kind="stable")
    rising = responsibility(scaled[order])[:, np.argmax(mean)]
    lowest = np.argmin(np.where(scaled[order] <= mean.max(), rising, np.inf))
    rising[:lowest] = rising[lowest]
    posterior = np.empty(len(losses))
    posterior[order] = np.maximum.accumulate(rising)
    return posterior


def noise_weights(posterior: Floats, losses: Floats, labels: Integers, classes: int) -> Floats:
    """Return the (N,) bootstrapping weights w: the posterior, except where acting on it is unsafe.

    A mixture finds a high-loss part in clean data too, and a hard or rare class can lie wholly inside it. So a label
    is trusted while the network rates it above chance, and so is the better-fitting 60% of every class.
    """
    weights = np.where(losses > np.log(classes), posterior, 0.0)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        worst_first = members[np.argsort(-losses[members], kind="stable")]
        weights[worst_first[int(_MAX_DOUBTED * len(members)) :]] = 0
    return weights
