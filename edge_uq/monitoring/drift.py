"""Comparing a set of results with the calibration's baseline. Every comparison is of two shares."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from edge_uq.bundle.store import Bundle
from edge_uq.decision.baseline import Baseline, Levels
from edge_uq.decision.thresholds import Calibration
from edge_uq.decision.verdict import method_calibration
from edge_uq.errors import UsageError
from edge_uq.monitoring.frames import Fault, Frame
from edge_uq.monitoring.stored_results import StoredResult
from edge_uq.sampling.methods import Method

log = logging.getLogger(__name__)

FALSE_ALARMS = 0.01
"""The chance of any alarm on images like the calibration's. The comparisons share it (Bonferroni)."""
MIN_EFFECT = 0.2
"""Cohen's h, as from 50% to 60% or from 1% to 4%. With enough images, any smaller change would raise the alarm too."""


@dataclass(frozen=True)
class Share:
    count: int
    images: int

    @property
    def value(self) -> float:
        return self.count / self.images

    def thinned(self, factor: float) -> "Share":
        """Return about the same share of `factor` times fewer images."""
        images = max(1, round(self.images / factor))
        return Share(round(self.value * images), images)


@dataclass(frozen=True)
class Comparison:
    name: str
    """A verdict, a reason, a label, a score or a fault."""
    above: float | None
    """For a score, the value above which the images are counted."""
    calibration: Share
    field: Share
    design_effect: float = 1
    """How many images are worth one independent one. Photographs of one lesion get like answers."""

    @property
    def p_value(self) -> float:
        return fisher_exact(*(share.thinned(self.design_effect) for share in (self.calibration, self.field)))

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


def design_effect(images: int, lesions: int) -> float:
    """Return how many times the variance of a share grows when lesions have several photographs.

    A lesion's m photographs at worst all agree, and then it is E[m²] / E[m]. Where each is followed by another
    with a fixed chance, m is geometric, and that comes to 2 E[m] - 1.
    """
    return 2 * images / lesions - 1


def compare(frames: Sequence[Frame], bundle: Bundle) -> DriftReport:
    """Return how these frames differ from the bundle's calibration. Each method and T has its own baseline."""
    groups: dict[tuple[str, Method, int | None], list[StoredResult]] = defaultdict(list)
    answered = [frame for frame in frames if isinstance(frame, StoredResult)]
    backends = list(dict.fromkeys(result.backend for result in answered)) or ["cpu"]
    calibrations = {backend: _calibration(bundle, backend) for backend in backends}
    for result in answered:
        # Adaptive sampling stops early on the easy images, so the results of all its T belong together.
        calibration = calibrations[result.backend]
        rule = calibration.stopping if result.method in calibration.adaptive else None
        may_be_adaptive = rule is not None and result.samples in rule.checkpoints
        groups[result.backend, result.method, None if may_be_adaptive else result.samples].append(result)
    comparisons: list[Comparison] = []
    for (backend, method, samples), results in groups.items():
        calibration = calibrations[backend]
        images, found = sum(calibration.class_counts), list[Comparison]()
        prefix = f"{method} on {backend}, T={samples or 'adaptive'}: " if len(groups) > 1 else ""
        if baseline := _baseline(calibration, method, {result.samples for result in results}):
            found += _answers(results, baseline, images, prefix)
        for name, levels in calibration.distance_levels.items():
            scores = [result.ood_scores.get(name) for result in results]
            found += _distribution(f"{prefix}{name} distance", scores, levels, calibration.distance_images)
        # Results name no lesion, so the field is taken to photograph each as often as the calibration did.
        effect = design_effect(images, calibration.lesions or images)
        comparisons += [replace(one, design_effect=effect) for one in found]
    # Calibration takes no unreadable image, and no picture twice.
    none = Share(0, calibrations[backends[0]].distance_images)
    faults = Counter(frame for frame in frames if isinstance(frame, Fault))
    comparisons += [Comparison(f"{fault} frames", None, none, Share(faults[fault], len(frames))) for fault in Fault]
    return DriftReport(comparisons)


def _calibration(bundle: Bundle, backend: str) -> Calibration:
    calibration, _ = bundle.calibration(backend)
    if not (calibration and calibration.distance_levels):
        raise UsageError(f"{bundle.folder}: holds no baseline to compare results with; `edge-uq calibrate` stores one")
    return calibration


def _baseline(calibration: Calibration, method: Method, samples: set[int]) -> Baseline | None:
    """Return the baseline of the results' one T or, if they have several, of adaptive sampling."""
    if not calibration.of_method(method):
        return None
    return method_calibration(calibration, method, None if len(samples) > 1 else min(samples))[0].baseline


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
    if len(known) < len(scores):
        log.warning("%d results have no %s, and are left out of its comparison", len(scores) - len(known), name)
    for value, above in levels if len(known) else ():
        yield Comparison(name, value, Share(above, images), Share(int((known > value).sum()), len(known)))
