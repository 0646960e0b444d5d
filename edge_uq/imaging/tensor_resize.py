"""Resizing that rounds as PyTorch does for uint8 tensors, which is how transformers' image processors resize.

The filters are Pillow's, with weights of 16 bits. That changes fewer than one level in a hundred, by one step, and
that was enough to move a probability of microsoft/resnet-50 by more than 0.01.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from edge_uq.arrays import Pixels

_Doubles = NDArray[np.float64]


def _cubic(x: _Doubles) -> _Doubles:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, ((-0.5 * x + 2.5) * x - 4) * x + 2, 0))


FILTERS: dict[str, tuple[int, Callable[[_Doubles], _Doubles]]] = {
    "bilinear": (1, lambda x: np.maximum(1 - x, 0)),
    "bicubic": (2, _cubic),
}
"""Each filter's reach, and its weight at a distance."""
# The outputs of one matrix product. Few enough that most of its weights are not zero.
_BLOCK = 16


def resize_as_tensor(pixels: Pixels, size: tuple[int, int], interpolation: str) -> Pixels:
    """Return (height, width, ...) pixels at `size`, which is (width, height). The width is resized first."""
    narrowed = _resize_rows(pixels.swapaxes(0, 1), size[0], interpolation).swapaxes(0, 1)
    return _resize_rows(narrowed, size[1], interpolation)


def _resize_rows(pixels: Pixels, rows: int, interpolation: str) -> Pixels:
    (reach, weight_at), scale = FILTERS[interpolation], len(pixels) / rows
    centres = scale * (np.arange(rows) + 0.5)
    weights = weight_at(np.abs(np.arange(len(pixels)) + 0.5 - centres[:, None]) / max(scale, 1))
    weights /= weights.sum(axis=1, keepdims=True)
    # As many bits as leave the largest weight within an int16.
    unit = 2.0 ** next((bits for bits in range(22) if weights.max() * 2 ** (bits + 1) + 0.5 >= 2**15), 22)
    weights = np.trunc(weights * unit + np.copysign(0.5, weights))
    margin, resized = reach * max(scale, 1) + 1, np.empty((rows, *pixels.shape[1:]), np.uint8)
    for start in range(0, rows, _BLOCK):
        block = slice(start, start + _BLOCK)
        near = slice(max(int(centres[block][0] - margin), 0), int(centres[block][-1] + margin))
        sums = np.tensordot(weights[block, near], pixels[near].astype(np.float64, order="C"), 1)
        resized[block] = np.floor(sums / unit + 0.5).clip(0, 255)
    return resized
