"""From camera frames to answers: provisional ones while the picture moves, and one verdict once it holds still."""

import math
from collections import deque
from dataclasses import dataclass, replace

import cv2
import numpy as np

from edge_uq.arrays import Floats
from edge_uq.decision.verdict import verdict_for
from edge_uq.errors import UsageError
from edge_uq.imaging.loading import InputImage
from edge_uq.predictor import Predictor
from edge_uq.result import Reason, Result, Verdict
from edge_uq.sampling.methods import DEFAULT_T, Method

# On HAM10000's stopping images, a shift by 2% of the side changed a picture by about 0.16, and no two lesions lay
# nearer than 0.44.
_MAX_CHANGE = 0.3
# There, turning and shifting a lesion moved its colours by about 2 levels, and 1% of the pairs lay within 8.
_SAME_COLOURS = 8
_MAX_REMEMBERED = 8


@dataclass(frozen=True)
class Answer:
    result: Result
    final: bool
    """The one verdict of its period. Any other answer is provisional, and never `accept`."""
    period: int
    """Goes up whenever the picture has changed."""
    frame: int
    """The frame that was judged, counted from 0 over all that were handed in."""


class StillnessTracker:
    """A stream's decisions, without its thread."""

    def __init__(self, predictor: Predictor, T: int | None, method: Method | str | None, hold: float) -> None:
        if not 0 <= hold < math.inf:
            raise UsageError(f"hold must be a number of seconds, not {hold!r}")
        settings = predictor.settings(T, method)
        largest = predictor.decision_rule.max_calibrated_samples(settings.method) or DEFAULT_T
        if T is not None and settings.method.is_sampled and largest < T:
            raise UsageError(f"a live verdict needs a calibrated T, and {predictor.name} has them up to {largest}")
        self._T = None if settings.rule else min(settings.samples, largest)
        self._predictor, self._method, self._hold = predictor, settings.method, hold
        self._first: Floats | None = None
        self._period, self._since, self._decided = -1, 0.0, False
        self._referred: deque[Floats] = deque(maxlen=_MAX_REMEMBERED)

    def step(self, image: InputImage, time: float, frame: int) -> Answer | None:
        """Return None while the period's verdict stands."""
        small = cv2.resize(image.pixels, (32, 32), interpolation=cv2.INTER_AREA).astype(np.float32)
        # Against the period's first frame, not the last one, so that a slow drift ends the period too.
        if self._first is None or _change(self._first, small) > _MAX_CHANGE:
            self._first, self._since, self._decided = small, time, False
            self._period += 1
        if self._decided:
            return None
        result = self._predictor.predict(image, method=Method.SINGLE)
        # A picture that must be retaken uses up no try: the focus or the light may yet settle.
        if time - self._since < self._hold or result.verdict is Verdict.RETAKE:
            return Answer(_withheld(result, Reason.PROVISIONAL), False, self._period, frame)
        result = self._predictor.predict(image, self._T, self._method)
        # A hand cannot hold still for long, so one lesion gets many periods. Each would be another try at `accept`.
        colours = np.quantile(small.reshape(-1, 3), np.linspace(0.05, 0.95, 10), axis=0)
        if any(np.abs(colours - earlier).mean() < _SAME_COLOURS for earlier in self._referred):
            result = _withheld(result, Reason.REFERRED_BEFORE)
        elif result.verdict is Verdict.REFER:
            self._referred.append(colours)
        self._decided = True
        return Answer(result, True, self._period, frame)

    def forget(self) -> None:
        self._first = None
        self._referred.clear()


def _change(first: Floats, now: Floats) -> float:
    """Return the mean difference as a share of the picture's contrast, so that faint lesions are told apart too."""
    return float(np.abs(first - now).mean() / (np.abs(first - first.mean(axis=(0, 1))).mean() + 2))


def _withheld(result: Result, reason: Reason) -> Result:
    reasons = (*result.reasons, reason)
    return replace(result, verdict=verdict_for(reasons), reasons=reasons)
