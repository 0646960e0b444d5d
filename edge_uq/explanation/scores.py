"""Each score that the verdict rests on, beside its threshold."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from edge_uq.arrays import Floats
from edge_uq.decision import quality, thresholds
from edge_uq.decision.ood_scores import DISTANCES, OOD_SCORES
from edge_uq.decision.thresholds import MethodCalibration
from edge_uq.result import Reason, Result

_QUALITY_NAMES = {
    "too-dark": ("mean level", -1),
    "too-bright": ("share clipped", 1),
    "glare": ("share of glare", 1),
    "blurred": ("sharpness", -1),
    "small-lesion": ("lesion's span, px", -1),
    "low-resolution": ("enlargement", 1),
    "heavily-compressed": ("JPEG step", 1),
    "too-elongated": ("aspect ratio", 1),
    "too-square": ("aspect ratio", -1),
    "soft": ("fine over coarse detail", -1),
}
"""What each check measures, and the sign with which its score holds that. Any other check goes by its own name."""


@dataclass(frozen=True)
class Score:
    name: str
    value: float
    must_be: Literal["at least", "at most", "under"]
    threshold: float | None
    """None where no value would pass."""
    reason: Reason
    """What the result says if it does not pass."""
    passed: bool

    def texts(self) -> tuple[str, str]:
        """Return the value and what it must be, with enough digits to tell it from the threshold and from 1."""
        others = {1.0, self.threshold or 0.0} - {self.value}
        digits = next((n for n in range(3, 17) if all(f"{self.value:.{n}g}" != f"{o:.{n}g}" for o in others)), 17)
        limit = "none would pass" if self.threshold is None else f"{self.must_be} {self.threshold:.{digits}g}"
        return f"{self.value:.{digits}g}", limit


def answer_scores(result: Result, fitted: MethodCalibration, critical: tuple[str, ...]) -> Iterator[Score]:
    """Yield the confidence, the risk if the label could be cleared, and the chance of each other critical class."""
    sure = Reason.UNCERTAIN not in result.reasons
    yield Score("confidence", result.confidence, "at least", fitted.accept_threshold, Reason.UNCERTAIN, sure)
    if critical and result.label not in critical and result.risk is not None and fitted.risk_threshold is not None:
        low = result.risk < fitted.risk_threshold
        yield Score("risk", result.risk, "under", fitted.risk_threshold, Reason.CRITICAL_POSSIBLE, low)
    mean = np.array(list(result.probabilities.values()))
    chances = thresholds.rescale(mean, fitted.slope, np.array(fitted.offsets)).tolist()
    for name, chance, threshold in zip(result.probabilities, chances, fitted.conformal_thresholds, strict=True):
        if name in critical and name != result.label:
            ruled_out = name not in result.prediction_set
            yield Score(f"chance of {name}", chance, "under", threshold, Reason.CRITICAL_POSSIBLE, ruled_out)


def ood_scores(result: Result, limits: dict[str, float]) -> Iterator[Score]:
    for name, threshold in limits.items():
        value, title = result.ood_scores[name], f"{name} distance" if name in DISTANCES else name
        yield Score(title, value, "at most", threshold, OOD_SCORES[name].reason, value <= threshold)


def picture_scores(measured: Floats, limits: dict[str, float]) -> Iterator[Score]:
    """Yield the quality checks, from `quality.measure`'s scores."""
    *scores, highest = measured.tolist()
    usable = highest >= quality.DARKEST_USABLE
    yield Score("highest level", highest, "at least", quality.DARKEST_USABLE, Reason.TOO_DARK, usable)
    for (name, check), score in zip(quality.CHECKS.items(), scores, strict=True):
        if name in limits:
            title, sign = _QUALITY_NAMES.get(name, (name, 1))
            passed = not score > limits[name]
            yield Score(
                title, sign * score, "at most" if sign > 0 else "at least", sign * limits[name], check.reason, passed
            )
