"""The CPU back end: OpenCV draws the views, and single-thread workers run them one by one."""

import threading
from itertools import chain, product
from pathlib import Path
from typing import Any

import numpy as np

from edge_uq.arrays import Floats, Squares
from edge_uq.backends.protocol import OUTPUTS, Batch, Capacity, Outputs
from edge_uq.backends.sessions import CPU, open_session
from edge_uq.manifest import Network
from edge_uq.views import paintable, render
from edge_uq.workers import Workers

_MOST_VIEWS = 64
_MOST_ROW_VALUES = 4 * 2**20
# A pass empties the caches, so all other work is cheaper when done for several images or views in a row.
_MOST_IMAGES, _MOST_IN_A_ROW = 32, 4


class CpuBackend:
    def __init__(self, folder: Path, network: Network, workers: Workers) -> None:
        rows = max(1, _MOST_ROW_VALUES // network.row_size)
        self.capacity = Capacity(_MOST_IMAGES, _MOST_VIEWS, rows)
        self._graph, self._workers = folder / network.backbone, workers
        self._narrow = open_session(self._graph, CPU)
        self._head = open_session(folder / network.head, CPU)
        self._shared = [output.name for output in self._narrow.get_outputs()]
        self._wide: Any = None
        self._wide_turn = threading.Lock()

    def widen(self) -> None:
        """Open a second session, which spreads a lone view over all cores. That pays from about twenty images on."""
        if self._workers.count > 1 and self._wide is None:
            self._wide = open_session(self._graph, CPU, self._workers.count)

    def run(self, squares: Squares, batch: Batch) -> Outputs:
        views = len(batch.views)
        jobs = list(product([paintable(square) for square in squares] if views > 1 else squares, range(views)))
        if self._wide and len(jobs) == 1 and not self._workers.is_current():
            with self._wide_turn:
                parts = self._passes(self._wide, jobs, batch)
        else:
            in_a_row = max(1, min(_MOST_IN_A_ROW, len(jobs) // (4 * self._workers.count)))
            runs = [jobs[start : start + in_a_row] for start in range(0, len(jobs), in_a_row)]
            parts = list(chain(*self._workers.share(lambda run: self._passes(self._narrow, run, batch), runs)))
        probabilities, features, statistics = zip(*parts, strict=True)
        return Outputs(
            np.concatenate(probabilities).reshape(len(squares), len(batch.view_of), -1),
            np.stack(features[::views]),
            np.stack(statistics[::views]),
        )

    def close(self) -> None:
        self._narrow = self._wide = self._head = None

    def _passes(self, backbone: Any, jobs: list[tuple[Floats, int]], batch: Batch) -> list[list[Floats]]:
        """For each image and view: probabilities, features and statistics."""
        drawn = [render(source, batch.views[view : view + 1]) for source, view in jobs]
        shared = [backbone.run(self._shared, {"views": views}) for views in drawn]
        found = []
        for (_, view), tensors in zip(jobs, shared, strict=True):
            start, stop = batch.view_of.searchsorted((view, view + 1))
            feed = dict(zip(self._shared, tensors, strict=True))
            feed |= {name: masks[start:stop] for name, masks in batch.masks.items()}
            feed["view_of"] = np.zeros(stop - start, np.int64)
            found.append(self._head.run(OUTPUTS, feed))
        return found
