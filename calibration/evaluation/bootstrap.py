"""95% intervals, from resampling whole lesions."""

import warnings
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.calibration import metrics
from edge_uq.schema import FrozenModel

_Z = NormalDist().inv_cdf(0.975)
_MAX_WEIGHTS = 2**23


class Estimate(FrozenModel):
    """A figure, its 95% interval, and the number of images behind it. None where it is undefined."""

    value: float | None
    low: float | None
    high: float | None
    n: int
    lesions: int = Field(default=0, exclude=True)
    """How many separate lesions it rests on, where they were counted."""

    @classmethod
    def of(cls, value: float, low: float, high: float, n: int, lesions: int = 0) -> "Estimate":
        ends = [float(number) if np.isfinite(number) and np.isfinite(value) else None for number in (value, low, high)]
        return cls(value=ends[0], low=ends[1], high=ends[2], n=n, lesions=lesions)

    def widened(self, low: float, high: float) -> "Estimate":
        """Return the estimate with an interval that holds this one too."""
        if self.value is None:
            return self
        ends = [end for end in (self.low, self.high, self.value, low, high) if end is not None]
        return Estimate.of(self.value, min(ends), max(ends), self.n, self.lesions)

    def with_unseen_cases(self, lowest: float = 0) -> "Estimate":
        """Return it widened, each way, by the share of cases that its lesions may all have missed.

        Resampling knows only the cases that occurred. Without this, two bundles that agree on ten lesions would be
        shown to be exactly alike. The figure's own range is from `lowest` to 1.
        """
        if self.value is None:
            return self
        margin = wilson(0, self.lesions)[1]
        return self.widened(max(self.value - margin, lowest), min(self.value + margin, 1))

    def text(self, decimals: int = 3) -> str:
        if self.value is None:
            return "undefined"
        interval = "" if self.low is None else f" [{self.low:.{decimals}f}, {self.high:.{decimals}f}]"
        return f"{self.value:.{decimals}f}{interval}"

    def __str__(self) -> str:
        return self.text()


Figures = dict[str, Estimate]
UNDEFINED = Estimate(value=None, low=None, high=None, n=0)


def wilson(share: float, count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for a share of `count` independent cases, which need not be a whole number."""
    centre, half = share * count + _Z**2 / 2, _Z * (share * (1 - share) * count + _Z**2 / 4) ** 0.5
    return max((centre - half) / (count + _Z**2), 0), min((centre + half) / (count + _Z**2), 1)


class Bootstrap:
    """Every statistic sees the same resamples, so a difference of two is paired."""

    def __init__(self, groups: Sequence[Any] | NDArray[Any], resamples: int = 1000) -> None:
        names, self._group = np.unique(np.asarray(groups), return_inverse=True)
        rng, count = np.random.default_rng(0), len(names)
        times = np.ones((1 + resamples, count), np.uint8)
        for row in times[1:]:
            row[:] = np.bincount(rng.integers(count, size=count), minlength=count)
        self._weights = np.ascontiguousarray(times.T)[self._group]
        """(N, 1 + resamples): how often each image counts, in the set as it is and then in each resample."""

    def lesions(self, among: Flags) -> int:
        """Return the number of separate lesions that these images show."""
        return len(np.unique(self._group[among]))

    def bounds(self, statistic: Callable[[Integers], Any]) -> Floats:
        """Return (3, ...): the value, low and high of a statistic of row numbers, which may be an array."""
        everyone = np.arange(len(self._group))
        found = [statistic(np.repeat(everyone, times)) for times in self._weights.T]
        return _interval(np.moveaxis(np.array(found, float), 0, -1))

    def weighted_bounds(self, statistic: Callable[[Floats], Any]) -> Floats:
        """Return what `bounds` does, far sooner, for a statistic from (N, R) weights to (..., R), as in `metrics`."""
        # As many resamples at a time as fit in memory; up to 8,000 images, that is all.
        step = max(1, _MAX_WEIGHTS // len(self._group))
        blocks = np.hsplit(self._weights, range(step, self._weights.shape[1], step))
        return _interval(np.concatenate([statistic(block.astype(float)) for block in blocks], axis=-1))

    def estimate(self, statistic: Callable[[Integers], float]) -> Estimate:
        value, low, high = self.bounds(statistic)
        return Estimate.of(value, low, high, len(self._group))

    def weighted(self, statistic: Callable[[Floats], Floats], among: Flags | None = None) -> Estimate:
        """Return the estimate of a statistic from (N, R) weights to (R,). `among` marks the images that it rests on."""
        among = np.ones(len(self._group), bool) if among is None else among
        if not among.any():
            return UNDEFINED
        value, low, high = self.weighted_bounds(statistic)
        return Estimate.of(value, low, high, int(among.sum()), self.lesions(among))

    def mean(self, values: Floats | Flags, among: Flags | None = None) -> Estimate:
        return self.weighted(lambda weights: metrics.mean(values, weights, among), among)

    def share(self, hits: Flags, among: Flags | None = None) -> Estimate:
        """Return a share, at least as unsure as Wilson's interval on its lesions: 12 of 12 is not certainty."""
        found = self.mean(hits, among)
        return found if found.value is None else found.widened(*wilson(found.value, found.lesions))


def _interval(found: Floats) -> Floats:
    """Return (3, ...) from (..., 1 + resamples), where the set as it is comes first."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN")
        low, high = np.nanpercentile(found[..., 1:], (2.5, 97.5), axis=-1)
    return np.array([found[..., 0], low, high])
