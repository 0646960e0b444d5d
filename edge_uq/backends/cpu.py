"""The CPU back end: OpenCV draws the views, and single-thread workers run them one by one."""

import threading
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from edge_uq.arrays import Floats, Squares
from edge_uq.backends.protocol import Batch, Capacity, Outputs
from edge_uq.backends.sessions import CPU, open_session
from edge_uq.manifest import Network
from edge_uq.views import paintable, render
from edge_uq.workers import Workers

_MOST_VIEWS = 64
_MOST_ROW_VALUES = 4 * 2**20
# A pass empties the caches, so decoding and judging are cheaper for many images in a row.
_MOST_IMAGES = 32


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
        if self._wide and not self._workers.is_current() and len(squares) * views == 1:
            with self._wide_turn:
                parts = [self._one_view(self._wide, squares[0], batch, 0)]
        else:
            sources = [paintable(square) for square in squares] if views > 1 else squares
            jobs = list(product(sources, range(views)))
            parts = self._workers.share(lambda job: self._one_view(self._narrow, job[0], batch, job[1]), jobs)
        probabilities, features, statistics = zip(*parts, strict=True)
        return Outputs(
            np.concatenate(probabilities).reshape(len(squares), len(batch.view_of), -1),
            np.stack(features[::views]),
            np.stack(statistics[::views]),
        )

    def close(self) -> None:
        self._narrow = self._wide = self._head = None

    def _one_view(self, backbone: Any, source: Floats, batch: Batch, view: int) -> list[Floats]:
        start, stop = batch.view_of.searchsorted((view, view + 1))
        shared = backbone.run(self._shared, {"views": render(source, batch.views[view : view + 1])})
        feed = dict(zip(self._shared, shared, strict=True))
        feed |= {name: masks[start:stop] for name, masks in batch.masks.items()}
        feed["view_of"] = np.zeros(stop - start, np.int64)
        return self._head.run(["probabilities", "features", "statistics"], feed)
