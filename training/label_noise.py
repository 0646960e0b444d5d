"""Making labels wrong on purpose, for experiments."""

import numpy as np

from edge_uq.arrays import Integers


def flip_labels(labels: Integers, share: float, classes: int, rng: np.random.Generator) -> Integers:
    """Return the labels with exactly `share` of them given another class, chosen evenly."""
    flipped = labels.copy()
    chosen = rng.choice(len(labels), round(share * len(labels)), replace=False)
    flipped[chosen] = (labels[chosen] + rng.integers(1, classes, len(chosen))) % classes
    return flipped
