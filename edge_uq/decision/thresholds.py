"""A stored calibration, and how it is applied. `edge_uq.calibration` fits it."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from edge_uq.arrays import Flags, Floats, Integers
from edge_uq.decision.baseline import Baseline, Levels
from edge_uq.result import Reason
from edge_uq.sampling.methods import Method
from edge_uq.sampling.stopping import StoppingRule
from edge_uq.schema import FrozenModel, stored_as

DEFAULT_MAX_ERROR = 0.05
DEFAULT_SENSITIVITY = 0.95
CONFIDENCE_LEVEL = 0.9
"""Of every bound: a limit may be broken in at most a tenth of all calibrations."""
MIN_PROBABILITY = 1e-12


class Bin(FrozenModel):
    """The answers whose confidence fell in one tenth of the range."""

    count: int
    confidence: float | None
    accuracy: float | None


class OperatingPoint(FrozenModel):
    """The two thresholds that a calibration would have had under another sensitivity."""

    sensitivity: float
    risk_threshold: float
    accept_threshold: float | None


class MakerScaling(FrozenModel):
    """One method's part of the maker's calibration, which a site's keeps for the classes that it lacks."""

    slope: float
    offsets: tuple[float, ...]
    class_limits: tuple[float | None, ...] = ()


class Maker(FrozenModel):
    sensitivity: float
    lesions: dict[str, int]
    """For each critical class that had a promise of its own, the lesions behind it."""
    kept: tuple[str, ...] = ()
    """The classes that the site had few or none of. They keep the maker's probabilities."""
    prevalence_offsets: tuple[float, ...] = ()
    """The site's `prevalence`, which applies after the two are joined."""


class MethodCalibration(FrozenModel):
    """The calibration of one method at one T, or under the stopping rule."""

    slope: float
    offsets: tuple[float, ...]
    conformal_thresholds: Annotated[tuple[float, ...], stored_as("set_floors")]
    """A class is in the prediction set when its rescaled probability reaches its threshold."""
    accept_threshold: Annotated[float | None, stored_as("least_confidence")]
    """The confidence that is needed for `accept`; None where none meets the error limit, or there is no limit."""
    ood_thresholds: Annotated[dict[str, float], stored_as("ood_limits")]
    """For the uncertainty measures."""
    bins: tuple[Bin, ...]
    ece: float
    accepted: int
    accepted_wrong: int
    risk_threshold: float | None = None
    """An image is cleared only with a lower risk, so 0 clears none. None where no sensitivity is promised."""
    alternatives: tuple[OperatingPoint, ...] = ()
    class_limits: tuple[float | None, ...] = ()
    """For each critical class, the probability of that class alone under which it would keep its promise.

    No verdict of this calibration uses them. A site that lacks the class does.
    """
    maker: MakerScaling | None = None
    baseline: Baseline | None = None
    """For `monitor`. A calibration whose last images had no labels has none."""


class Policy(FrozenModel):
    critical: tuple[str, ...]
    """Spelt as the model's classes are."""
    max_error: float | None = None
    """Of the accepted answers, the share whose label may be wrong. Without one, the policy rules out."""
    sensitivity: float | None = None
    """Of a critical class's lesions, the share that must not be cleared. None promises nothing."""
    prevalence: float | None = None
    """The critical share of the lesions where the model is used. None is the calibration images' own."""
    disabled_checks: tuple[Reason, ...] = ()
    """The checks of the picture that are turned off."""

    @property
    def rules_out(self) -> bool:
        """Whether `accept` says only that the critical classes are ruled out, and vouches for no label."""
        return self.max_error is None

    def is_critical(self, classes: Sequence[str]) -> Flags:
        """Return (classes,)."""
        return np.array([name in self.critical for name in classes])


class PromisedGroup(FrozenModel):
    """The lesions that one bound on the share cleared rests on: one critical class's, or those of all scarce ones."""

    classes: tuple[str, ...]
    lesions: int
    max_cleared: int | None
    """How many of them may fall under the risk threshold; None where they are too few for any bound."""
    of_maker: bool = False
    """They are the maker's lesions and not the site's, and the maker's limit for the class applies."""


