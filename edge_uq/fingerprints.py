"""Recognising the same picture after it was renamed, resized or saved again."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from edge_uq.arrays import Square

_BANDS = 32
_MOST_BITS = 24
_MOST_LEVELS = 3


def fingerprint(square: Square) -> bytes:
    """35 bytes: the signs of the 16 x 16 lowest cosine frequencies, then the mean colour."""
    small = cv2.resize(square.astype(np.float32), (64, 64), interpolation=cv2.INTER_AREA)
    spectrum = cv2.dct(small.mean(axis=2))[:16, :16]
    # The margin keeps rounding noise from setting bits in a flat or symmetric picture.
    return np.packbits(spectrum > 0.01).tobytes() + np.rint(small.mean(axis=(0, 1))).astype(np.uint8).tobytes()


class FingerprintIndex:
    """Finds the fingerprints within 24 bits and 3 colour levels of a given one."""

    def __init__(self, fingerprints: Sequence[bytes]) -> None:
        self._table = np.frombuffer(b"".join(fingerprints), np.uint8).reshape(-1, _BANDS + 3)
        buckets: dict[tuple[int, int], list[int]] = defaultdict(list)
        for position, known in enumerate(fingerprints):
            for band in _bands(known):
                buckets[band].append(position)
        self._buckets = {band: np.array(positions) for band, positions in buckets.items()}

    def matches(self, wanted: bytes) -> list[int]:
        shared = [self._buckets[band] for band in _bands(wanted) if band in self._buckets]
        if not shared:
            return []
        # Twenty-four differing bits leave at least eight of the 32 bytes equal.
        near = np.flatnonzero(np.bincount(np.concatenate(shared)) >= _BANDS - _MOST_BITS)
        row = np.frombuffer(wanted, np.uint8)
        bits = np.bitwise_count(self._table[near, :_BANDS] ^ row[:_BANDS]).sum(axis=1)
        levels = np.abs(self._table[near, _BANDS:].astype(int) - row[_BANDS:]).max(axis=1)
        return near[(bits <= _MOST_BITS) & (levels <= _MOST_LEVELS)].tolist()


def _bands(fingerprint: bytes) -> Iterator[tuple[int, int]]:
    return enumerate(fingerprint[:_BANDS])
