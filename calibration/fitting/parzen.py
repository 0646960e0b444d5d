"""Combalia et al.'s threshold for unknown classes (section 4.2.2)."""

import numpy as np
from scipy import stats

from edge_uq.arrays import Floats

_GRID = 256
_NEGLIGIBLE = 0.01


def parzen_threshold(in_distribution: Floats, field: Floats) -> float | None:
    """Return the highest score at which the field images' density rises above the others'; None if it never does.

    Crossings where both densities are under 1% of their peak are the kernels' doing, not the data's, and do not count.
    """
    if min(np.ptp(in_distribution), np.ptp(field)) == 0:
        return None
    grid = np.linspace(min(in_distribution.min(), field.min()), max(in_distribution.max(), field.max()), _GRID)
    known, found = stats.gaussian_kde(in_distribution)(grid), stats.gaussian_kde(field)(grid)
    solid = np.flatnonzero((known > _NEGLIGIBLE * known.max()) | (found > _NEGLIGIBLE * found.max()))
    grid, error_ratio = grid[solid], (found - known)[solid]
    rises = np.flatnonzero((error_ratio[:-1] < 0) & (error_ratio[1:] >= 0))
    if not len(rises):
        return None
    around = slice(rises[-1], rises[-1] + 2)
    return float(np.interp(0, error_ratio[around], grid[around]))
