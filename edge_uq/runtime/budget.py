"""Finding the number of samples that fits a time budget."""

import logging
import math
import time
from collections.abc import Callable

import numpy as np

from edge_uq.errors import UsageError

log = logging.getLogger(__name__)

_REPEATS = 3
# Leaves room for the calls that are slower than the median.
_SHARE_USED = 0.9


def largest_within(
    milliseconds: float, maximum: int, work: Callable[[int], object], clock: Callable[[], float] = time.perf_counter
) -> int:
    """Return the largest count up to `maximum` whose work was timed within the budget, to about a tenth; or else 1."""
    if not isinstance(milliseconds, int | float | np.number) or not 0 < milliseconds < math.inf:
        raise UsageError(f"the budget must be a positive number of milliseconds, not {milliseconds!r}")

    def cost(count: int) -> float:
        times = []
        for _ in range(_REPEATS):
            start = clock()
            work(count)
            times.append(1000 * (clock() - start))
        return sorted(times)[_REPEATS // 2]

    if (cheapest := cost(1)) > milliseconds:
        log.warning("even one sample takes %.3g ms here, which is over the budget of %g ms", cheapest, milliseconds)
        return 1
    fits, too_many = 1, maximum + 1
    while too_many - fits > 1 and (too_many > maximum or too_many > 1.1 * fits):
        # Growing first keeps every trial near the budget, however slow the largest count would be.
        count = min(4 * fits, maximum) if too_many > maximum else (fits + too_many) // 2
        if cost(count) <= _SHARE_USED * milliseconds:
            fits = count
        else:
            too_many = count
    return fits
