"""The CPU back end: OpenCV draws the views, and single-thread workers run them one by one."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from edge_uq.arrays import Floats, Square
from edge_uq.backends.protocol import Batch, Outputs
from edge_uq.backends.sessions import CPU, open_session
from edge_uq.manifest import Network
from edge_uq.views import render

# Each worker holds one view's activations, so this also bounds the memory.
_MOST_THREADS = 8


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_THREADS)


class CpuBackend:
    def __init__(self, folder: Path, network: Network, threads: int | None = None) -> None:
        threads = threads or usable_cores()
        self._narrow = open_session(folder / network.backbone, CPU)
        # One view alone cannot be shared out between workers, so it gets a session that uses all cores.
        self._wide = open_session(folder / network.backbone, CPU, threads) if threads > 1 else self._narrow
        self._head = open_session(folder / network.head, CPU)
        self._shared = [output.name for output in self._narrow.get_outputs()]
        self._workers = ThreadPoolExecutor(threads, "edge-uq")

    def run(self, square: Square, batch: Batch) -> Outputs:
        source = square.astype(np.float32)
        if len(batch.views) == 1:
            return self._one_view(self._wide, source, batch, 0)
        parts = list(
            self._workers.map(lambda v: self._one_view(self._narrow, source, batch, v), range(len(batch.views)))
        )
        return Outputs(np.concatenate([part.probabilities for part in parts]), parts[0].features, parts[0].statistics)

    def _one_view(self, backbone: Any, source: Floats, batch: Batch, view: int) -> Outputs:
        start, stop = np.searchsorted(batch.view_of, (view, view + 1))
        shared = backbone.run(None, {"views": render(source, batch.views[view : view + 1])})
        feed = dict(zip(self._shared, shared, strict=True))
        feed |= {name: masks[start:stop] for name, masks in batch.masks.items()}
        feed["view_of"] = np.zeros(stop - start, np.int64)
        return Outputs(*self._head.run(["probabilities", "features", "statistics"], feed))
