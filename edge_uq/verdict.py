"""From one image's samples to its result: measures, calibration, and the verdict with its reasons."""

from dataclasses import dataclass, replace

import numpy as np

from edge_uq import measures, thresholds
from edge_uq.arrays import Floats
from edge_uq.distances import Distances
from edge_uq.methods import Method
from edge_uq.result import CalibrationStatus, Reason, Result, Verdict
from edge_uq.thresholds import Calibration, Procedure

# Twelve-bit data in a 16-bit file stays below level 16; resizing overshoots that a little.
_DARKEST_USABLE = 24
_UNFAMILIAR = {"image": Reason.UNFAMILIAR_IMAGE, "lesion": Reason.UNFAMILIAR_LESION}


@dataclass(frozen=True)
class Judge:
    model: str
    backend: str
    classes: tuple[str, ...]
    calibration: Calibration | None
    distances: Distances | None

    def result(self, method: Method, samples: Floats, features: Floats, statistics: Floats, brightest: float) -> Result:
        """`samples` is (T, classes), and finite. `brightest` is the working square's highest level."""
        samples = samples.astype(np.float64)
        mean = samples.mean(axis=0)
        found = measures.paper_scores(samples) | (self.distances.scores(features, statistics) if self.distances else {})
        scores = {name: float(score) for name, score in found.items()}
        limits = self.ood_limits(method, len(samples))
        # Written so that a NaN counts as unfamiliar.
        unfamiliar = [
            _UNFAMILIAR.get(name, Reason.UNFAMILIAR_SPREAD)
            for name, limit in limits.items()
            if not scores[name] <= limit
        ]
        result = Result(
            path=None,
            label=self.classes[mean.argmax()],
            confidence=float(mean.max()),
            probabilities=dict(zip(self.classes, mean.tolist(), strict=True)),
            entropy=scores["entropy"],
            variance=scores.get("variance"),
            bhattacharyya=scores.get("bhattacharyya"),
            mutual_information=float(measures.mutual_information(samples)) if len(samples) > 1 else None,
            ood=bool(unfamiliar),
            ood_scores=scores,
            prediction_set=self._by_probability(mean, self.classes),
            verdict=Verdict.REFER,
            reasons=(*unfamiliar, Reason.UNCALIBRATED),
            samples=len(samples),
            method=method,
            model=self.model,
            backend=self.backend,
            calibration=CalibrationStatus.NONE,
        )
        if self.calibration and method.procedure in self.calibration.procedures:
            result = self._calibrated(result, mean, unfamiliar, self.calibration)
        if brightest < _DARKEST_USABLE:
            return replace(result, verdict=Verdict.RETAKE, reasons=(Reason.TOO_DARK, *result.reasons))
        return result

    def ood_limits(self, method: Method, samples: int) -> dict[str, float]:
        """The scores that set `ood`, each with its limit."""
        if self.calibration is None:
            return {}
        limits = dict(sorted(self.calibration.distance_limits.items()))
        if method.procedure in self.calibration.procedures:
            spread = procedure_for(self.calibration, method, samples)[0].ood_limits
            limits |= {name: limit for name, limit in spread.items() if name == self.calibration.ood_measure}
        return limits

    def _calibrated(self, result: Result, mean: Floats, unfamiliar: list[Reason], calibration: Calibration) -> Result:
        procedure, status = procedure_for(calibration, result.method, result.samples)
        label = np.array(mean.argmax())
        rescaled = thresholds.rescale(mean, procedure.slope, np.array(procedure.offsets))
        confidence = float(thresholds.confidence(rescaled, label))
        in_set = thresholds.prediction_sets(rescaled, label, np.array(procedure.set_floors))
        reasons = [Reason.NEW_CAMERA] * calibration.new_camera + unfamiliar
        if procedure.least_confidence is None or not confidence >= procedure.least_confidence:
            reasons.append(Reason.UNCERTAIN)
        if thresholds.other_critical(in_set, label, np.isin(self.classes, calibration.policy.critical)):
            reasons.append(Reason.CRITICAL_POSSIBLE)
        return replace(
            result,
            confidence=confidence,
            prediction_set=self._by_probability(mean, tuple(np.array(self.classes)[in_set])),
            verdict=Verdict.REFER if reasons else Verdict.ACCEPT,
            reasons=tuple(reasons),
            calibration=status,
        )

    def _by_probability(self, mean: Floats, wanted: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(self.classes[i] for i in np.argsort(-mean, kind="stable") if self.classes[i] in wanted)


def procedure_for(calibration: Calibration, method: Method, samples: int) -> tuple[Procedure, CalibrationStatus]:
    """The calibration of this method at this T or, above the largest that was measured, at the largest."""
    by_samples = calibration.procedures[method.procedure]
    if method.is_sampled and samples > len(by_samples):
        return by_samples[-1], CalibrationStatus.OTHER_T
    inherited = calibration.inherited or calibration.new_camera
    status = CalibrationStatus.INHERITED if inherited else CalibrationStatus.MEASURED
    return by_samples[samples - 1 if method.is_sampled else 0], status
