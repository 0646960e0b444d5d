"""When a back end may be freed: after its last call, and never in a forked child."""

import ctypes
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from edge_uq.errors import UsageError, check_same_process

_never_freed: weakref.WeakSet[object] = weakref.WeakSet()


class Lifetime:
    """Counts the calls that are using something, and refuses those that come after its end or from another process."""

    def __init__(self, title: str) -> None:
        self.process, self._title = os.getpid(), title
        self._calls, self._has_ended = 0, False
        self._change = threading.Condition()

    def check_process(self) -> None:
        check_same_process(self.process, self._title)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.check_process()
        with self._change:
            if self._has_ended:
                raise UsageError(f"{self._title} is closed; open another")
            self._calls += 1
        try:
            yield
        finally:
            with self._change:
                self._calls -= 1
                self._change.notify_all()

    def end(self) -> None:
        """Refuse new calls, and wait for those that are running."""
        with self._change:
            self._has_ended = True
            self._change.wait_for(lambda: not self._calls)


def never_free_in_a_child(owner: object) -> None:
    """Freeing an ONNX Runtime session waits for its threads. A forked child has none of them, so it would hang."""
    _never_freed.add(owner)


def _keep_for_ever() -> None:
    # An ordinary reference would be dropped as the interpreter ends.
    for owner in _never_freed:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_for_ever)
