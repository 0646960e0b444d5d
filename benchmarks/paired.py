"""Figures with their intervals, over images or over seeds, and what a paired difference allows one to say."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

from edge_uq.arrays import Floats, Integers
from edge_uq.calibration import metrics
from edge_uq.calibration.evaluation.bootstrap import Bootstrap, Estimate

Metric = Callable[[Floats, Integers], float]

METRICS: dict[str, Metric] = {
    "balanced accuracy": lambda p, labels: metrics.balanced_accuracy(p.argmax(axis=1) == labels, labels),
    "ROC-AUC": metrics.roc_auc,
    "ECE": lambda p, labels: metrics.ece(p.max(axis=1), p.argmax(axis=1) == labels),
    "Brier": metrics.brier,
    "NLL": metrics.nll,
}
LOWER_IS_BETTER = ("ECE", "Brier", "NLL")


def figure(boot: Bootstrap, name: str, probabilities: Floats, labels: Integers) -> Estimate:
    return boot.estimate(lambda rows: METRICS[name](probabilities[rows], labels[rows]))


def difference(boot: Bootstrap, name: str, new: Floats, old: Floats, labels: Integers) -> str:
    def gain(rows: Integers) -> float:
        return METRICS[name](new[rows], labels[rows]) - METRICS[name](old[rows], labels[rows])

    return judged(boot.bounds(gain), name in LOWER_IS_BETTER)


def over_seeds(values: Sequence[float] | Floats, lowest: float = 0, highest: float = 1) -> Estimate:
    """Return the mean of one figure from each seed, with its 95% t-interval cut to the figure's range."""
    mean, margin = np.mean(values), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return Estimate.of(mean, max(mean - margin, lowest), min(mean + margin, highest), len(values))


def gain_over_seeds(differences: Floats, lower_is_better: bool = False) -> str:
    gain = over_seeds(differences, -np.inf, np.inf)
    return judged(np.array([gain.value, gain.low, gain.high]), lower_is_better)


def beside(ours: Estimate, paper: float | None) -> str:
    return str(ours) if paper is None else f"{ours} *{paper:.3f}*"


def judged(bounds: Floats, lower_is_better: bool = False) -> str:
    value, low, high = bounds
    word = (
        "inconclusive" if np.sign(low) * np.sign(high) != 1 else "better" if (high < 0) == lower_is_better else "worse"
    )
    return f"{value:+.3f} [{low:+.3f}, {high:+.3f}] {word}"
