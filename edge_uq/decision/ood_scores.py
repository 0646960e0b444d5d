"""The table of out-of-distribution (OOD) scores. Fitting, the verdict, the reports and the formats all read it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from edge_uq.arrays import Floats
from edge_uq.decision import uncertainty
from edge_uq.decision.correction import CORRECTION, Correction
from edge_uq.decision.mahalanobis import Mahalanobis, unit_length
from edge_uq.decision.picture_check import PictureCheck
from edge_uq.result import Reason

# One image against every centre is a large array.
_AT_ONCE = 64


@dataclass(frozen=True)
class OodScore:
    """A score that rises as an image gets less like the calibration's."""

    reason: Reason
    """What a result says when the score passes its threshold."""
    false_alarms: float
    """The share of in-distribution images that may pass its threshold."""


@dataclass(frozen=True)
class Distance(OodScore):
    """A Mahalanobis distance, from the plain view without dropout. Every distance sets `ood`."""

    of: Literal["features", "statistics"]
    """The last layer's input, or the channel means and log deviations of the network's stages."""
    normalised: bool = False
    """Whether that vector is first scaled to length 1."""
    per_class: bool = False
    """Whether each class has a centre of its own. Fitting it then needs labels."""

    def points(self, features: Floats, statistics: Floats, squared: bool = False) -> Floats:
        """Return the (..., D) vectors that it measures."""
        vectors = features if self.of == "features" else statistics
        vectors = np.square(vectors) if squared else vectors
        return unit_length(vectors) if self.normalised else vectors


@dataclass(frozen=True)
class Measure(OodScore):
    """An uncertainty measure of the samples. It sets `ood` only when a Parzen-window calibration names it."""

    compute: Callable[[Floats], Floats]
    """From (..., T, classes) to (...)."""
    min_samples: int = 1


OOD_SCORES: dict[str, OodScore] = {
    "lesion": Distance(Reason.UNFAMILIAR_LESION, 0.03, "features", normalised=True, per_class=True),
    "image": Distance(Reason.UNFAMILIAR_IMAGE, 0.01, "statistics"),
    "entropy": Measure(Reason.UNFAMILIAR_SPREAD, 0.05, uncertainty.predictive_entropy),
    "variance": Measure(Reason.UNFAMILIAR_SPREAD, 0.05, uncertainty.variance, min_samples=2),
    "bhattacharyya": Measure(Reason.UNFAMILIAR_SPREAD, 0.05, uncertainty.bhattacharyya, min_samples=2),
}
DISTANCES = {name: score for name, score in OOD_SCORES.items() if isinstance(score, Distance)}
MEASURES = {name: score for name, score in OOD_SCORES.items() if isinstance(score, Measure)}


def uncertainty_scores(samples: Floats) -> dict[str, Floats]:
    """Return each measure that T samples suffice for, as (...), from (..., T, classes)."""
    return {name: one.compute(samples) for name, one in MEASURES.items() if samples.shape[-2] >= one.min_samples}


@dataclass(frozen=True)
class Distances:
    """The fitted distances of one calibration, by name. A bundle lacks any that was added after it was made."""

    fitted: dict[str, Mahalanobis]
    check: PictureCheck | None = None
    """It reads the same statistics, and is fitted and stored with them. Formats 1 to 3 have none."""
    correction: Correction | None = None
    """It reads the same features, and is stored with them."""

    def scores(self, features: Floats, statistics: Floats) -> dict[str, Floats]:
        """Return each distance and each score of the check as (...), and any correction.

        They come from (..., D) features and (..., K) statistics.
        """
        if features.ndim == 2 and len(features) > _AT_ONCE:
            starts = range(0, len(features), _AT_ONCE)
            parts = [self.scores(features[at : at + _AT_ONCE], statistics[at : at + _AT_ONCE]) for at in starts]
            return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        found = {
            name: one(DISTANCES[name].points(features, statistics, one.squared)) for name, one in self.fitted.items()
        }
        if self.correction:
            found[CORRECTION] = self.correction(features)
        if self.check:
            found |= self.check.scores(statistics)
        return found

    def tensors(self) -> dict[str, Floats]:
        tensors = {key: array for name, one in self.fitted.items() for key, array in one.tensors(name).items()}
        for part in (self.check, self.correction):
            tensors |= part.tensors() if part else {}
        return tensors

    @classmethod
    def from_tensors(cls, tensors: dict[str, Floats]) -> "Distances":
        fitted = {name: Mahalanobis.from_tensors(tensors, name) for name in DISTANCES if f"{name}.origin" in tensors}
        return cls(fitted, PictureCheck.from_tensors(tensors), Correction.from_tensors(tensors))
