"""A stream of camera frames, of which only the newest is ever worked on."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from edge_uq.errors import ImageError, UsageError, check_same_process
from edge_uq.imaging.loading import Channels, check_array
from edge_uq.live.change import Scene
from edge_uq.live.stillness import Answer, Frame, Period, StillnessTracker, blank_result
from edge_uq.predictor import Predictor
from edge_uq.result import Verdict
from edge_uq.sampling.methods import Method


class LiveStream:
    """Judges frames on a thread of its own, and gives one verdict for each period in which the picture holds still.

    >>> with LiveStream(predictor, channels="bgr") as stream:
    ...     for frame in camera:
    ...         stream.submit(frame)
    ...         draw(frame, stream.latest)
    """

    def __init__(
        self,
        predictor: Predictor,
        T: int | None = None,
        method: Method | str | None = None,
        *,
        channels: Channels = "rgb",
        hold: float = 0.5,
        on_answer: Callable[[Answer], object] | None = None,
    ) -> None:
        """The picture must be still for `hold` seconds. `on_answer` is called on the stream's thread."""
        self._tracker = StillnessTracker(predictor, T, method, hold, channels)
        self._on_answer, self._process = on_answer, os.getpid()
        self._change = threading.Condition()
        self._period: Period | None = None
        self._waiting: Frame | None = None
        self._latest: Answer | None = None
        self._failure: BaseException | None = None
        self._busy = self._closed = self._lesion_ended = self._patient_ended = False
        self.submitted = self.dropped = self._periods = 0
        self._thread = threading.Thread(target=self._work, name="edge-uq-live", daemon=True)
        self._thread.start()

    def __enter__(self) -> "LiveStream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "a live stream cannot be copied or sent to another process; open it, and its predictor, in the process "
            "that gets the frames"
        )

    def submit(self, frame: NDArray[np.uint8], seconds: float | None = None) -> None:
        """Copy a frame in, in the place of any that still waits. `seconds` is when it was taken; by default, now.

        If the picture has changed, the old answer is gone by the time that this returns.
        """
        pixels, seconds = np.array(frame, order="C"), time.monotonic() if seconds is None else seconds
        with self._locked():
            self._raise_failure()
            if self._closed:
                raise UsageError("the stream is closed; open another")
            try:
                check_array(pixels)
                if not math.isfinite(seconds):
                    raise UsageError(f"seconds must be the time of the frame, not {seconds!r}")
            except (ImageError, UsageError) as fault:
                self._failure, self._period, self._waiting = fault, None, None
                self._change.notify_all()
                return
            is_accepted = self._latest is not None and self._latest.result.verdict is Verdict.ACCEPT
            # Here, and not on the stream's thread, which sees a frame late or never. The comparison is with the
            # period's first frame and not the last one, so that a slow drift ends the period too.
            if not (self._period and self._period.scene.shows_in(pixels, closely=is_accepted)):
                self._period, self._latest = Period(self._periods, Scene(pixels), seconds), None
                self._periods += 1
            self.dropped += self._waiting is not None
            self._waiting = Frame(pixels, seconds, self.submitted, self._period)
            self.submitted += 1
            self._change.notify_all()

    @property
    def latest(self) -> Answer | None:
        """The answer to show over the newest frame, or None while its picture has none yet.

        After a failure this raises, so that no old verdict stays on the screen.
        """
        with self._locked():
            self._raise_failure()
            return self._latest

    def wait(self) -> Answer | None:
        """Return the answer once the newest frame has been worked on."""
        with self._locked():
            self._change.wait_for(lambda: not (self._waiting or self._busy))
            return self.latest

    def next_lesion(self) -> None:
        """Forget the answer, and take all frames until the next call for one lesion: its referral will stand.

        Call it before each lesion, once the camera has left the last. Earlier lesions are still recognised.
        """
        with self._locked():
            self._lesion_ended = True
            self._end_period()

    def next_patient(self) -> None:
        """Forget the answer and the lesions that were referred."""
        with self._locked():
            self._patient_ended = True
            self._end_period()

    def close(self) -> None:
        """End the thread. The predictor stays open."""
        with self._locked():
            self._closed, self._waiting = True, None
            self._change.notify_all()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # Before the lock is taken: a fork may have copied it while the stream's thread held it.
        check_same_process(self._process, "the live stream")
        with self._change:
            yield

    def _end_period(self) -> None:
        self._period = self._latest = self._waiting = None
        self._change.notify_all()

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure.with_traceback(None)

    def _work(self) -> None:
        told: Answer | None = None
        try:
            while frame := self._take():
                answer = self._tracker.step(frame)
                if answer and (answer := self._publish(answer, frame.period, told)) and self._on_answer:
                    self._on_answer(told := answer)
        except BaseException as error:
            with self._change:
                self._failure, self._waiting, self._busy = error, None, False
                self._change.notify_all()

    def _publish(self, answer: Answer, period: Period, told: Answer | None) -> Answer | None:
        """Show the answer unless the camera has moved on. Return what to tell `on_answer`, which last heard `told`."""
        with self._change:
            if period is self._period:
                self._latest = answer
                return answer
            # While the camera outruns the network no answer is in time, and a host would go on showing its last one.
            if told and told.result.samples and told.period < answer.period:
                blank = blank_result(answer.result)
                return replace(answer, result=blank, final=False, period=self._periods - 1, frame=self.submitted - 1)
            return None

    def _take(self) -> Frame | None:
        with self._change:
            self._busy = False
            self._change.notify_all()
            self._change.wait_for(lambda: self._waiting or self._closed)
            # Only now, so that a verdict which was under way counts for the lesion that it was about.
            for memory in self._tracker.memories:
                if self._lesion_ended:
                    memory.next_lesion()
                if self._patient_ended:
                    memory.next_patient()
            self._lesion_ended = self._patient_ended = False
            taken, self._waiting = self._waiting, None
            self._busy = taken is not None
            return taken