class Calibration(FrozenModel):
    """Everything fitted for one back end and precision, apart from the distances' matrices."""

    inherited: bool = False
    """Measured on another graph, which gave the same golden outputs."""
    new_camera: bool = False
    """The OOD part was refitted on a camera whose labels the rest has never seen."""
    policy: Policy
    calibrated_labels: bool = True
    """Whether the label is the likeliest class after scaling, or the likeliest before."""
    class_counts: tuple[int, ...]
    distance_thresholds: Annotated[dict[str, float], stored_as("distance_limits")]
    ood_measure: str | None = None
    """The uncertainty measure that sets `ood` beside the distances, after a Parzen-window fit."""
    by_method: Annotated[dict[Method, tuple[MethodCalibration, ...]], stored_as("procedures")]
    """For each method, T = 1, 2, 3 and so on, since a promise holds only at the T that it was fitted for."""
    stopping: StoppingRule | None = None
    adaptive: dict[Method, MethodCalibration] = Field(default_factory=dict)
    """For the methods that vary the views: the calibration of what `stopping` gives."""
    quality_thresholds: Annotated[dict[str, float], stored_as("quality_limits")] = Field(default_factory=dict)
    """By the names of `quality.CHECKS`."""
    lesions: int | None = None
    """The number of separate lesions behind both limits; None where images were counted instead."""
    promised: tuple[PromisedGroup, ...] = ()
    maker: Maker | None = None
    """In a calibration on a site's images: what is kept of the one that the bundle was exported with."""
    distance_levels: dict[str, Levels] = Field(default_factory=dict)
    distance_images: int = 0
    """With `distance_levels`, how each distance was distributed over how many images, for `monitor`."""
    build: str | None = None
    """The TensorRT engine that was measured."""

    def of_method(self, method: Method) -> tuple[MethodCalibration, ...]:
        """Return a method's calibration for each T, or none. This is where `bsm` becomes the one pass that it is."""
        return self.by_method.get(Method.SINGLE if method is Method.BSM else method, ())

    def class_shares(self, classes: Sequence[str]) -> Floats:
        """Return (classes,): how common the calibrated probabilities take each class to be."""
        counts, prevalence = np.array(self.class_counts) + 1.0, self.policy.prevalence
        if prevalence is not None:
            critical = self.policy.is_critical(classes)
            counts *= np.where(
                critical, prevalence / counts[critical].sum(), (1 - prevalence) / counts[~critical].sum()
            )
        return counts / counts.sum()

    def why_nothing_is_accepted(self, fitted: MethodCalibration) -> str | None:
        """Return what is lacking, if this method refers every image."""
        policy = self.policy
        if self.new_camera:
            return "it was last calibrated without labels; run `edge-uq calibrate` on labelled images"
        scarce = [group for group in self.promised if group.max_cleared is None]
        if policy.rules_out and scarce:
            names = " or ".join(scarce[0].classes)
            return f"{scarce[0].lesions} lesions of {names} are too few for a sensitivity of {policy.sensitivity:g}"
        if fitted.accept_threshold is None and not policy.rules_out:
            return f"no threshold shows an error within {policy.max_error:g} on {sum(self.class_counts)} images"
        if not fitted.accepted:
            return "no calibration image passes its thresholds; the network must tell the classes apart better"
        return None


def rescale(probabilities: Floats, slope: float, offsets: Floats) -> Floats:
    """Return softmax(slope * log p + offsets), over the last axis of (..., classes)."""
    logits = slope * np.log(np.maximum(probabilities, MIN_PROBABILITY)) + offsets
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


class Calibrated(NamedTuple):
    probabilities: Floats
    """(..., classes)"""
    barred: Flags
    """(...): the maker's limit for a class that the site lacks forbids clearing the image."""


def calibrated(
    mean: Floats, correction: Floats | None, calibration: Calibration, fitted: MethodCalibration, classes: Sequence[str]
) -> Calibrated:
    """Return the calibrated probabilities for the (..., classes) mean of the samples, and any site's correction."""
    offsets, maker = np.array(fitted.offsets), calibration.maker
    scaled = rescale(mean, fitted.slope, offsets if correction is None else offsets + fitted.slope * correction)
    probabilities, barred = with_makers(scaled, mean, maker, fitted.maker, calibration.promised, classes)
    if maker:
        probabilities = rescale(probabilities, 1, np.array(maker.prevalence_offsets))
    return Calibrated(probabilities, barred)


def with_makers(
    scaled: Floats,
    mean: Floats,
    maker: Maker | None,
    scaling: MakerScaling | None,
    promised: Sequence[PromisedGroup],
    classes: Sequence[str],
) -> Calibrated:
    """Give the classes that a site lacks the maker's probabilities. The others share the rest as in `scaled`."""
    if not (maker and scaling):
        return Calibrated(scaled, np.zeros(mean.shape[:-1], bool))
    makers, kept = rescale(mean, scaling.slope, np.array(scaling.offsets)), np.isin(classes, maker.kept)
    others = np.where(kept, 0, scaled + MIN_PROBABILITY)
    rest = np.where(kept, 0, makers).sum(axis=-1, keepdims=True)
    joined = np.where(kept, makers, rest * others / np.maximum(others.sum(axis=-1, keepdims=True), MIN_PROBABILITY))
    return Calibrated(joined, np.asarray((makers >= maker_limits(promised, scaling, classes)).any(axis=-1)))


def maker_limits(promised: Sequence[PromisedGroup], maker: MakerScaling, classes: Sequence[str]) -> Floats:
    """Return (classes,): the maker's limit for each class whose promise rests on it, and 2 for every other."""
    limits = np.full(len(classes), 2.0)
    for place in (classes.index(group.classes[0]) for group in promised if group.of_maker):
        limits[place] = maker.class_limits[place] or 0
    return limits


def risk(rescaled: Floats, is_critical: Flags) -> Floats:
    """Return (...): the calibrated chance of any critical class."""
    return np.minimum(rescaled[..., is_critical].sum(axis=-1), 1)


def prediction_sets(rescaled: Floats, label: Integers, thresholds: Floats) -> Flags:
    """Return (..., classes): the class-conditional conformal set, with the predicted class always in it."""
    return (rescaled >= thresholds) | (np.arange(len(thresholds)) == label[..., None])
