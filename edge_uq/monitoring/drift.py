"""Comparing a set of results with the calibration's baseline. Every comparison is of two shares."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from edge_uq.bundle.store import Bundle
from edge_uq.decision.baseline import Baseline, Levels
from edge_uq.decision.thresholds import Calibration
from edge_uq.decision.verdict import method_calibration
from edge_uq.errors import UsageError
from edge_uq.monitoring.stored_results import StoredResult
from edge_uq.sampling.methods import Method

FALSE_ALARMS = 0.01
"""The chance of any alarm on independent images like the calibration's. The comparisons share it (Bonferroni)."""
MIN_EFFECT = 0.2
"""Cohen's h, as from 50% to 60% or from 1% to 4%. With enough images, any smaller change would raise the alarm too."""


@dataclass(frozen=True)
class Share:
    count: int
    images: int

    @property
    def value(self) -> float:
        return self.count / self.images


@dataclass(frozen=True)
class Comparison:
    name: str
    """A verdict, a reason, a label or a score."""
    above: float | None
    """For a score, the value above which the images are counted."""
    calibration: Share
    field: Share

    @property
    def p_value(self) -> float:
        return fisher_exact(self.calibration, self.field)

    @property
    def effect(self) -> float:
        """Cohen's h."""
        return 2 * abs(math.asin(math.sqrt(self.field.value)) - math.asin(math.sqrt(self.calibration.value)))


@dataclass(frozen=True)
class DriftReport:
    comparisons: list[Comparison]

    def drifted(self, comparison: Comparison) -> bool:
        return comparison.effect >= MIN_EFFECT and comparison.p_value < FALSE_ALARMS / len(self.comparisons)

    @property
    def alarm(self) -> bool:
        return any(map(self.drifted, self.comparisons))


def fisher_exact(first: Share, second: Share) -> float:
    """Return the two-sided p-value of Fisher's exact test, as twice the smaller tail."""

    def log_choose(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    total = first.count + second.count
    counts = range(max(0, total - second.images), min(total, first.images) + 1)
    ways = np.array([log_choose(first.images, k) + log_choose(second.images, total - k) for k in counts])
    chances, place = np.exp(ways - log_choose(first.images + second.images, total)), first.count - counts.start
    return min(1.0, 2 * float(min(chances[: place + 1].sum(), chances[place:].sum())))


def compare(results: Sequence[StoredResult], bundle: Bundle) -> DriftReport:
    """Return how this bundle's results differ from its calibration's. Each method is compared with its own baseline."""
    groups: dict[tuple[str, Method], list[StoredResult]] = defaultdict(list)
    for result in results:
        groups[result.backend, result.method].append(result)
    comparisons: list[Comparison] = []
    for (backend, method), own in groups.items():
        calibration, _ = bundle.calibration(backend)
        if not (calibration and calibration.distance_levels):
            raise UsageError(
                f"{bundle.folder}: holds no baseline to compare results with; `edge-uq calibrate` stores one"
            )
        prefix = f"{method} on {backend}: " * (len(groups) > 1)
        if baseline := _baseline(calibration, method, Counter(result.samples for result in own)):
            comparisons += _answers(own, baseline, sum(calibration.class_counts), prefix)
        for name, levels in calibration.distance_levels.items():
            scores = [result.ood_scores.get(name) for result in own]
            comparisons += _distribution(f"{prefix}{name} distance", scores, levels, calibration.distance_images)
    return DriftReport(comparisons)


def _baseline(calibration: Calibration, method: Method, samples: Counter[int]) -> Baseline | None:
    """Return the baseline of adaptive sampling if the results' T vary as it varies them, or else of the commonest T."""
    if method.calibration_key not in calibration.by_method:
        return None
    stops = set(calibration.stopping.checkpoints) if calibration.stopping and method in calibration.adaptive else set()
    adaptive = len(samples) > 1 and set(samples) <= stops
    return method_calibration(calibration, method, None if adaptive else samples.most_common(1)[0][0])[0].baseline


def _answers(results: Sequence[StoredResult], baseline: Baseline, images: int, prefix: str) -> Iterator[Comparison]:
    for field, expected in baseline.counts.items():
        values = (getattr(result, field) for result in results)
        found = Counter(str(one) for value in values for one in (value if isinstance(value, tuple) else [value]))
        for value in dict.fromkeys([*expected, *found]):
            shares = Share(expected.get(value, 0), images), Share(found[value], len(results))
            yield Comparison(f"{prefix}{field.removesuffix('s')} {value}", None, *shares)
    for name, levels in baseline.scores.items():
        yield from _distribution(prefix + name, [getattr(result, name) for result in results], levels, images)


def _distribution(name: str, scores: Sequence[float | None], levels: Levels, images: int) -> Iterator[Comparison]:
    known = np.array([score for score in scores if score is not None])
    for value, above in levels if len(known) else ():
        yield Comparison(name, value, Share(above, images), Share(int((known > value).sum()), len(known)))
