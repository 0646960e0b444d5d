"""Combalia et al.'s threshold for unknown classes (section 4.2.2)."""

import numpy as np
from scipy import stats

from edge_uq.arrays import Floats

_GRID = 256
_NEGLIGIBLE = 0.01


def parzen_threshold(familiar: Floats, field: Floats) -> float | None:
    """The highest score at which the field images' density rises above the familiar images'; None if it never does.

    Crossings where both densities are under 1% of their peak are the kernels' doing, not the data's, and do not count.
    """
    if min(np.ptp(familiar), np.ptp(field)) == 0:
        return None
    grid = np.linspace(min(familiar.min(), field.min()), max(familiar.max(), field.max()), _GRID)
    known, found = stats.gaussian_kde(familiar)(grid), stats.gaussian_kde(field)(grid)
    solid = np.flatnonzero((known > _NEGLIGIBLE * known.max()) | (found > _NEGLIGIBLE * found.max()))
    grid, excess = grid[solid], (found - known)[solid]
    rises = np.flatnonzero((excess[:-1] < 0) & (excess[1:] >= 0))
    if not len(rises):
        return None
    around = slice(rises[-1], rises[-1] + 2)
    return float(np.interp(0, excess[around], grid[around]))
