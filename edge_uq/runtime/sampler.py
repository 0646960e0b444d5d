"""Running any set of forward passes on images, in batches that the back end can hold."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from edge_uq.arrays import Floats, PixelBatch, Pixels
from edge_uq.backends.protocol import Backend, Capacity
from edge_uq.backends.thread_pool import ThreadPool
from edge_uq.bundle.store import Bundle
from edge_uq.errors import BackendError, DeviceMemoryError
from edge_uq.runtime.batching import BatchPlanner, Step
from edge_uq.sampling.methods import Method
from edge_uq.sampling.stopping import StoppingRule

_MAX_KEPT_MASK_VALUES = 2**19


@dataclass(frozen=True)
class ImageOutputs:
    samples: dict[Method, Floats]
    """For each method, (T, classes)."""
    features: Floats
    statistics: Floats
    """Both from the first network's plain view without dropout, so they depend on no method, T or seed."""

    def check_finite(self, backend: str) -> None:
        if not all(np.isfinite(values).all() for values in (*self.samples.values(), self.features, self.statistics)):
            raise BackendError(f"the network gave NaN or infinity on the {backend} back end; there is no answer")


class Sampler:
    def __init__(
        self,
        bundle: Bundle,
        backend: str,
        backends: Sequence[Backend],
        build: str | None = None,
        pool: ThreadPool | None = None,
    ) -> None:
        """`backends` has one entry for each network. `build` names engines that were compiled for this machine."""
        self.bundle = bundle
        """The variant that it runs."""
        self.manifest, self.backend, self.backends, self.build = bundle.manifest, backend, backends, build
        self.pool = pool or ThreadPool()
        """Where callers run groups of images, so that decoding and the passes share one limit on threads."""
        limits = [one.capacity for one in backends]
        self.capacity = Capacity(
            min(one.images for one in limits), min(one.views for one in limits), min(one.rows for one in limits)
        )
        planner = self._planner = BatchPlanner(bundle)
        # Every image gets the same views and masks, so the usual ones are drawn once.
        self._kept_steps = functools.lru_cache(16)(lambda *settings: list(planner.steps(*settings)))

    def images_at_once(self, method: Method, samples: int) -> int:
        """Return how many images it pays to hand over together."""
        return max(1, min(self.capacity.images, self.capacity.views // (samples if method.varies_views else 1)))

    def draw(self, pixels: Pixels, methods: Sequence[Method], samples: int, seed: int = 0) -> ImageOutputs:
        """Return the first `samples` samples of each method, all finite. A view that several use is run once."""
        (drawn,) = self.draw_many(pixels[None], methods, range(samples), seed)
        drawn.check_finite(self.backend)
        return drawn

    def draw_many(
        self, pixel_batch: PixelBatch, methods: Sequence[Method], numbers: range, seed: int
    ) -> list[ImageOutputs]:
        """Return these samples of each image, unchecked. Features and statistics are sound only if they start at 0."""
        while True:
            capacity = self.capacity
            try:
                return self._draw(pixel_batch, tuple(methods), numbers, seed, capacity)
            except DeviceMemoryError:
                if capacity.halved() == capacity:
                    raise
                self.capacity = capacity.halved()

    def sample_adaptive(
        self,
        pixel_batch: PixelBatch,
        method: Method,
        rule: StoppingRule,
        seed: int,
        correction: Callable[[Floats], Floats | None] = lambda _: None,
    ) -> list[ImageOutputs]:
        """Return as many samples of each image as the rule asks for, unchecked. `correction` takes its features."""
        drawn = self.draw_many(pixel_batch, [method], range(rule.checkpoints[0]), seed)
        corrections = [correction(one.features) for one in drawn]
        going_on = list(range(len(pixel_batch)))
        for start, stop in zip(rule.checkpoints, rule.checkpoints[1:], strict=False):
            if not (going_on := [i for i in going_on if not rule.settled(drawn[i].samples[method], corrections[i])]):
                break
            further = self.draw_many(pixel_batch[going_on], [method], range(start, stop), seed)
            for i, more in zip(going_on, further, strict=True):
                joined = np.concatenate([drawn[i].samples[method], more.samples[method]])
                drawn[i] = replace(drawn[i], samples={method: joined})
        return drawn

    def close(self) -> None:
        for one in self.backends:
            one.close()

    def _draw(
        self, pixel_batch: PixelBatch, methods: tuple[Method, ...], numbers: range, seed: int, capacity: Capacity
    ) -> list[ImageOutputs]:
        ends = np.cumsum([len(part) for part in self._planner.parts(methods, numbers)])
        mask_values = ends[-1] * max(network.mask_size for network in self.manifest.networks)
        make_steps = self._kept_steps if mask_values <= _MAX_KEPT_MASK_VALUES else self._planner.steps
        steps: Iterable[Step] = make_steps(methods, numbers, seed, capacity)
        probabilities = np.empty((len(pixel_batch), ends[-1], len(self.manifest.classes)), np.float32)
        plain: list[tuple[Floats, Floats]] = []
        for network, chosen, batch in steps:
            together = min(capacity.images, capacity.views // len(batch.views), capacity.rows // len(chosen))
            for start in range(0, len(pixel_batch), together):
                outputs = self.backends[network].run(pixel_batch[start : start + together], batch)
                probabilities[start : start + together, chosen] = outputs.probabilities
                if len(plain) < len(pixel_batch):
                    plain += zip(outputs.features, outputs.statistics, strict=True)
        return [
            ImageOutputs({method: rows[ends[i] : ends[i + 1]] for i, method in enumerate(methods)}, *vectors)
            for rows, vectors in zip(probabilities, plain, strict=True)
        ]
