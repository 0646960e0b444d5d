"""The Mahalanobis distance to the nearest of several centres."""

from dataclasses import dataclass

import numpy as np

from edge_uq.arrays import Floats

_BAND = 320


def unit_length(features: Floats) -> Floats:
    return features / np.maximum(np.linalg.norm(features, axis=-1, keepdims=True), 1e-12)


@dataclass(frozen=True)
class Mahalanobis:
    origin: Floats
    """(D,)"""
    whitening: Floats
    """(D, D), lower triangular: the inverse of the covariance's Cholesky factor."""
    centres: Floats
    """(K, D), whitened."""
    squared: bool = False
    """Whether it was fitted on points that were made from squared features."""

    def __call__(self, points: Floats) -> Floats:
        """Return (...): the distance from each of (..., D) points to its nearest centre."""
        # Not a matrix product: its threads would go on spinning, on the cores that the next image needs.
        centred = (points - self.origin).astype(np.float32)[..., None, :]
        # In bands, to pass over most of the upper triangle's zeros: reading the matrix is what takes the time.
        ends = range(_BAND, len(self.origin) + _BAND, _BAND)
        bands = [np.vecdot(self.whitening[end - _BAND : end, :end], centred[..., :end]) for end in ends]
        whitened = np.concatenate(bands, axis=-1)
        return np.linalg.norm(whitened[..., None, :] - self.centres, axis=-1).min(axis=-1)

    def tensors(self, name: str) -> dict[str, Floats]:
        triangle = self.whitening[np.tri(len(self.origin), dtype=bool)]
        tensors = {f"{name}.origin": self.origin, f"{name}.whitening": triangle, f"{name}.centres": self.centres}
        return tensors | ({f"{name}.squared": np.ones(1, np.float32)} if self.squared else {})

    @classmethod
    def from_tensors(cls, tensors: dict[str, Floats], name: str) -> "Mahalanobis":
        origin = tensors[f"{name}.origin"]
        whitening = np.zeros((len(origin), len(origin)), np.float32)
        whitening[np.tri(len(origin), dtype=bool)] = tensors[f"{name}.whitening"]
        return cls(origin, whitening, tensors[f"{name}.centres"], f"{name}.squared" in tensors)
