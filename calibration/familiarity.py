"""Fitting the two out-of-distribution distances."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg
from sklearn.covariance import ledoit_wolf
from sklearn.model_selection import GroupKFold

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.calibration.evidence import Evidence, gather
from edge_uq.datasets import Example
from edge_uq.distances import Distances, Mahalanobis, unit_length
from edge_uq.progress import Track
from edge_uq.sampling import Sampler

_FOLDS = 5


def fit_mahalanobis(points: Floats, labels: Integers) -> Mahalanobis:
    """One centre for each label and one Ledoit-Wolf covariance, fitted in float64 and stored as float32."""
    points = points.astype(np.float64)
    present, own = np.unique(labels, return_inverse=True)
    centres = np.stack([points[own == label].mean(axis=0) for label in range(len(present))])
    covariance, _ = ledoit_wolf(points - centres[own], assume_centered=True)
    # With two points, or identical ones, Ledoit-Wolf does not shrink and the covariance is singular.
    covariance[np.diag_indices_from(covariance)] += 1e-6 * covariance.diagonal().mean() + 1e-14
    whitening = linalg.solve_triangular(linalg.cholesky(covariance, lower=True), np.eye(len(covariance)), lower=True)
    origin = points.mean(axis=0).astype(np.float32)
    return Mahalanobis(origin, whitening.astype(np.float32), ((centres - origin) @ whitening.T).astype(np.float32))


@dataclass(frozen=True)
class Familiar:
    """Images as they are, and resaved: with both in the fit, the distances forgive resizing and recompression."""

    plain: Evidence
    resaved: Evidence
    labels: Integers

    @classmethod
    def gather(
        cls,
        sampler: Sampler,
        examples: Sequence[Example],
        labels: Integers,
        track: Track,
        plain: Evidence | None = None,
    ) -> "Familiar":
        plain = plain or gather(sampler, examples, [], 1, track, "Learning what is familiar")
        return cls(plain, gather(sampler, examples, [], 1, track, "Learning it resaved", resaved=True), labels)

    def fit(self, chosen: Flags | slice = slice(None), lesion: Mahalanobis | None = None) -> Distances:
        """Fit on the chosen images. A given `lesion` distance is kept."""
        labels = np.tile(self.labels[chosen], 2)
        features = np.concatenate([self.plain.features[chosen], self.resaved.features[chosen]])
        statistics = np.concatenate([self.plain.statistics[chosen], self.resaved.statistics[chosen]])
        return Distances(
            lesion or fit_mahalanobis(unit_length(features), labels), fit_mahalanobis(statistics, np.zeros_like(labels))
        )

    def held_out_scores(self, groups: Sequence[str], lesion: Mahalanobis | None = None) -> dict[str, Floats]:
        """Each image's scores under a fit that never saw its lesion. In-sample scores would set limits far too low."""
        scores: dict[str, Floats] = {name: np.empty(len(groups)) for name in ("lesion", "image")}
        for _, held in GroupKFold(_FOLDS).split(self.labels, groups=groups):
            distances = self.fit(~np.isin(np.arange(len(groups)), held), lesion)
            for name, found in distances.scores(self.plain.features[held], self.plain.statistics[held]).items():
                scores[name][held] = found
        return scores
