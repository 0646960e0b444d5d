"""Images held as working squares, and the batches drawn from them."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from edge_uq.arrays import Integers
from edge_uq.datasets import Example
from edge_uq.images import working_square
from edge_uq.progress import Track
from edge_uq.views import Views, render


@dataclass(frozen=True)
class Squares:
    pixels: NDArray[np.uint8]
    """(N, size, size, 3)"""
    labels: Integers

    @classmethod
    def load(cls, examples: Sequence[Example], labels: Integers, size: int, track: Track) -> "Squares":
        # Backed by a nameless file, so that a large set need not fit in memory and a kill leaves nothing behind.
        with tempfile.TemporaryFile() as file:
            for example in track(examples, "Shrinking images"):
                file.write(working_square(example.path, size).tobytes())
            file.flush()
            return cls(np.memmap(file, np.uint8, "r", shape=(len(examples), size, size, 3)), labels)

    def __len__(self) -> int:
        return len(self.labels)

    def draw(self, chosen: Integers, views: Views) -> torch.Tensor:
        """One view of each chosen image: its own, or the same for all if there is only one."""
        drawn = [render(self.pixels[image], views[np.array([row % len(views)])]) for row, image in enumerate(chosen)]
        return torch.from_numpy(np.concatenate(drawn))


def epoch_batches(labels: Integers, batch_size: int, balanced: bool, rng: np.random.Generator) -> list[Integers]:
    """As many draws as there are images, in batches of nearly equal size."""
    if balanced:
        present = rng.permutation(np.unique(labels))
        each = -(-len(labels) // len(present))
        # Cycling through a shuffled class shows its images equally often, which drawing with replacement does not.
        order = np.concatenate([np.resize(rng.permutation(np.flatnonzero(labels == c)), each) for c in present])
    else:
        order = np.arange(len(labels))
    return np.array_split(rng.permutation(order)[: len(labels)], max(1, len(labels) // batch_size))
