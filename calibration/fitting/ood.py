"""Fitting the out-of-distribution distances."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg
from sklearn.covariance import ledoit_wolf
from sklearn.model_selection import GroupKFold

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.calibration.outputs import DatasetOutputs, run_dataset
from edge_uq.data.datasets import Example
from edge_uq.decision.mahalanobis import Mahalanobis
from edge_uq.decision.ood_scores import DISTANCES, Distances
from edge_uq.imaging import artefacts
from edge_uq.progress import ProgressCallback
from edge_uq.runtime.sampler import Sampler

_FOLDS = 5


def fit_mahalanobis(points: Floats, labels: Integers) -> Mahalanobis:
    """Return one centre for each label and one Ledoit-Wolf covariance, fitted in float64 and stored as float32."""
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
class InDistributionFeatures:
    """Images as they are, and resaved: with both in the fit, the distances forgive resizing and recompression."""

    plain: DatasetOutputs
    resaved: DatasetOutputs
    labels: Integers

    @classmethod
    def measure(
        cls,
        sampler: Sampler,
        examples: Sequence[Example],
        labels: Integers,
        track: ProgressCallback,
        plain: DatasetOutputs | None = None,
    ) -> "InDistributionFeatures":
        plain = plain or run_dataset(sampler, examples, [], 1, track, "Extracting features")
        resaved = run_dataset(sampler, examples, [], 1, track, "Extracting them resaved", artefact=artefacts.resaved)
        return cls(plain, resaved, labels)

    def fit(self, chosen: Flags | slice = slice(None), kept: Distances | None = None) -> Distances:
        """Return the distances, fitted on the chosen images. Those that need labels are taken from `kept`, if given."""
        labels = np.tile(self.labels[chosen], 2)
        features = np.concatenate([self.plain.features[chosen], self.resaved.features[chosen]])
        statistics = np.concatenate([self.plain.statistics[chosen], self.resaved.statistics[chosen]])
        fitted = {}
        for name, distance in DISTANCES.items():
            if not (kept and distance.per_class):
                fitted[name] = fit_mahalanobis(distance.points(features, statistics), labels * distance.per_class)
            elif name in kept.fitted:
                fitted[name] = kept.fitted[name]
        return Distances(fitted)

    def held_out_scores(self, groups: Sequence[str], kept: Distances | None = None) -> dict[str, Floats]:
        """Return each distance as (N,), under a fit that never saw the image's lesion.

        In-sample scores would set the thresholds far too low.
        """
        scores: dict[str, Floats] = {}
        for _, held in GroupKFold(_FOLDS).split(self.labels, groups=groups):
            distances = self.fit(~np.isin(np.arange(len(groups)), held), kept)
            for name, found in distances.scores(self.plain.features[held], self.plain.statistics[held]).items():
                scores.setdefault(name, np.empty(len(groups)))[held] = found
        return scores
