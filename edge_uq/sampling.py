"""Running any set of forward passes on images, in batches that the back end can hold."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from edge_uq.arrays import Floats, Square, Squares
from edge_uq.backends.protocol import Backend, Capacity
from edge_uq.bundle import Bundle
from edge_uq.errors import BackendError, DeviceMemoryError
from edge_uq.methods import Method
from edge_uq.passes import Passes, Step
from edge_uq.stopping import StoppingRule

_MOST_KEPT_MASK_VALUES = 2**19


@dataclass(frozen=True)
class Drawn:
    samples: dict[Method, Floats]
    """For each method, (T, classes)."""
    features: Floats
    statistics: Floats
    """Both from the first network's plain view without dropout, so they depend on no method, T or seed."""

    def check_finite(self, backend: str) -> None:
        if not all(np.isfinite(values).all() for values in (*self.samples.values(), self.features, self.statistics)):
            raise BackendError(f"the network gave NaN or infinity on the {backend} back end; there is no answer")


class Sampler:
    def __init__(self, bundle: Bundle, backend: str, engines: Sequence[Backend], build: str | None = None) -> None:
        """`build` names engines that were made for this machine, and that another would make otherwise."""
        self.manifest, self.backend, self.engines, self.build = bundle.manifest, backend, engines, build
        limits = [engine.capacity for engine in engines]
        self.capacity = Capacity(*map(min, zip(*((c.images, c.views, c.rows) for c in limits), strict=True)))
        passes = self._passes = Passes(bundle)
        # Every image gets the same views and masks, so the usual ones are drawn once.
        self._kept_steps = functools.lru_cache(16)(lambda *settings: list(passes.steps(*settings)))

    def images_at_once(self, method: Method, samples: int) -> int:
        """How many images it pays to hand over together."""
        return max(1, min(self.capacity.images, self.capacity.views // (samples if method.varies_views else 1)))

    def draw(self, square: Square, methods: Sequence[Method], samples: int, seed: int = 0) -> Drawn:
        """The first `samples` samples of each method, all finite. A view that several use is run once."""
        (drawn,) = self.draw_many(square[None], methods, range(samples), seed)
        drawn.check_finite(self.backend)
        return drawn

    def draw_many(self, squares: Squares, methods: Sequence[Method], numbers: range, seed: int) -> list[Drawn]:
        """The samples with these numbers, unchecked. Features and statistics are sound only if they start at 0."""
        while True:
            capacity = self.capacity
            try:
                return self._draw(squares, tuple(methods), numbers, seed, capacity)
            except DeviceMemoryError:
                if capacity.halved() == capacity:
                    raise
                self.capacity = capacity.halved()

    def settle(self, squares: Squares, method: Method, rule: StoppingRule, seed: int) -> list[Drawn]:
        """As many samples of each image as the rule asks for, unchecked."""
        drawn = self.draw_many(squares, [method], range(rule.checkpoints[0]), seed)
        going_on = list(range(len(squares)))
        for start, stop in zip(rule.checkpoints, rule.checkpoints[1:], strict=False):
            if not (going_on := [i for i in going_on if not rule.settled(drawn[i].samples[method])]):
                break
            further = self.draw_many(squares[going_on], [method], range(start, stop), seed)
            for i, more in zip(going_on, further, strict=True):
                joined = np.concatenate([drawn[i].samples[method], more.samples[method]])
                drawn[i] = replace(drawn[i], samples={method: joined})
        return drawn

    def close(self) -> None:
        for engine in self.engines:
            engine.close()

    def _draw(
        self, squares: Squares, methods: tuple[Method, ...], numbers: range, seed: int, capacity: Capacity
    ) -> list[Drawn]:
        ends = np.cumsum([len(part) for part in self._passes.parts(methods, numbers)])
        mask_values = ends[-1] * max(network.mask_size for network in self.manifest.networks)
        make_steps = self._kept_steps if mask_values <= _MOST_KEPT_MASK_VALUES else self._passes.steps
        steps: Iterable[Step] = make_steps(methods, numbers, seed, capacity)
        probabilities = np.empty((len(squares), ends[-1], len(self.manifest.classes)), np.float32)
        plain: list[tuple[Floats, Floats]] = []
        for network, chosen, batch in steps:
            together = min(capacity.images, capacity.views // len(batch.views), capacity.rows // len(chosen))
            for start in range(0, len(squares), together):
                outputs = self.engines[network].run(squares[start : start + together], batch)
                probabilities[start : start + together, chosen] = outputs.probabilities
                if len(plain) < len(squares):
                    plain += zip(outputs.features, outputs.statistics, strict=True)
        return [
            Drawn({method: own[ends[i] : ends[i + 1]] for i, method in enumerate(methods)}, *vectors)
            for own, vectors in zip(probabilities, plain, strict=True)
        ]
