"""The threads that do a predictor's decoding and its passes on the CPU."""

import os
from concurrent.futures import ThreadPoolExecutor

# Each worker holds one view's activations, so this also bounds the memory.
_MOST_BY_DEFAULT = 8


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_BY_DEFAULT)


class Workers(ThreadPoolExecutor):
    """One pool for all the work, so that `count` limits the cores that it takes."""

    def __init__(self, count: int | None = None) -> None:
        self.count = count or usable_cores()
        super().__init__(self.count, "edge-uq")
