"""Many images' samples, reduced to their means and the paper's measures."""

from dataclasses import dataclass

import numpy as np

from edge_uq import measures
from edge_uq.arrays import Floats
from edge_uq.stopping import StoppingRule


@dataclass(frozen=True)
class Summary:
    mean: Floats
    """(N, classes)"""
    scores: dict[str, Floats]
    """Each (N,)."""


def summarise(samples: Floats, taken: int | StoppingRule | None = None) -> Summary:
    """Of (N, T, classes): the first `taken` samples of each image, those that a rule takes, or all."""
    if not isinstance(taken, StoppingRule):
        first = samples[:, :taken].astype(np.float64)
        return Summary(first.mean(axis=1), measures.paper_scores(first))
    stop = np.searchsorted(taken.checkpoints, taken.counts(samples)), np.arange(len(samples))
    each = [summarise(samples, count) for count in taken.checkpoints]
    scores = {name: np.stack([one.scores[name] for one in each])[stop] for name in each[0].scores}
    return Summary(np.stack([one.mean for one in each])[stop], scores)
