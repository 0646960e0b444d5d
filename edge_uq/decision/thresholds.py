"""A stored calibration, and how it is applied. `edge_uq.calibration` fits it."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.result import Reason
from edge_uq.sampling.methods import Method
from edge_uq.sampling.stopping import StoppingRule
from edge_uq.schema import FrozenModel, stored_as

DEFAULT_MAX_ERROR = 0.05
MIN_PROBABILITY = 1e-12


class Bin(FrozenModel):
    """The answers whose confidence fell in one tenth of the range."""

    count: int
    confidence: float | None
    accuracy: float | None


class MethodCalibration(FrozenModel):
    """The calibration of one method at one T, or under the stopping rule."""

    slope: float
    offsets: tuple[float, ...]
    conformal_thresholds: Annotated[tuple[float, ...], stored_as("set_thresholds")]
    """A class is in the prediction set when its rescaled probability reaches its threshold."""
    accept_threshold: Annotated[float | None, stored_as("least_confidence")]
    """The confidence that is needed for `accept`; None where no threshold meets the error limit."""
    ood_thresholds: Annotated[dict[str, float], stored_as("ood_limits")]
    """For the uncertainty measures."""
    bins: tuple[Bin, ...]
    ece: float
    accepted: int
    accepted_wrong: int


class Policy(FrozenModel):
    critical: tuple[str, ...]
    """Spelt as the model's classes are."""
    max_error: float

    def is_critical(self, classes: Sequence[str]) -> Flags:
        """Return (classes,)."""
        return np.array([name in self.critical for name in classes])


class Calibration(FrozenModel):
    """Everything fitted for one back end and precision, apart from the distances' matrices."""

    inherited: bool = False
    """Measured on another graph, which gave the same golden outputs."""
    new_camera: bool = False
    """The OOD part was refitted on a camera whose labels the rest has never seen."""
    policy: Policy
    class_counts: tuple[int, ...]
    distance_thresholds: Annotated[dict[str, float], stored_as("distance_limits")]
    ood_measure: str | None = None
    """The uncertainty measure that sets `ood` beside the distances, after a Parzen-window fit."""
    by_method: Annotated[dict[Method, tuple[MethodCalibration, ...]], stored_as("procedures")]
    """For each method, T = 1, 2, 3 and so on; `single` has one entry."""
    stopping: StoppingRule | None = None
    adaptive: dict[Method, MethodCalibration] = Field(default_factory=dict)
    """For the methods that vary the views: the calibration of what `stopping` gives."""
    quality_thresholds: Annotated[dict[Reason, float], stored_as("quality_limits")] = Field(default_factory=dict)
    """A picture whose score passes one of these must be retaken."""
    build: str | None = None
    """The TensorRT engine that was measured."""


def rescale(probabilities: Floats, slope: float, offsets: Floats) -> Floats:
    """Return softmax(slope * log p + offsets), over the last axis of (..., classes)."""
    logits = slope * np.log(np.maximum(probabilities, MIN_PROBABILITY)) + offsets
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def confidence(rescaled: Floats, label: Integers) -> Floats:
    """Return (...): the calibrated chance that `label` is right. Chosen before rescaling, it need not lead after."""
    return np.take_along_axis(rescaled, label[..., None], axis=-1)[..., 0]


def prediction_sets(rescaled: Floats, label: Integers, thresholds: Floats) -> Flags:
    """Return (..., classes): the class-conditional conformal set, with the predicted class always in it."""
    return (rescaled >= thresholds) | (np.arange(len(thresholds)) == label[..., None])


def other_critical(sets: Flags, label: Integers, critical: Flags) -> Flags:
    """Return (...): whether the set holds a critical class other than the predicted one."""
    return np.asarray((sets & critical & (np.arange(len(critical)) != label[..., None])).any(axis=-1))
