"""From camera frames to answers: provisional ones while the picture moves, and one verdict once it holds still."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from edge_uq.arrays import Pixels
from edge_uq.decision.verdict import verdict_for
from edge_uq.errors import UsageError
from edge_uq.imaging.input_spec import Box
from edge_uq.imaging.loading import Channels, load_input_image
from edge_uq.live.change import Scene
from edge_uq.live.memory import LesionMemory
from edge_uq.live.preview import preview
from edge_uq.live.recognition import Appearance
from edge_uq.predictor import Predictor
from edge_uq.result import CalibrationStatus, Reason, Result, Verdict
from edge_uq.sampling.methods import DEFAULT_T, Method

_SECONDS_BETWEEN_FULL_CHECKS = 0.5


@dataclass(frozen=True)
class Answer:
    result: Result
    final: bool
    """The one verdict of its period. Any other answer is provisional, and never `accept`."""
    period: int
    """Goes up whenever the picture has changed."""
    frame: int
    """The frame that was judged, counted from 0 over all that were handed in."""
    field_of_view: Box
    """The part of that frame that the network was shown, as (left, top, right, bottom), to within a few pixels."""


class Period(NamedTuple):
    """A stretch of frames that show the same picture."""

    number: int
    scene: Scene
    since: float


class Frame(NamedTuple):
    pixels: Pixels
    seconds: float
    number: int
    period: Period


class StillnessTracker:
    """A stream's decisions, without its thread."""

    def __init__(
        self, predictor: Predictor, T: int | None, method: Method | str | None, hold: float, channels: Channels
    ) -> None:
        if not 0 <= hold < math.inf:
            raise UsageError(f"hold must be a number of seconds, not {hold!r}")
        settings = predictor.settings(T, method)
        largest = predictor.decision_rule.max_calibrated_samples(settings.method) or DEFAULT_T
        if T is not None and settings.method.is_sampled and largest < T:
            raise UsageError(f"a live verdict needs a calibrated T, and {predictor.name} has them up to {largest}")
        self._T = None if settings.rule else min(settings.samples, largest)
        self._predictor, self._method, self._hold = predictor, settings.method, hold
        self._spec, self._channels = predictor.bundle.manifest.input, channels
        self._decided: Period | None = None
        self._sent_back = -math.inf
        calibration = predictor.decision_rule.calibration
        self._critical = calibration.policy.critical if calibration else ()
        self._referred, self._accepted_as_critical = LesionMemory(), LesionMemory()
        self.memories = (self._referred, self._accepted_as_critical)

    def step(self, frame: Frame) -> Answer | None:
        """Return None while the period's verdict stands."""
        if frame.period is self._decided:
            return None
        reduced, shown = preview(frame.pixels, self._spec, self._channels)
        answer = partial(Answer, period=frame.period.number, frame=frame.number, field_of_view=shown)
        is_still = frame.seconds - frame.period.since >= self._hold
        # A preview's scores are only near the frame's own. Its `retake` spares the work on every pixel for a moment,
        # and must not bar the verdict for good.
        if not is_still or abs(frame.seconds - self._sent_back) < _SECONDS_BETWEEN_FULL_CHECKS:
            result = self._predictor.predict(reduced, method=Method.SINGLE)
            if not is_still or result.verdict is Verdict.RETAKE:
                return answer(_withheld(result, Reason.PROVISIONAL), False)
        image = load_input_image(frame.pixels, self._spec, self._channels)
        result = self._predictor.predict(image, method=Method.SINGLE)
        # A picture that must be retaken uses up no try: the focus or the light may yet settle.
        if result.verdict is Verdict.RETAKE:
            self._sent_back = frame.seconds
            return answer(_withheld(result, Reason.PROVISIONAL), False)
        self._decided = frame.period
        return answer(self._held_to_earlier(self._predictor.predict(image, self._T, self._method), frame), True)

    def _held_to_earlier(self, result: Result, frame: Frame) -> Result:
        """A hand cannot hold still for long, so one lesion gets many periods. Each would be another try at `accept`."""
        appearance = Appearance(frame.pixels[frame.period.scene.field])
        is_accepted, is_critical = result.verdict is Verdict.ACCEPT, result.label in self._critical
        was_referred = self._referred.see(appearance, remember=result.verdict is Verdict.REFER)
        # Selective classification can accept a cancer as a cancer. A later try may say so again, but may not clear it.
        was_critical = self._accepted_as_critical.see(appearance, remember=is_accepted and is_critical)
        if was_referred or (was_critical and is_accepted and not is_critical):
            return _withheld(result, Reason.REFERRED_BEFORE)
        return result


def blank_result(like: Result) -> Result:
    """Return a provisional result of the same model that says nothing of any picture: it rests on no samples."""
    classes = tuple(like.probabilities)
    return Result(
        path=None,
        label=classes[0],
        confidence=1 / len(classes),
        probabilities=dict.fromkeys(classes, 1 / len(classes)),
        raw_probabilities=dict.fromkeys(classes, 1 / len(classes)),
        entropy=math.log(len(classes)),
        variance=None,
        bhattacharyya=None,
        mutual_information=None,
        ood=False,
        ood_scores={},
        prediction_set=classes,
        verdict=Verdict.REFER,
        reasons=(Reason.PROVISIONAL,),
        samples=0,
        method=Method.SINGLE,
        model=like.model,
        backend=like.backend,
        calibration=CalibrationStatus.NONE,
        bundle_sha256=like.bundle_sha256,
    )


def _withheld(result: Result, reason: Reason) -> Result:
    reasons = (*result.reasons, reason)
    return replace(result, verdict=verdict_for(reasons), reasons=reasons)
