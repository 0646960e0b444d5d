"""What every back end takes and gives."""

from dataclasses import dataclass
from typing import Protocol

from edge_uq.arrays import Floats, Integers, PixelBatch
from edge_uq.bundle.manifest import Network
from edge_uq.sampling.methods import MAX_T
from edge_uq.views import Views

OUTPUTS = ("probabilities", "features", "statistics")
"""What a back end reads from a head or sampler graph."""


@dataclass(frozen=True)
class Batch:
    """R forward passes over V views. Every image of a run gets the same ones."""

    views: Views
    view_of: Integers
    """(R,) int64, never falling: each row's place in `views`."""
    masks: dict[str, Floats]
    """By graph input: (R, ...)."""


@dataclass(frozen=True)
class Outputs:
    probabilities: Floats
    """(N, R, classes)"""
    features: Floats
    """(N, D): what the last layer saw in each image's first row."""
    statistics: Floats
    """(N, K): the early stages' channel means and log deviations in each image's first row."""


@dataclass(frozen=True)
class Capacity:
    """The most that one run may hold, counting the views and rows of all its images."""

    images: int
    views: int
    rows: int

    @classmethod
    def on_gpu(cls, network: Network, views: int) -> "Capacity":
        """Each view may have a row, and the plain one two. More fit where the part behind the first mask is small."""
        return cls(min(views, 64), views, max(views + 1, min(MAX_T + 1, views * 2**17 // network.row_size)))

    def halved(self) -> "Capacity":
        return Capacity(*(max(1, most // 2) for most in (self.images, self.views, self.rows)))


class Backend(Protocol):
    """Runs one network. It may be called from several threads."""

    capacity: Capacity

    def run(self, pixel_batch: PixelBatch, batch: Batch) -> Outputs:
        """Return the batch's outputs for each image. Raises DeviceMemoryError if a smaller run might succeed."""

    def warm_up(self) -> None:
        """Set up what only pays over many single images."""

    def close(self) -> None: ...
