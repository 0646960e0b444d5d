"""The CPU back end: OpenCV draws the views, and single-thread workers run them a few at a time."""

import functools
import threading
from itertools import chain, product
from typing import Any

import numpy as np

from edge_uq.arrays import Floats, PixelBatch
from edge_uq.backends.onnx_runtime import CPU, open_session, takes_files_in_memory
from edge_uq.backends.protocol import OUTPUTS, Batch, Capacity, Outputs
from edge_uq.backends.thread_pool import ThreadPool
from edge_uq.bundle.manifest import Network
from edge_uq.bundle.store import Bundle
from edge_uq.views import as_rgba, render

_MAX_VIEWS = 64
_MAX_ROW_VALUES = 4 * 2**20
# A pass empties the caches, so all other work is cheaper when done for several images or views in a row.
_MAX_IMAGES, _MAX_IN_A_ROW = 16, 4
_MAX_BATCH_PIXELS = 4 * 160 * 160


class CpuBackend:
    def __init__(self, bundle: Bundle, network: Network, pool: ThreadPool, batched: bool = False) -> None:
        """`batched` runs several small views in one pass. That pays for INT8, whose activations stay in the cache."""
        self._batched = batched
        rows = max(1, _MAX_ROW_VALUES // network.row_size)
        self.capacity = Capacity(_MAX_IMAGES, _MAX_VIEWS, rows)
        self._bundle, self._network, self._pool = bundle, network, pool
        self._narrow, self._head = self._open(network.backbone, network.head)
        self._shared = [output.name for output in self._narrow.get_outputs()]
        self._wide: Any = None
        self._wide_turn = threading.Lock()

    def warm_up(self) -> None:
        """Open a second session, which spreads a lone view over all cores. That pays from about twenty images on."""
        if self._pool.count > 1 and self._wide is None:
            (self._wide,) = self._open(self._network.backbone, threads=self._pool.count)

    def run(self, images: PixelBatch, batch: Batch) -> Outputs:
        views = len(batch.views)
        jobs = list(product([as_rgba(pixels) for pixels in images] if views > 1 else images, range(views)))
        if self._wide and len(jobs) == 1 and not self._pool.is_current():
            with self._wide_turn:
                parts = self._passes(self._wide, jobs, batch)
        else:
            in_a_row = max(1, min(_MAX_IN_A_ROW, len(jobs) // (self._pool.count * (1 if self._batched else 4))))
            runs = [jobs[start : start + in_a_row] for start in range(0, len(jobs), in_a_row)]
            parts = list(chain(*self._pool.share(lambda run: self._passes(self._narrow, run, batch), runs)))
        probabilities, features, statistics = zip(*parts, strict=True)
        return Outputs(
            np.concatenate(probabilities).reshape(len(images), len(batch.view_of), -1),
            np.stack(features[::views]),
            np.stack(statistics[::views]),
        )

    def close(self) -> None:
        self._narrow = self._wide = self._head = None

    def _open(self, *graphs: str, threads: int = 1) -> list[Any]:
        """Given a path, ONNX Runtime maps the weights, and a later write to that file would change the answers."""
        bundle, files = self._bundle, (*graphs, self._network.weights)
        guard = self._network.int8_weight_bits == 8
        session = functools.partial(open_session, provider=CPU, threads=threads, overflow_guard=guard)
        if takes_files_in_memory():
            contents = {name: bundle.read(name) for name in files}
            return [session(bundle.folder / name, contents=contents) for name in graphs]
        with bundle.on_disk(*files) as folder:
            return [session(folder / name) for name in graphs]

    def _passes(self, backbone: Any, jobs: list[tuple[Floats, int]], batch: Batch) -> list[list[Floats]]:
        """Return the probabilities, features and statistics of each image and view."""
        drawn = [render(source, batch.views[view : view + 1]) for source, view in jobs]
        together = max(1, self._batched * _MAX_BATCH_PIXELS // (drawn[0].size // 3))
        shared = []
        for start in range(0, len(drawn), together):
            views = drawn[start] if together == 1 else np.concatenate(drawn[start : start + together])
            outputs = backbone.run(self._shared, {"views": views})
            shared += [[tensor[place : place + 1] for tensor in outputs] for place in range(len(views))]
        found = []
        for (_, view), tensors in zip(jobs, shared, strict=True):
            start, stop = batch.view_of.searchsorted((view, view + 1))
            feed = dict(zip(self._shared, tensors, strict=True))
            feed |= {name: masks[start:stop] for name, masks in batch.masks.items()}
            feed["view_of"] = np.zeros(stop - start, np.int64)
            found.append(self._head.run(OUTPUTS, feed))
        return found
