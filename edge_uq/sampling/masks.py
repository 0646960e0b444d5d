"""Dropout masks. They are inputs of the graph, because engines drop or cannot seed random operators."""

import math

import numpy as np
from pydantic import Field

from edge_uq.arrays import Floats, Integers
from edge_uq.sampling.methods import NO_MASK
from edge_uq.schema import FrozenModel


class MaskSpec(FrozenModel):
    name: str
    """The graph input."""
    shape: tuple[int, ...]
    """For one sample."""
    rate: float = Field(gt=0, lt=1)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def draw_masks(spec: MaskSpec, layer: int, numbers: Integers, seed: int) -> Floats:
    """Return (len(numbers), *shape): 0 where a unit drops, 1 / (1 - rate) where it stays, and all ones for NO_MASK.

    Mask i is the i-th stretch of one PCG64 stream, so it depends on the seed, the layer and i alone.
    """
    masks = np.ones((len(numbers), spec.size), np.float32)
    sampled = numbers != NO_MASK
    if sampled.any():
        first, last = int(numbers[sampled].min()), int(numbers[sampled].max())
        words = -(-spec.size // 4)
        # NumPy keeps a bit generator's raw stream the same across releases, but not that of its distributions.
        stream = np.random.PCG64([seed, 1, layer]).advance(first * words)
        draws = stream.random_raw((last - first + 1, words)).view(np.uint16)[numbers[sampled] - first, : spec.size]
        masks[sampled] = (draws >= min(round(spec.rate * 2**16), 2**16 - 1)) * np.float32(1 / (1 - spec.rate))
    return masks.reshape(-1, *spec.shape)
