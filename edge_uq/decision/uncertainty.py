"""Uncertainty measures. `samples` is (..., T, classes) probabilities; logarithms are natural."""

import numpy as np

from edge_uq.arrays import Floats


def entropy(probabilities: Floats) -> Floats:
    """Return (...) from (..., classes). Of the mean of the samples, it is Combalia et al. 2020, eq. 2."""
    return np.abs((probabilities * np.log(np.where(probabilities > 0, probabilities, 1))).sum(axis=-1))


def predictive_entropy(samples: Floats) -> Floats:
    """Return (...): the entropy of the samples' mean."""
    return entropy(samples.mean(axis=-2))


def variance(samples: Floats) -> Floats:
    """Return (...): each class's variance over the samples, averaged over classes. Combalia et al. 2020, eq. 3."""
    return samples.var(axis=-2).mean(axis=-1)


def bhattacharyya(samples: Floats, bins: int = 10) -> Floats:
    """Return (...): the overlap of the two likeliest classes' score histograms, 0 if apart and 1 if the same.

    Combalia et al. 2020, eq. 4.
    """
    likeliest = np.argsort(-samples.mean(axis=-2), axis=-1, kind="stable")[..., None, :2]
    places = np.minimum((np.take_along_axis(samples, likeliest, axis=-1) * bins).astype(int), bins - 1)
    histograms = (places[..., None] == np.arange(bins)).mean(axis=-3)
    return np.minimum(np.sqrt(histograms.prod(axis=-2)).sum(axis=-1), 1)


def mutual_information(samples: Floats) -> Floats:
    """Return (...): the part of the entropy that comes from the samples' disagreement."""
    return np.maximum(predictive_entropy(samples) - entropy(samples).mean(axis=-1), 0)
