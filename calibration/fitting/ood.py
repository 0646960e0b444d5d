"""Fitting the out-of-distribution distances."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from sklearn.covariance import ledoit_wolf
from sklearn.model_selection import GroupKFold

from edge_uq.arrays import Flags, Floats, Integers, Pixels
from edge_uq.calibration.outputs import DatasetOutputs, run_dataset
from edge_uq.data.datasets import Example
from edge_uq.decision.mahalanobis import LowRankWhitening, Mahalanobis
from edge_uq.decision.ood_scores import DISTANCES, Distances
from edge_uq.imaging import artefacts
from edge_uq.progress import ProgressCallback
from edge_uq.runtime.sampler import Sampler

_FOLDS = 5
_RANK = 128
# Enough for a covariance of 2,048 features, and it bounds the memory of the fit.
_MAX_FITTED = 8000


def fit_mahalanobis(points: Floats, labels: Integers) -> Mahalanobis:
    """Return one centre for each label and one Ledoit-Wolf covariance, fitted in float64 and stored as float32."""
    points = points.astype(np.float64)
    present, own = np.unique(labels, return_inverse=True)
    centres = np.stack([points[own == label].mean(axis=0) for label in range(len(present))])
    covariance, _ = ledoit_wolf(points - centres[own], assume_centered=True)
    # With two points, or identical ones, Ledoit-Wolf does not shrink and the covariance is singular.
    covariance[np.diag_indices_from(covariance)] += 1e-6 * covariance.diagonal().mean() + 1e-14
    scale = covariance.diagonal() ** -0.5
    variances, axes = np.linalg.eigh(covariance * scale * scale[:, None])
    smallest = max(1, len(variances) - _RANK)
    remaining = variances[:smallest].mean()
    shares = np.maximum(1 - np.sqrt(remaining / variances[smallest:]), 0)
    # Rounded now as a bundle stores them, so that the thresholds are fitted to the distance that runs.
    directions = (axes[:, smallest:] * np.sqrt(shares)).T.astype(np.float16).astype(np.float32, order="C")
    whiten = LowRankWhitening((scale / np.sqrt(remaining)).astype(np.float32), directions)
    origin = points.mean(axis=0).astype(np.float32)
    return Mahalanobis(origin, whiten, whiten((centres - origin).astype(np.float32)))


def class_balanced_rows(labels: Integers, limit: int) -> Integers:
    """Return the places of at most `limit` images: a random one of each class in turn, so that rare classes stay."""
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    place_in_class = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return np.sort(order[np.argsort(place_in_class, kind="stable")[:limit]])


@dataclass(frozen=True)
class InDistributionFeatures:
    """Images as they are, and altered: with both in the fit, the distances forgive the alteration."""

    plain: DatasetOutputs
    altered: DatasetOutputs
    labels: Integers
    fitted_rows: Integers
    """The places in `plain` of the images that fit the distances, which are also those of `altered`."""

    @classmethod
    def measure(
        cls,
        sampler: Sampler,
        examples: Sequence[Example],
        labels: Integers,
        track: ProgressCallback,
        skin: bool,
        plain: DatasetOutputs | None = None,
    ) -> "InDistributionFeatures":
        """The images are processed and saved as by another camera, and given what else the distances must forgive."""

        def alter(image: Pixels, rng: np.random.Generator) -> Pixels:
            chances = artefacts.forgiven(sampler.manifest.artefacts, skin)
            return artefacts.resaved(
                artefacts.with_artefacts(artefacts.other_processing(image, rng), chances, rng), rng
            )

        rows = class_balanced_rows(labels, _MAX_FITTED)
        plain = plain or run_dataset(sampler, examples, [], 1, track, "Extracting features")
        altered = run_dataset(
            sampler, [examples[i] for i in rows.tolist()], [], 1, track, "Extracting them altered", artefact=alter
        )
        return cls(plain, altered, labels, rows)

    def fit(self, chosen: Flags | None = None, kept: Distances | None = None) -> Distances:
        """Return the distances, fitted on the chosen images. Those that need labels are taken from `kept`, if given."""
        used = slice(None) if chosen is None else chosen[self.fitted_rows]
        rows = self.fitted_rows[used]
        labels = np.tile(self.labels[rows], 2)
        features = np.concatenate([self.plain.features[rows], self.altered.features[used]])
        statistics = np.concatenate([self.plain.statistics[rows], self.altered.statistics[used]])
        fitted = {}
        for name, distance in DISTANCES.items():
            if not (kept and distance.per_class):
                # Squaring stresses the strongest activations, which tell unseen diagnoses best. It would lose a sign.
                squared = distance.of == "features" and bool(features.min() >= 0)
                points = distance.points(features, statistics, squared)
                fitted[name] = replace(fit_mahalanobis(points, labels * distance.per_class), squared=squared)
            elif name in kept.fitted:
                fitted[name] = kept.fitted[name]
        return Distances(fitted)

    def held_out_scores(self, groups: Sequence[str], kept: Distances | None = None) -> dict[str, Floats]:
        """Return each distance as (N,), under a fit that never saw the image's lesion.

        In-sample scores would set the thresholds far too low.
        """
        scores: dict[str, Floats] = {}
        for _, fold in GroupKFold(_FOLDS).split(self.labels, groups=groups):
            distances = self.fit(~np.isin(np.arange(len(groups)), fold), kept)
            for name, found in distances.scores(self.plain.features[fold], self.plain.statistics[fold]).items():
                scores.setdefault(name, np.empty(len(groups)))[fold] = found
        return scores
