"""Recognising the same picture after it was renamed, resized or saved again."""

from collections.abc import Sequence

import cv2
import numpy as np

from edge_uq.arrays import Square

_HASH_BYTES = 32
_MOST_LEVELS = 4


def fingerprint(square: Square) -> bytes:
    """35 bytes: the signs of the 16 x 16 lowest cosine frequencies, then the mean colour."""
    small = cv2.resize(square.astype(np.float32), (64, 64), interpolation=cv2.INTER_AREA)
    spectrum = cv2.dct(small.mean(axis=2))[:16, :16]
    # The margin keeps rounding noise from setting bits in a flat or symmetric picture.
    return np.packbits(spectrum > 0.01).tobytes() + np.rint(small.mean(axis=(0, 1))).astype(np.uint8).tobytes()


class FingerprintIndex:
    def __init__(self, fingerprints: Sequence[bytes]) -> None:
        table = np.frombuffer(b"".join(fingerprints), np.uint8).reshape(-1, _HASH_BYTES + 3)
        self._order = np.argsort(table[:, _HASH_BYTES], kind="stable")
        self._hashes = table[self._order, :_HASH_BYTES].copy().view(np.uint64)
        self._red, self._green, self._blue = table[self._order, _HASH_BYTES:].T.astype(int, order="C")

    def matches(self, wanted: bytes, most_bits: int) -> list[int]:
        """The positions of the fingerprints of about the same colour and within `most_bits`, nearest first."""
        red, green, blue = wanted[_HASH_BYTES:]
        start, stop = np.searchsorted(self._red, (red - _MOST_LEVELS, red + _MOST_LEVELS + 1))
        levels = np.maximum(np.abs(self._green[start:stop] - green), np.abs(self._blue[start:stop] - blue))
        near = start + np.flatnonzero(levels <= _MOST_LEVELS)
        bits = np.bitwise_count(self._hashes[near] ^ np.frombuffer(wanted[:_HASH_BYTES], np.uint64)).sum(axis=1)
        close = bits <= most_bits
        return [position for _, position in sorted(zip(bits[close], self._order[near[close]].tolist(), strict=True))]
