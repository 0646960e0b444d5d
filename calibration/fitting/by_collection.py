"""Thresholds that hold their false-alarm rate in each collection of images, and not only over all of them."""

from collections.abc import Callable, Sequence

import numpy as np

from edge_uq.arrays import Floats, Integers
from edge_uq.data.datasets import Example

_MIN_IMAGES = 100
"""A smaller collection only counts towards the whole, so that a few bad pictures cannot move a threshold."""


def collection_numbers(examples: Sequence[Example]) -> Integers:
    return np.unique([example.collection for example in examples], return_inverse=True)[1]


def loosest(fit: Callable[[Floats], Floats | float], scores: Floats, collections: Integers | None) -> Floats:
    """Return the highest of what `fit` gives for all the (N, ...) scores, and for each collection's own.

    How a picture looks depends on its clinic. Over all, nearly every false alarm would fall on the least usual one.
    """
    large = [] if collections is None else np.flatnonzero(np.bincount(collections) >= _MIN_IMAGES).tolist()
    parts = [scores, *(scores[collections == number] for number in large)]
    return np.array([fit(part) for part in parts]).max(axis=0)
