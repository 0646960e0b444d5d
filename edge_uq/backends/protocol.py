"""What every back end takes and gives."""

from dataclasses import dataclass
from typing import Protocol

from edge_uq.arrays import Floats, Integers, Square
from edge_uq.views import Views


@dataclass(frozen=True)
class Batch:
    """R forward passes over V views of one image."""

    views: Views
    view_of: Integers
    """(R,) int64, never falling: each row's place in `views`."""
    masks: dict[str, Floats]
    """By graph input: (R, ...)."""


@dataclass(frozen=True)
class Outputs:
    probabilities: Floats
    """(R, classes)"""
    features: Floats
    """(D,): what the last layer saw in the first row."""
    statistics: Floats
    """(K,): the early stages' channel means and log deviations in the first row."""


class Backend(Protocol):
    def run(self, square: Square, batch: Batch) -> Outputs: ...
