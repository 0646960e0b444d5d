"""Telling wrong labels from right ones with a linear probe, which judges each image without having seen its label."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special
from sklearn.linear_model import RidgeCV

from edge_uq.arrays import Floats, Integers

_MIN_IMAGES = 100
_PENALTIES = np.logspace(-2, 3, 11)
# On scores of unit variance. A steeper probe would overrule labels on the strength of a slight lead.
_MAX_SLOPE = 3
_MIN_RATE = 1e-6


class LabelPosterior(NamedTuple):
    chances: Floats
    """(N, classes): for each image, the chance that each class is its true one."""
    noise_rate: float
    """The estimated share of wrong labels."""


def label_posterior(features: Floats, labels: Integers, classes: int) -> LabelPosterior:
    """Return what (N, D) features and the labels say together, if a wrong label is any other class with equal chance.

    The noise rate and the scaling of the probe's scores are fitted together, by maximum likelihood. Too few images
    to fit them keep their labels.
    """
    given = np.eye(classes)[labels]
    if len(labels) < _MIN_IMAGES:
        return LabelPosterior(given, 0)
    scores = _standardised(_leave_one_out_scores(features, given))
    by_rate = np.where(given, -1, 1 / (classes - 1))

    def fitted(parameters: Floats) -> tuple[Floats, Floats]:
        """Return the probe's probabilities, and the chance of each image's label if each class were its true one."""
        slopes, offsets = parameters[1:].reshape(2, classes)
        return special.softmax(slopes * scores + offsets, axis=1), given + parameters[0] * by_rate

    def loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        prior, likelihood = fitted(parameters)
        evidence = (prior * likelihood).sum(axis=1, keepdims=True)
        by_logit = prior * (1 - likelihood / evidence)
        gradient = np.r_[-(prior * by_rate / evidence).sum(), (by_logit * scores).sum(axis=0), by_logit.sum(axis=0)]
        return -np.log(evidence).sum(), gradient

    start = np.r_[0.1, np.ones(classes), np.zeros(classes)]
    # At a rate of 1 - 1 / classes, a label would say nothing.
    bounds = [(_MIN_RATE, 0.9 * (1 - 1 / classes)), *[(0, _MAX_SLOPE)] * classes, *[(None, None)] * classes]
    best = optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds, tol=1e-12).x
    joint = np.multiply(*fitted(best))
    return LabelPosterior(joint / joint.sum(axis=1, keepdims=True), float(best[0]))


def _leave_one_out_scores(features: Floats, given: Floats) -> Floats:
    """Return (N, classes): each image's scores from a ridge regression on the one-hot labels of all the others."""
    points = _standardised(features.astype(np.float64)) / np.sqrt(features.shape[1])
    ridge = RidgeCV(_PENALTIES, scoring="neg_mean_squared_error", store_cv_results=True).fit(points, given)
    return ridge.cv_results_[..., _PENALTIES.tolist().index(ridge.alpha_)]


def _standardised(columns: Floats) -> Floats:
    return (columns - columns.mean(axis=0)) / (columns.std(axis=0) + 1e-6)
