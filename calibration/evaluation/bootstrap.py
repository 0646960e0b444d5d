"""95% intervals, from resampling whole lesions."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy import stats

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.calibration import metrics
from edge_uq.schema import FrozenModel

RESAMPLES = 1000


class Estimate(FrozenModel):
    """A figure, its 95% interval, and the number of images behind it. None where it is undefined."""

    value: float | None
    low: float | None
    high: float | None
    n: int

    @classmethod
    def of(cls, value: float, low: float, high: float, n: int) -> "Estimate":
        known = [float(number) if np.isfinite(number) and np.isfinite(value) else None for number in (value, low, high)]
        return cls(value=known[0], low=known[1], high=known[2], n=n)

    def __str__(self) -> str:
        if self.value is None:
            return "undefined"
        return f"{self.value:.3f}" + ("" if self.low is None else f" [{self.low:.3f}, {self.high:.3f}]")


class Bootstrap:
    """Every statistic sees the same resamples, so a difference of two is paired."""

    def __init__(self, groups: Sequence[Any], resamples: int = RESAMPLES) -> None:
        self._group = np.unique(np.asarray(groups), return_inverse=True)[1]
        self._resamples = resamples

    def _draws(self) -> Iterator[Integers]:
        rng = np.random.default_rng(0)
        count, everyone = self._group.max() + 1, np.arange(len(self._group))
        for _ in range(self._resamples):
            times = np.bincount(rng.integers(count, size=count), minlength=count)
            yield np.repeat(everyone, times[self._group])

    def bounds(self, statistic: Callable[[Integers], Any]) -> Floats:
        """(3, ...): the value, low and high of a statistic of row numbers, which may be an array."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN")
            low, high = np.nanpercentile([statistic(rows) for rows in self._draws()], (2.5, 97.5), axis=0)
        return np.array([statistic(np.arange(len(self._group))), low, high])

    def estimate(self, statistic: Callable[[Integers], float], n: int | None = None) -> Estimate:
        value, low, high = self.bounds(statistic)
        return Estimate.of(value, low, high, len(self._group) if n is None else n)

    def mean(self, values: Floats | Flags, among: Flags) -> Estimate:
        return self.estimate(lambda rows: metrics.mean(values[rows][among[rows]]), int(among.sum()))

    def share(self, hits: Flags, among: Flags | None = None) -> Estimate:
        """Widened to Wilson's interval where that is wider: resampling 12 of 12 would claim certainty."""
        among = np.ones(len(hits), bool) if among is None else among
        found = self.mean(hits, among)
        if found.value is None or found.low is None or found.high is None:
            return found
        wilson = stats.binomtest(int(hits[among].sum()), found.n).proportion_ci(method="wilson")
        return Estimate.of(found.value, min(found.low, wilson.low), max(found.high, wilson.high), found.n)
