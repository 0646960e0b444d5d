"""Learning a correction from a site's labels, and keeping it only where cross-validation shows a gain."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import optimize, special, stats

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.calibration import metrics
from edge_uq.calibration.fitting.measurement import Measurement
from edge_uq.calibration.fitting.promises import scarce_classes
from edge_uq.calibration.fitting.scaling import folds_by_lesion
from edge_uq.calibration.samples import summarise
from edge_uq.decision.correction import CORRECTION, Correction
from edge_uq.decision.thresholds import MIN_PROBABILITY, Policy

log = logging.getLogger(__name__)

_PENALTY = 0.3
"""On the squared weights, against the summed log loss, for features of mean length 1."""
_FOLDS = 10
_MAX_SAMPLES, _MAX_IMAGES = 32, 4000
# How many standard errors the gain in held-out log loss must reach.
_MIN_GAIN = 1.0


def adapted(measurement: Measurement, classes: Sequence[str], policy: Policy, report: bool = True) -> Measurement:
    """Return the measurement with a correction, if one helps. Each image's own comes from a fit without its lesion."""
    outputs, features = measurement.outputs, measurement.features
    assert features is not None
    known = ~scarce_classes(outputs.labels, outputs.lesions, len(classes))
    if known.sum() < 2:
        log.info("no correction is learnt: fewer than two classes have enough lesions")
        return measurement
    mean = summarise(next(iter(outputs.samples.values())), _MAX_SAMPLES).mean
    logs, counted = np.log(np.maximum(mean[:, known], MIN_PROBABILITY)), known[outputs.labels]
    labels, origin = np.cumsum(known)[outputs.labels] - 1, features.mean(axis=0)
    length = np.linalg.norm(features - origin, axis=1).mean() + 1e-12
    points = (features - origin) / length

    folds = folds_by_lesion(outputs.labels, outputs.lesions, _FOLDS)
    weights, shifts = np.zeros((_FOLDS, len(classes), len(origin))), np.zeros(mean.shape)
    before, after = np.empty((2, *logs.shape))
    for fold in range(_FOLDS):
        learning, judged = np.flatnonzero((folds != fold) & counted), folds == fold
        learning = learning[:: len(learning) // _MAX_IMAGES + 1]
        slope, offsets, _ = _fit(logs[learning], points[learning, :0], labels[learning])
        before[judged] = slope * logs[judged] + offsets
        slope, offsets, found = _fit(logs[learning], points[learning], labels[learning])
        after[judged] = slope * logs[judged] + offsets + points[judged] @ found.T
        # Over the slope, since each method's own scaling multiplies it again.
        weights[fold, known] = found / slope
        shifts[judged] = points[judged] @ weights[fold].T

    losses = (
        -special.log_softmax(logits[counted], axis=1)[range(counted.sum()), labels[counted]]
        for logits in (before, after)
    )
    gains = np.bincount(np.unique(outputs.lesions[counted], return_inverse=True)[1], np.subtract(*losses))
    helps = bool(gains.mean() > _MIN_GAIN * stats.sem(gains))
    if report:
        is_critical = policy.is_critical(classes)[known]
        figures = [_figures(logits[counted], labels[counted], is_critical) for logits in (before, after)]
        outcome = "it is kept" if helps else "that is no clear gain, so it is left out"
        log.info("on held-out lesions, a correction turns %s into %s; %s", *figures, outcome)
    if not helps:
        return measurement
    # The folds' mean varies less than any one of them, so the thresholds that they set are on the safe side for it.
    correction = Correction(origin.astype(np.float32), (weights.mean(axis=0) / length).astype(np.float32))
    return replace(
        measurement,
        outputs=replace(outputs, distances=outputs.distances | {CORRECTION: shifts}),
        distances=replace(measurement.distances, correction=correction),
    )


def _fit(logs: Floats, points: Floats, labels: Integers) -> tuple[float, Floats, Floats]:
    """Return a, b (classes,) and W (classes, D) of softmax(a logs + b + W points), with a ridge penalty on W."""
    classes, truth = logs.shape[1], np.eye(logs.shape[1])[labels]

    def loss_and_gradient(flat: Floats) -> tuple[float, Floats]:
        slope, offsets, weights = flat[0], flat[1 : 1 + classes], flat[1 + classes :].reshape(classes, -1)
        log_probabilities = special.log_softmax(
            slope * logs + offsets + points @ weights.T.astype(points.dtype), axis=1
        )
        errors = np.exp(log_probabilities) - truth
        # The slope and the offsets have mild priors of their own, towards no change.
        penalty = _PENALTY * np.square(weights).sum() + 2 * (slope - 1) ** 2 + np.square(offsets).sum() / 4.5
        of_weights = errors.T.astype(points.dtype) @ points + 2 * _PENALTY * weights
        gradient = np.r_[
            (errors * logs).sum() + 4 * (slope - 1), errors.sum(axis=0) + offsets / 2.25, of_weights.ravel()
        ]
        return penalty - (truth * log_probabilities).sum(), gradient

    start = np.r_[1.0, np.zeros(classes * (1 + points.shape[1]))]
    bounds = optimize.Bounds(np.r_[0.2, np.full(len(start) - 1, -np.inf)])
    flat = optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds, options={"ftol": 1e-6}).x
    return float(flat[0]), flat[1 : 1 + classes], flat[1 + classes :].reshape(classes, -1)


def _figures(logits: Floats, labels: Integers, is_critical: Flags) -> str:
    accuracy = f"an accuracy of {np.mean(logits.argmax(axis=1) == labels):.3f}"
    if is_critical.all() or not is_critical.any():
        return accuracy
    risk = special.softmax(logits, axis=1)[:, is_critical].sum(axis=1)
    return f"an AUROC of {metrics.auroc(risk, is_critical[labels]):.3f} and {accuracy}"
