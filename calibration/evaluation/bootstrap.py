"""95% intervals, from resampling whole lesions."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.calibration import metrics
from edge_uq.schema import FrozenModel

RESAMPLES = 1000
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
        known = [float(number) if np.isfinite(number) and np.isfinite(value) else None for number in (value, low, high)]
        return cls(value=known[0], low=known[1], high=known[2], n=n, lesions=lesions)

    @classmethod
    def from_bounds(cls, bounds: Floats, n: int, lesions: int = 0) -> "Estimate":
        """`bounds` is (3,): the value, low and high."""
        return cls.of(bounds[0], bounds[1], bounds[2], n, lesions)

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

    def __init__(self, groups: Sequence[Any] | NDArray[Any], resamples: int = RESAMPLES) -> None:
        self._group = np.unique(np.asarray(groups), return_inverse=True)[1]
        self._resamples = resamples

    def lesions(self, among: Flags) -> int:
        """Return the number of separate lesions that these images show."""
        return len(np.unique(self._group[among]))

    def bounds(self, statistic: Callable[[Integers], Any]) -> Floats:
        """Return (3, ...): the value, low and high of a statistic of row numbers, which may be an array."""
        everyone = np.arange(len(self._group))
        found = [statistic(np.repeat(everyone, times[self._group])) for times in self._times]
        return _interval(np.moveaxis(np.array(found, float), 0, -1))

    def weighted_bounds(self, statistic: Callable[[Floats], Any]) -> Floats:
        """Return what `bounds` does, far sooner, for a statistic from (N, R) weights to (..., R), as in `metrics`."""
        return _interval(np.concatenate([statistic(weights) for weights in self._weights()], axis=-1))

    def estimate(self, statistic: Callable[[Integers], float], n: int | None = None) -> Estimate:
        return Estimate.from_bounds(self.bounds(statistic), len(self._group) if n is None else n)

    def weighted(self, statistic: Callable[[Floats], Floats], among: Flags | None = None) -> Estimate:
        """Return the estimate of a statistic from (N, R) weights to (R,). `among` marks the images that it rests on."""
        among = np.ones(len(self._group), bool) if among is None else among
        if not among.any():
            return UNDEFINED
        return Estimate.from_bounds(self.weighted_bounds(statistic), int(among.sum()), self.lesions(among))

    def mean(self, values: Floats | Flags, among: Flags | None = None) -> Estimate:
        return self.weighted(lambda weights: metrics.mean(values, weights, among), among)

    def share(self, hits: Flags, among: Flags | None = None) -> Estimate:
        """Return a share, at least as unsure as Wilson's interval on its lesions: 12 of 12 is not certainty."""
        found = self.mean(hits, among)
        return found if found.value is None else found.widened(*wilson(found.value, found.lesions))

    @cached_property
    def _times(self) -> NDArray[np.uint8]:
        """(1 + resamples, lesions): how often each lesion counts, in the set as it is and then in each resample."""
        rng, count = np.random.default_rng(0), self._group.max() + 1
        times = np.ones((1 + self._resamples, count), np.uint8)
        for row in times[1:]:
            row[:] = np.bincount(rng.integers(count, size=count), minlength=count)
        return times

    @cached_property
    def _first_weights(self) -> Floats:
        return self._block(0)

    def _block(self, start: int) -> Floats:
        step = max(1, _MAX_WEIGHTS // len(self._group))
        return np.ascontiguousarray(self._times[start : start + step].T)[self._group].astype(float)

    def _weights(self) -> Iterator[Floats]:
        """Yield (N, R) weights for as many resamples at a time as fit in memory; up to 8,000 images, that is all."""
        yield self._first_weights
        step = self._first_weights.shape[1]
        yield from map(self._block, range(step, len(self._times), step))


def _interval(found: Floats) -> Floats:
    """Return (3, ...) from (..., 1 + resamples), where the set as it is comes first."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN")
        low, high = np.nanpercentile(found[..., 1:], (2.5, 97.5), axis=-1)
    return np.array([found[..., 0], low, high])
