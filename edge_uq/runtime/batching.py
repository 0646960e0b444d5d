"""Which passes a request for samples needs, and their views and masks, in batches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from edge_uq.arrays import Integers
from edge_uq.backends.protocol import Batch, Capacity
from edge_uq.bundle.manifest import SOBOL_FILE
from edge_uq.bundle.store import Bundle
from edge_uq.sampling.masks import draw_masks
from edge_uq.sampling.methods import Method, Rows
from edge_uq.views import make_views, sobol_points, with_symmetries_in_turn


class Step(NamedTuple):
    network: int
    rows: Integers
    batch: Batch


class BatchPlanner:
    def __init__(self, bundle: Bundle) -> None:
        self._manifest = bundle.manifest
        self._points = bundle.tensors(SOBOL_FILE)["points"]

    def parts(self, methods: Sequence[Method], numbers: range) -> list[Rows]:
        """Return the plain pass if the samples start here, then each method's passes."""
        plain = Rows.of(Method.TTA, range(0 if numbers.start else 1), 1)
        return [plain, *(Rows.of(method, numbers, len(self._manifest.networks)) for method in methods)]

    def steps(self, methods: Sequence[Method], numbers: range, seed: int, capacity: Capacity) -> Iterator[Step]:
        """Yield each network's rows of the joined parts, in order of view, cut to the capacity."""
        rows = Rows.joined(self.parts(methods, numbers))
        for network in range(len(self._manifest.networks)):
            remaining = np.flatnonzero(rows.network == network)
            remaining = remaining[np.argsort(rows.view[remaining], kind="stable")]
            while len(remaining):
                views_so_far = np.unique(rows.view[remaining], return_inverse=True)[1]
                count = min(capacity.rows, int((views_so_far < capacity.views).sum()))
                yield Step(network, remaining[:count], self._batch(rows, network, remaining[:count], seed))
                remaining = remaining[count:]

    def _batch(self, rows: Rows, network: int, chosen: Integers, seed: int) -> Batch:
        numbers, view_of = np.unique(rows.view[chosen], return_inverse=True)
        manifest, uniform = self._manifest, sobol_points(self._manifest.views, self._points, numbers, seed)
        if manifest.stratified:
            uniform = with_symmetries_in_turn(manifest.views, uniform, numbers)
        masks = {
            spec.name: draw_masks(spec, layer, rows.mask[chosen], seed, manifest.stratified)
            for layer, spec in enumerate(manifest.networks[network].masks)
        }
        return Batch(make_views(manifest.views, uniform, manifest.input.aspect), view_of.astype(np.int64), masks)
