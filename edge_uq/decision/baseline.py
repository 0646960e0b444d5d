"""What the calibration images' answers looked like, in a form that the answers in the field can be compared with."""

import numpy as np

from edge_uq.arrays import Floats
from edge_uq.schema import FrozenModel

PERCENTILES = (10, 25, 50, 75, 90)

Levels = tuple[tuple[float, int], ...]
"""A score's distribution: a few of its values, each with the number of images that lie above it."""


class Baseline(FrozenModel):
    """Of one method at one T, or under the stopping rule."""

    counts: dict[str, dict[str, int]]
    """For the result's fields `verdict`, `reasons` and `label`, how many images had each value. Zeros are left out."""
    scores: dict[str, Levels]


def levels(scores: Floats) -> Levels:
    """Return the distribution of (N,) scores at their PERCENTILES."""
    values = sorted({float(f"{value:.3g}") for value in np.percentile(scores, PERCENTILES)})
    return tuple((value, int((scores > value).sum())) for value in values)
