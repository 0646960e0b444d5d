"""A stream of camera frames, of which only the newest is ever worked on."""

import threading
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from edge_uq.errors import UsageError
from edge_uq.imaging.loading import Channels, load_input_image
from edge_uq.live.stillness import Answer, StillnessTracker
from edge_uq.predictor import Predictor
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
        self._tracker = StillnessTracker(predictor, T, method, hold)
        self._spec, self._channels, self._on_answer = predictor.bundle.manifest.input, channels, on_answer
        self._change = threading.Condition()
        self._waiting: tuple[NDArray[np.uint8], float, int] | None = None
        self._latest: Answer | None = None
        self._failure: BaseException | None = None
        self._busy = self._closed = self._forget = False
        self.submitted = self.dropped = 0
        self._thread = threading.Thread(target=self._work, name="edge-uq-live", daemon=True)
        self._thread.start()

    def __enter__(self) -> "LiveStream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, frame: NDArray[np.uint8], seconds: float | None = None) -> None:
        """Copy a frame in, in the place of any that still waits. `seconds` is when it was taken; by default, now."""
        frame = np.array(frame)
        with self._change:
            self._raise_failure()
            if self._closed:
                raise UsageError("the stream is closed; open another")
            self.dropped += self._waiting is not None
            self._waiting = frame, time.monotonic() if seconds is None else seconds, self.submitted
            self.submitted += 1
            self._change.notify_all()

    @property
    def latest(self) -> Answer | None:
        """The answer to show. After a failure this raises, so that no old verdict stays on the screen."""
        with self._change:
            self._raise_failure()
            return self._latest

    def wait(self) -> Answer | None:
        """Return the answer once the newest frame has been worked on."""
        with self._change:
            self._change.wait_for(lambda: not (self._waiting or self._busy))
        return self.latest

    def next_patient(self) -> None:
        """Forget the answer and the lesions that were referred."""
        with self._change:
            self._forget, self._latest, self._waiting = True, None, None
            self._change.notify_all()

    def close(self) -> None:
        """End the thread. The predictor stays open."""
        with self._change:
            self._closed, self._waiting = True, None
            self._change.notify_all()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure.with_traceback(None)

    def _work(self) -> None:
        try:
            while taken := self._take():
                frame, seconds, number = taken
                answer = self._tracker.step(load_input_image(frame, self._spec, self._channels), seconds, number)
                with self._change:
                    answer = None if self._forget else answer
                    self._latest = answer or self._latest
                if answer and self._on_answer:
                    self._on_answer(answer)
        except BaseException as error:
            with self._change:
                self._failure, self._waiting, self._busy = error, None, False
                self._change.notify_all()

    def _take(self) -> tuple[NDArray[np.uint8], float, int] | None:
        with self._change:
            self._busy = False
            self._change.notify_all()
            self._change.wait_for(lambda: self._waiting or self._closed)
            if self._forget:
                self._tracker.forget()
            taken, self._waiting, self._forget = self._waiting, None, False
            self._busy = taken is not None
            return taken
