"""Running any set of forward passes on an image, in batches of bounded size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from edge_uq.arrays import Floats, Integers, Square
from edge_uq.backends.protocol import Backend, Batch
from edge_uq.bundle import Bundle
from edge_uq.errors import BackendError
from edge_uq.manifest import SOBOL_FILE
from edge_uq.masks import draw_masks
from edge_uq.methods import Method, Rows
from edge_uq.views import sobol_views

_MOST_VIEWS = 128
_MOST_MASK_VALUES = 4 * 2**20


@dataclass(frozen=True)
class Drawn:
    samples: dict[Method, Floats]
    """For each method, (T, classes)."""
    features: Floats
    statistics: Floats
    """Both from the first network's plain view without dropout, so they depend on no method, T or seed."""


class Sampler:
    def __init__(self, bundle: Bundle, backend: str, engines: Sequence[Backend]) -> None:
        self.manifest = bundle.manifest
        self.backend = backend
        self._engines = engines
        self._points = bundle.tensors(SOBOL_FILE)["points"]

    def draw(self, square: Square, methods: Sequence[Method], samples: int, seed: int = 0) -> Drawn:
        """The first `samples` samples of each method. A view that several use is run once."""
        parts = [Rows.of(Method.SINGLE, 1, 1)] + [Rows.of(method, samples, len(self._engines)) for method in methods]
        rows = Rows.joined(parts)
        probabilities = np.empty((len(rows), len(self.manifest.classes)), np.float32)
        first = None
        for network, chosen in self._batches(rows):
            outputs = self._engines[network].run(square, self._batch(rows, network, chosen, seed))
            probabilities[chosen] = outputs.probabilities
            first = first or outputs
        assert first is not None
        if not all(np.isfinite(values).all() for values in (probabilities, first.features, first.statistics)):
            raise BackendError(f"the network gave NaN or infinity on the {self.backend} back end; there is no answer")
        _, *by_method = np.split(probabilities, np.cumsum([len(part) for part in parts[:-1]], dtype=int))
        return Drawn(dict(zip(methods, by_method, strict=True)), first.features, first.statistics)

    def _batches(self, rows: Rows) -> Iterator[tuple[int, Integers]]:
        """Each network's row numbers in order of view, cut where views or masks would take too much memory."""
        for number, network in enumerate(self.manifest.networks):
            own = np.flatnonzero(rows.network == number)
            own = own[np.argsort(rows.view[own], kind="stable")]
            most_rows = max(1, _MOST_MASK_VALUES // max(1, sum(spec.size for spec in network.masks)))
            while len(own):
                views_so_far = np.unique(rows.view[own], return_inverse=True)[1]
                count = min(most_rows, int((views_so_far < _MOST_VIEWS).sum()))
                yield number, own[:count]
                own = own[count:]

    def _batch(self, rows: Rows, network: int, chosen: Integers, seed: int) -> Batch:
        numbers, view_of = np.unique(rows.view[chosen], return_inverse=True)
        specs = self.manifest.networks[network].masks
        return Batch(
            sobol_views(self.manifest.views, self._points, numbers, seed),
            view_of.astype(np.int64),
            {spec.name: draw_masks(spec, layer, rows.mask[chosen], seed) for layer, spec in enumerate(specs)},
        )
