"""Fitting the map from mean probabilities to the chance of being right."""

import numpy as np

from edge_uq.arrays import Floats, Integers
from edge_uq.decision import thresholds

# Normal priors that hold a small calibration set near "no change".
_SLOPE_DEVIATION, _OFFSET_DEVIATION = 0.5, 1.5
_FOLDS = 5
# A slope and the offsets are settled long before this many images.
_MAX_IMAGES = 5000

Scaling = tuple[float, Floats]


def fit_scaling(probabilities: Floats, labels: Integers, start: Scaling | None = None) -> Scaling:
    """Return the slope and the (classes,) offsets of `thresholds.rescale` that best explain the labels.

    The offsets undo balanced training, which makes a rare class's calls far less often right than they look.
    """
    classes = probabilities.shape[1]
    if len(labels) > _MAX_IMAGES:
        kept = np.argsort(labels, kind="stable")[np.linspace(0, len(labels) - 1, _MAX_IMAGES).astype(int)]
        probabilities, labels = probabilities[kept], labels[kept]
    logs = np.log(np.maximum(probabilities, thresholds.MIN_PROBABILITY))
    truth = np.eye(classes)[labels]
    unchanged = np.r_[1.0, np.zeros(classes)]
    stiffness = np.r_[_SLOPE_DEVIATION, np.full(classes, _OFFSET_DEVIATION)] ** -2.0

    def loss(at: Floats) -> float:
        logits = at[0] * logs + at[1:]
        prior = stiffness @ (at - unchanged) ** 2 / 2
        return np.logaddexp.reduce(logits, axis=1).sum() - (truth * logits).sum() + prior

    # The loss is convex, and an export fits some 1,800 of these: Newton's method needs about six steps for each.
    at = unchanged if start is None else np.r_[start]
    current = loss(at)
    for _ in range(50):
        rescaled = thresholds.rescale(probabilities, at[0], at[1:])
        centred = logs - (rescaled * logs).sum(axis=1, keepdims=True)
        errors = rescaled - truth
        gradient = np.r_[(errors * logs).sum(), errors.sum(axis=0)] + stiffness * (at - unchanged)
        hessian = np.diag(stiffness + np.r_[(rescaled * centred**2).sum(), rescaled.sum(axis=0)])
        hessian[0, 1:] = hessian[1:, 0] = (rescaled * centred).sum(axis=0)
        hessian[1:, 1:] -= rescaled.T @ rescaled
        step = np.linalg.solve(hessian, gradient)
        if gradient @ step < 1e-8:
            break
        while (tried := loss(at - step)) > current:
            step = step / 2
        at, current = at - step, tried
    return float(at[0]), at[1:]


def folds_by_lesion(labels: Integers, lesions: Integers, count: int) -> Integers:
    """Return (N,): a fold for each image. A lesion's images share one, and each class is spread over all."""
    _, first, lesion_of = np.unique(lesions, return_index=True, return_inverse=True)
    fold = np.empty(len(first), int)
    fold[np.argsort(labels[first], kind="stable")] = np.arange(len(first)) % count
    return fold[lesion_of]


def held_out_rescaled(probabilities: Floats, labels: Integers, lesions: Integers, start: Scaling) -> Floats:
    """Return (N, classes): each image's probabilities, rescaled by a fit to the other four fifths of the lesions."""
    fold = folds_by_lesion(labels, lesions, _FOLDS)
    rescaled = np.empty(probabilities.shape)
    for judged in (fold == number for number in np.unique(fold)):
        scaling = fit_scaling(probabilities[~judged], labels[~judged], start)
        rescaled[judged] = thresholds.rescale(probabilities[judged], *scaling)
    return rescaled
