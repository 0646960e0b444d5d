"""Uncertainty measures. `samples` is (..., T, classes) probabilities; logarithms are natural."""

import numpy as np

from edge_uq.arrays import Floats


def entropy(probabilities: Floats) -> Floats:
    """Entropy over the last axis. Of the mean of the samples, it is Combalia et al. 2020, eq. 2."""
    return np.abs((probabilities * np.log(np.where(probabilities > 0, probabilities, 1))).sum(axis=-1))


def variance(samples: Floats) -> Floats:
    """Each class's variance over the samples, averaged over the classes. Combalia et al. 2020, eq. 3."""
    return samples.var(axis=-2).mean(axis=-1)


def bhattacharyya(samples: Floats, bins: int = 10) -> Floats:
    """Overlap of the two likeliest classes' score histograms: 0 apart, 1 the same. Combalia et al. 2020, eq. 4."""
    likeliest = np.argsort(-samples.mean(axis=-2), axis=-1, kind="stable")[..., None, :2]
    places = np.minimum((np.take_along_axis(samples, likeliest, axis=-1) * bins).astype(int), bins - 1)
    histograms = (places[..., None] == np.arange(bins)).mean(axis=-3)
    return np.minimum(np.sqrt(histograms.prod(axis=-2)).sum(axis=-1), 1)


def mutual_information(samples: Floats) -> Floats:
    """The part of the entropy that comes from the samples' disagreement."""
    return np.maximum(entropy(samples.mean(axis=-2)) - entropy(samples).mean(axis=-1), 0)


def paper_scores(samples: Floats) -> dict[str, Floats]:
    """Combalia et al.'s three measures. One sample has no spread, so it gets only the entropy."""
    scores = {"entropy": entropy(samples.mean(axis=-2))}
    if samples.shape[-2] > 1:
        scores |= {"variance": variance(samples), "bhattacharyya": bhattacharyya(samples)}
    return scores
