"""Two models' figures on the same images, and what their difference allows one to say."""

from collections.abc import Callable

import numpy as np

from edge_uq.arrays import Floats, Integers
from edge_uq.calibration import metrics
from edge_uq.calibration.evaluation.bootstrap import Bootstrap

Metric = Callable[[Floats, Integers], float]

METRICS: dict[str, Metric] = {
    "balanced accuracy": lambda p, labels: metrics.balanced_accuracy(p.argmax(axis=1) == labels, labels),
    "ROC-AUC": metrics.roc_auc,
    "ECE": lambda p, labels: metrics.ece(p.max(axis=1), p.argmax(axis=1) == labels),
    "Brier": metrics.brier,
    "NLL": metrics.nll,
}
LOWER_IS_BETTER = ("ECE", "Brier", "NLL")


def figure(boot: Bootstrap, name: str, probabilities: Floats, labels: Integers) -> str:
    return str(boot.estimate(lambda rows: METRICS[name](probabilities[rows], labels[rows])))


def difference(boot: Bootstrap, name: str, new: Floats, old: Floats, labels: Integers) -> str:
    def gain(rows: Integers) -> float:
        return METRICS[name](new[rows], labels[rows]) - METRICS[name](old[rows], labels[rows])

    return judged(boot.bounds(gain), name in LOWER_IS_BETTER)


def judged(bounds: Floats, lower_is_better: bool = False) -> str:
    value, low, high = bounds
    word = (
        "inconclusive" if np.sign(low) * np.sign(high) != 1 else "better" if (high < 0) == lower_is_better else "worse"
    )
    return f"{value:+.3f} [{low:+.3f}, {high:+.3f}] {word}"
