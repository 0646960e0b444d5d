"""A stored calibration, and how it is applied. `edge_uq.calibration` fits it."""

import numpy as np
from pydantic import Field

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.methods import Method
from edge_uq.records import Record
from edge_uq.result import Reason
from edge_uq.stopping import StoppingRule

DEFAULT_MAX_ERROR = 0.05
LEAST_PROBABILITY = 1e-12


class Bin(Record):
    """The answers whose confidence fell in one tenth of the range."""

    count: int
    confidence: float | None
    accuracy: float | None


class Procedure(Record):
    """The calibration of one method at one T, or under the stopping rule."""

    slope: float
    offsets: tuple[float, ...]
    set_floors: tuple[float, ...]
    """A class is in the prediction set when its rescaled probability reaches its floor."""
    least_confidence: float | None
    """Needed for `accept`; None where no threshold meets the error limit."""
    ood_limits: dict[str, float]
    """For the paper's measures."""
    bins: tuple[Bin, ...]
    ece: float
    accepted: int
    accepted_wrong: int


class Policy(Record):
    critical: tuple[str, ...]
    max_error: float


class Calibration(Record):
    """Everything fitted for one back end and precision, apart from the distances' matrices."""

    inherited: bool = False
    """Measured on another graph, which gave the same golden outputs."""
    new_camera: bool = False
    """The OOD part was refitted on a camera whose labels the rest has never seen."""
    policy: Policy
    class_counts: tuple[int, ...]
    distance_limits: dict[str, float]
    ood_measure: str | None = None
    """The one of the paper's measures that sets `ood` beside the distances, after a Parzen-window fit."""
    procedures: dict[Method, tuple[Procedure, ...]]
    """For each method, T = 1, 2, 3 and so on; `single` has one entry."""
    stopping: StoppingRule | None = None
    adaptive: dict[Method, Procedure] = Field(default_factory=dict)
    """For the methods that vary the views: the calibration of what `stopping` gives."""
    quality_limits: dict[Reason, float] = Field(default_factory=dict)
    """A picture whose score passes one of these must be retaken."""
    build: str | None = None
    """The TensorRT engine that was measured."""


def rescale(probabilities: Floats, slope: float, offsets: Floats) -> Floats:
    """softmax(slope * log p + offsets), over the last axis."""
    logits = slope * np.log(np.maximum(probabilities, LEAST_PROBABILITY)) + offsets
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def confidence(rescaled: Floats, label: Integers) -> Floats:
    """The calibrated chance that `label` is right. It is chosen before rescaling, and need not be likeliest after."""
    return np.take_along_axis(rescaled, label[..., None], axis=-1)[..., 0]


def prediction_sets(rescaled: Floats, label: Integers, floors: Floats) -> Flags:
    """(..., classes): the class-conditional conformal set, with the predicted class always in it."""
    return (rescaled >= floors) | (np.arange(len(floors)) == label[..., None])


def other_critical(sets: Flags, label: Integers, critical: Flags) -> Flags:
    """Whether the set holds a critical class other than the predicted one."""
    return np.asarray((sets & critical & (np.arange(len(critical)) != label[..., None])).any(axis=-1))
