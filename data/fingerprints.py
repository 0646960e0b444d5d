"""Recognising the same picture after it was renamed, resized, saved again, mirrored or turned by quarters."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_uq.imaging.input_spec import InputSpec
from edge_uq.imaging.loading import load_input_image

_HASH_BYTES = 32
_MAX_LEVELS = 4

# Fingerprints are stored, so their framing never follows a model's.
_FRAMING = InputSpec(height=128, width=128)
_ODD = np.arange(16) % 2
# Mirroring a picture changes the sign of its odd frequencies along that axis.
_MIRRORS = np.array(
    [np.bitwise_xor.outer(_ODD * down, _ODD * across) for down in (0, 1) for across in (0, 1)], np.uint8
)


def fingerprint(image: Path | bytes) -> bytes:
    """Return 35 bytes: the signs of the centre square's 16 x 16 lowest cosine frequencies, then its mean colour."""
    # Stored fingerprints hold the colours that a file has without its EXIF, as do the copies that drop it.
    square = load_input_image(image, _FRAMING, identify=False, exif_colours=False).pixels
    small = cv2.resize(square.astype(np.float32), (64, 64), interpolation=cv2.INTER_AREA)
    spectrum = cv2.dct(small.mean(axis=2))[:16, :16]
    # The margin keeps rounding noise from setting bits in a flat or symmetric picture.
    return np.packbits(spectrum > 0.01).tobytes() + np.rint(small.mean(axis=(0, 1))).astype(np.uint8).tobytes()


def _orientations(signs: bytes) -> NDArray[np.uint64]:
    """Return (8, 4): the signs of the picture in each of its eight orientations, itself first."""
    bits = np.unpackbits(np.frombuffer(signs, np.uint8)).reshape(16, 16)
    return np.packbits(np.concatenate([bits ^ _MIRRORS, bits.T ^ _MIRRORS])).view(np.uint64).reshape(8, -1)


class FingerprintIndex:
    def __init__(self, fingerprints: Sequence[bytes]) -> None:
        table = np.frombuffer(b"".join(fingerprints), np.uint8).reshape(-1, _HASH_BYTES + 3)
        self._order = np.argsort(table[:, _HASH_BYTES], kind="stable")
        self._hashes = table[self._order, :_HASH_BYTES].copy().view(np.uint64)
        self._red, self._green, self._blue = table[self._order, _HASH_BYTES:].T.astype(int, order="C")

    def matches(self, wanted: bytes, max_bits: int) -> list[int]:
        """Return the positions of those of about the same colour and within `max_bits` any way up, nearest first."""
        red, green, blue = wanted[_HASH_BYTES:]
        start, stop = np.searchsorted(self._red, (red - _MAX_LEVELS, red + _MAX_LEVELS + 1))
        levels = np.maximum(np.abs(self._green[start:stop] - green), np.abs(self._blue[start:stop] - blue))
        near = start + np.flatnonzero(levels <= _MAX_LEVELS)
        bits = np.bitwise_count(self._hashes[near, None] ^ _orientations(wanted[:_HASH_BYTES])).sum(axis=2).min(axis=1)
        close = bits <= max_bits
        return [position for _, position in sorted(zip(bits[close], self._order[near[close]].tolist(), strict=True))]
