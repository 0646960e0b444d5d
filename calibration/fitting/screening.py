"""The thresholds that no method or T changes: those of the checks of the picture, and of the distances."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from edge_uq.calibration import conformal
from edge_uq.calibration.fitting.by_collection import loosest
from edge_uq.calibration.fitting.measurement import CalibrationOutputs
from edge_uq.data.grouping import GroupedImage
from edge_uq.decision.baseline import Levels, levels
from edge_uq.decision.ood_scores import DISTANCES
from edge_uq.decision.quality import CHECKS
from edge_uq.decision.thresholds import Calibration, Policy
from edge_uq.decision.verdict import Reasons, ood_reasons, picture_faults
from edge_uq.progress import format_names
from edge_uq.result import Reason

log = logging.getLogger(__name__)

_FEW = 0.05
"""While no more of a site's pictures fail a check, they are at fault and not its threshold."""
_FAR = 0.25


@dataclass(frozen=True)
class Screening:
    quality_thresholds: dict[str, float]
    distance_thresholds: dict[str, float]
    disabled_checks: tuple[Reason, ...]

    @classmethod
    def of(cls, calibration: Calibration) -> "Screening":
        return cls(calibration.quality_thresholds, calibration.distance_thresholds, calibration.policy.disabled_checks)

    def faults(self, outputs: CalibrationOutputs) -> Reasons:
        return picture_faults(outputs.quality, self.quality_thresholds, outputs.distances, self.disabled_checks)

    def reasons(self, outputs: CalibrationOutputs) -> Reasons:
        return self.faults(outputs) | ood_reasons(outputs.distances, self.distance_thresholds)


def fit_screening(outputs: CalibrationOutputs, policy: Policy, earlier: Calibration | None = None) -> Screening:
    """Return the thresholds. Images that fail a check of the picture set none for a distance: they would loosen it."""
    checks = Screening(_quality_thresholds(outputs, policy, earlier), {}, policy.disabled_checks)
    unusable = np.any([np.zeros(len(outputs.labels), bool), *checks.faults(outputs).values()], axis=0)
    usable = ~unusable if not unusable.all() else unusable
    distances = {}
    for name in sorted(outputs.distances.keys() & DISTANCES.keys()):
        # Which lesions are unusual does not depend on the camera, so that distance is judged over all collections.
        collections = None if DISTANCES[name].per_class or outputs.collections is None else outputs.collections[usable]
        fit = partial(conformal.robust_threshold, false_alarms=DISTANCES[name].false_alarms)
        distances[name] = float(loosest(fit, outputs.distances[name][usable], collections))
    return Screening(checks.quality_thresholds, distances, policy.disabled_checks)


def distance_levels(outputs: CalibrationOutputs) -> dict[str, Levels]:
    return {name: levels(values) for name, values in outputs.distances.items() if name in DISTANCES}


def report_screening(
    outputs: CalibrationOutputs, images: Sequence[GroupedImage], calibration: Calibration, earlier: Calibration | None
) -> None:
    """Log the pictures that fail a check, and each limit that lies far from the earlier calibration's."""
    for reason, fails in Screening.of(calibration).faults(outputs).items():
        if names := [image.example.name for image, failed in zip(images, fails, strict=True) if failed]:
            log.info("left out as %s (%d): %s", reason, len(names), format_names(names, 10))
    for name, before in (earlier.quality_thresholds if earlier else {}).items():
        now = calibration.quality_thresholds.get(name, before)
        if abs(now - before) > _FAR * abs(before):
            log.warning("the limit of %s moves from %.3g to %.3g to suit these pictures", name, abs(before), abs(now))


def _quality_thresholds(outputs: CalibrationOutputs, policy: Policy, earlier: Calibration | None) -> dict[str, float]:
    """A site's limit is the maker's, unless many of its pictures fail that. It is never stricter than the maker's."""
    fitted = [] if outputs.quality_thresholds is None else outputs.quality_thresholds.tolist()
    found = {}
    for place, (name, limit) in enumerate(zip(CHECKS, fitted, strict=False)):
        if not np.isfinite(limit) or CHECKS[name].reason in policy.disabled_checks:
            continue
        found[name] = limit
        if earlier and outputs.quality is not None and name in earlier.quality_thresholds:
            before = earlier.quality_thresholds[name]
            found[name] = before if (outputs.quality[:, place] > before).mean() <= _FEW else max(before, limit)
    return found
