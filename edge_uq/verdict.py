"""From one image's samples to its result: measures, calibration, and the verdict with its reasons."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from edge_uq import measures, quality, thresholds
from edge_uq.arrays import Floats
from edge_uq.distances import Distances
from edge_uq.methods import Method
from edge_uq.result import CalibrationStatus, Reason, Result, Verdict
from edge_uq.stopping import StoppingRule
from edge_uq.thresholds import Calibration, Procedure

UNFAMILIAR = {"image": Reason.UNFAMILIAR_IMAGE, "lesion": Reason.UNFAMILIAR_LESION}


@dataclass(frozen=True)
class Judge:
    model: str
    backend: str
    classes: tuple[str, ...]
    calibration: Calibration | None
    distances: Distances | None

    def result(
        self,
        method: Method,
        samples: Floats,
        features: Floats,
        statistics: Floats,
        picture: Floats,
        adaptive: bool = False,
    ) -> Result:
        """`samples` is (T, classes), and finite. `picture` is from `quality.measure`.

        `adaptive` says that the calibration's stopping rule chose T.
        """
        count = None if adaptive else len(samples)
        samples = samples.astype(np.float64)
        mean = samples.mean(axis=0)
        found = measures.paper_scores(samples) | (self.distances.scores(features, statistics) if self.distances else {})
        scores = {name: float(score) for name, score in found.items()}
        limits = self.ood_limits(method, count)
        # Written so that a NaN counts as unfamiliar.
        unfamiliar = [
            UNFAMILIAR.get(name, Reason.UNFAMILIAR_SPREAD)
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
            result = self._calibrated(result, mean, count, unfamiliar, self.calibration)
        if faults := quality.faults(picture, self.calibration.quality_limits if self.calibration else {}):
            return replace(result, verdict=Verdict.RETAKE, reasons=(*faults, *result.reasons))
        return result

    def stopping_rule(self, method: Method) -> StoppingRule | None:
        """None where adaptive sampling was not calibrated."""
        return self.calibration.stopping if self.calibration and method in self.calibration.adaptive else None

    def largest_samples(self, method: Method) -> int:
        """The largest T that was calibrated, or 0."""
        return len(self.calibration.procedures.get(method.procedure, ())) if self.calibration else 0

    def ood_limits(self, method: Method, samples: int | None) -> dict[str, float]:
        """The scores that set `ood`, each with its limit. No `samples` means adaptive sampling."""
        if self.calibration is None:
            return {}
        limits = dict(sorted(self.calibration.distance_limits.items()))
        if method.procedure in self.calibration.procedures:
            spread = procedure_for(self.calibration, method, samples)[0].ood_limits
            limits |= {name: limit for name, limit in spread.items() if name == self.calibration.ood_measure}
        return limits

    def _calibrated(
        self, result: Result, mean: Floats, count: int | None, unfamiliar: list[Reason], calibration: Calibration
    ) -> Result:
        procedure, status = procedure_for(calibration, result.method, count)
        label = np.array(mean.argmax())
        rescaled = thresholds.rescale(mean, procedure.slope, np.array(procedure.offsets))
        confidence = float(thresholds.confidence(rescaled, label))
        in_set = thresholds.prediction_sets(rescaled, label, np.array(procedure.set_floors))
        reasons = [Reason.NEW_CAMERA] * calibration.new_camera + unfamiliar
        if procedure.least_confidence is None or not confidence >= procedure.least_confidence:
            reasons.append(Reason.UNCERTAIN)
        critical = np.array([name in calibration.policy.critical for name in self.classes])
        if thresholds.other_critical(in_set, label, critical):
            reasons.append(Reason.CRITICAL_POSSIBLE)
        return replace(
            result,
            confidence=confidence,
            prediction_set=self._by_probability(mean, tuple(compress(self.classes, in_set))),
            verdict=Verdict.REFER if reasons else Verdict.ACCEPT,
            reasons=tuple(reasons),
            calibration=status,
        )

    def _by_probability(self, mean: Floats, wanted: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(self.classes[i] for i in np.argsort(-mean, kind="stable") if self.classes[i] in wanted)


def procedure_for(calibration: Calibration, method: Method, samples: int | None) -> tuple[Procedure, CalibrationStatus]:
    """The calibration of this method at this T or, above the largest that was measured, at the largest.

    No `samples` means adaptive sampling.
    """
    inherited = calibration.inherited or calibration.new_camera
    status = CalibrationStatus.INHERITED if inherited else CalibrationStatus.MEASURED
    if samples is None:
        return calibration.adaptive[method], status
    by_samples = calibration.procedures[method.procedure]
    if method.is_sampled and samples > len(by_samples):
        return by_samples[-1], CalibrationStatus.OTHER_T
    return by_samples[samples - 1 if method.is_sampled else 0], status
