"""Keeping a forked child from freeing its parent's back ends."""

import ctypes
import os
import weakref

_parents_own: weakref.WeakSet[object] = weakref.WeakSet()


def never_free_in_a_child(owner: object) -> None:
    """Freeing an ONNX Runtime session waits for its threads. A forked child has none of them, so it would hang."""
    _parents_own.add(owner)


def _keep_for_ever() -> None:
    # An ordinary reference would be dropped as the interpreter ends.
    for owner in _parents_own:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_for_ever)
