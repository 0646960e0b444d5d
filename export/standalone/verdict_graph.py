"""The scores of `decision`, as operators that TensorRT accepts too. Its own table of limits makes them a verdict."""

import numpy as np
from onnx import TensorProto, helper

from edge_uq.decision import limits, quality
from edge_uq.decision.limits import Limit
from edge_uq.decision.mahalanobis import LowRankWhitening, Mahalanobis
from edge_uq.decision.ood_scores import DISTANCES, OOD_SCORES
from edge_uq.decision.picture_check import PictureCheck
from edge_uq.decision.thresholds import MIN_PROBABILITY, MethodCalibration
from edge_uq.decision.verdict import AcceptRule, DecisionRule, method_calibration
from edge_uq.export.standalone.framing_graph import MAX_SIDE, Framed
from edge_uq.export.standalone.network_graph import Sampled
from edge_uq.export.standalone.quality_graph import quality_scores
from edge_uq.export.standalone.values import Value, op
from edge_uq.imaging.input_spec import InputSpec
from edge_uq.result import Reason
from edge_uq.sampling.methods import Method

_FIRST_REASONS = (
    *(Reason.TOO_DARK, Reason.TOO_BRIGHT, Reason.GLARE, Reason.BLURRED),
    Reason.NEW_CAMERA,
    *(Reason.UNFAMILIAR_IMAGE, Reason.UNFAMILIAR_LESION, Reason.UNFAMILIAR_SPREAD),
    *(Reason.UNCERTAIN, Reason.CRITICAL_POSSIBLE, Reason.SMALL_LESION),
    *(Reason.LOW_RESOLUTION, Reason.UNFAMILIAR_SHAPE),
    *(Reason.CRITICAL_LIKELY, Reason.COMPRESSED, *quality.ONLY_LEARNT),
)
REASONS = tuple(
    dict.fromkeys([*_FIRST_REASONS, *(score.reason for score in OOD_SCORES.values()), *quality.PICTURE_REASONS])
)
"""The entries of the `reasons` output. New ones go at the end, so that no host's places move."""
MIN_SIDE = 8
"""A frame with a shorter side is always of low resolution, even under a calibration that has no such check."""
NO_LIMIT = 1e9
"""The threshold of a check that was not calibrated."""
_OWN_LIMITS = [
    Limit("shortest side", "at least", MIN_SIDE, Reason.LOW_RESOLUTION),
    Limit("longest side", "at most", MAX_SIDE, Reason.UNFAMILIAR_SHAPE),
    Limit("new camera", "at most", 0, Reason.NEW_CAMERA),
]
_FLOAT, _INT = TensorProto.FLOAT, TensorProto.INT32


def add_verdict(rule: DecisionRule, method: Method, T: int, spec: InputSpec, image: Framed, sampled: Sampled) -> None:
    """Add the outputs."""
    assert rule.calibration and rule.distances
    calibration, classes = rule.calibration, len(rule.classes)
    fitted, _ = method_calibration(calibration, method, T)
    accept_rule = AcceptRule.of(calibration, fitted, rule.classes)

    mean = op("ReduceMean", sampled.samples, [0], keepdims=0)
    measures = _measures(sampled.samples, mean, T)
    distances = {name: _distance(name, one, sampled) for name, one in rule.distances.fitted.items()}
    chances, barred = _calibrated(mean, sampled.features, rule, fitted)
    label = op("ArgMax", (chances if calibration.calibrated_labels else mean).reshape(1, -1), axis=1).reshape(1)
    is_label = label.equals(np.arange(classes)).as_float()
    scores = {
        "chance": chances.reshape(1, -1),
        "is label": is_label.reshape(1, -1),
        "confidence": chances[label],
        "risk": (chances * accept_rule.is_critical).sum().at_most(1),
        "called critical": (is_label * accept_rule.is_critical).sum(),
        "barred": barred,
        "shortest side": image.frame.min(),
        "longest side": image.longest_side,
        "new camera": mean.constant([float(calibration.new_camera)]),
    }
    scores |= measures | distances | quality_scores(image, spec)
    if rule.distances.check:
        scores |= _learnt_scores(rule.distances.check, sampled.statistics)

    ood_limits = limits.ood_limits(rule.ood_thresholds(method, T))
    failed = limits.failures(_OWN_LIMITS + rule.picture_limits(scores) + ood_limits + accept_rule.limits(), scores)
    never = mean.constant([0.0])
    reasons = op("Concat", *(failed[one].as_float() if one in failed else never for one in REASONS), axis=0)
    retake = (reasons * [one in quality.RETAKE_REASONS for one in REASONS]).max()
    ood = op("Max", *(failed[limit.reason].as_float() for limit in ood_limits))

    outputs = {
        "verdict": (reasons.max() + retake, _INT, 1),
        "label": (label, _INT, 1),
        "confidence": (scores["confidence"], _FLOAT, 1),
        "probabilities": (chances, _FLOAT, classes),
        **{name: (value, _FLOAT, 1) for name, value in measures.items()},
        "ood": (ood, _INT, 1),
        "ood_scores": (op("Concat", *distances.values(), axis=0), _FLOAT, len(distances)),
        "prediction_set": ((chances >= accept_rule.conformal_thresholds).as_float().at_least(is_label), _INT, classes),
        "reasons": (reasons, _INT, len(REASONS)),
        "risk": (scores["risk"], _FLOAT, 1),
        # This is `heavily-compressed`, solved for the step of a JPEG's luminance table.
        "jpeg_limit": (compression_limit(rule) / image.magnification.at_most(1), _FLOAT, 1),
        "raw_probabilities": (mean, _FLOAT, classes),
    }
    for name, (value, kind, width) in outputs.items():
        op("Cast", value, to=kind, output=name)
        value.builder.graph.output.append(helper.make_tensor_value_info(name, kind, [width]))


def compression_limit(rule: DecisionRule) -> float:
    """Return the limit that a host must check itself. It has none to check where a learnt check sees the pixels."""
    assert rule.calibration and rule.distances
    return NO_LIMIT if rule.distances.check else rule.calibration.quality_thresholds.get("heavily-compressed", NO_LIMIT)


def _calibrated(mean: Value, features: Value, rule: DecisionRule, fitted: MethodCalibration) -> tuple[Value, Value]:
    """`thresholds.calibrated`: the (classes,) probabilities, and as (1,) whether the maker's limits bar clearing."""
    assert rule.calibration and rule.distances
    calibration, classes = rule.calibration, rule.classes

    def rescaled(probabilities: Value, slope: float, offsets: Value | tuple[float, ...]) -> Value:
        logits = slope * op("Log", probabilities.at_least(MIN_PROBABILITY)).reshape(1, -1) + offsets
        return op("Softmax", logits, axis=1).reshape(-1)

    offsets: Value | tuple[float, ...] = fitted.offsets
    if correction := rule.distances.correction:
        offsets = fitted.slope * ((features - correction.origin[None]) @ correction.weights.T) + offsets
    scaled, barred = rescaled(mean, fitted.slope, offsets), mean.constant([0.0])
    if not (calibration.maker and fitted.maker):
        return scaled, barred
    makers, kept = rescaled(mean, fitted.maker.slope, fitted.maker.offsets), np.isin(classes, calibration.maker.kept)
    others = (scaled + MIN_PROBABILITY) * ~kept
    joined = makers * kept + (makers * ~kept).sum() * others / others.sum().at_least(MIN_PROBABILITY)
    for limit in limits.barring_limits(calibration, fitted.maker, classes):
        barred = barred.at_least((~limit.passed({limit.score: makers})).as_float())
    return rescaled(joined, 1, calibration.maker.prevalence_offsets), barred


def _measures(samples: Value, mean: Value, T: int) -> dict[str, Value]:
    """Return each measure as (1,). One sample has no spread, and gets the entropy alone."""

    def entropy(values: Value) -> Value:
        return op("Abs", op("ReduceSum", values * op("Log", values.at_least(1e-30)), [-1]))

    measures = {"entropy": entropy(mean)}
    if T == 1:
        return measures
    _, likeliest = mean.builder.several("TopK", 2, mean.reshape(1, -1).name, [2], axis=1)
    bins = op("Floor", samples[..., Value(mean.builder, likeliest, is_float=False).reshape(2, 1)] * 10).at_most(9)
    histograms = op("ReduceMean", bins.equals(np.arange(10)).as_float(), [0], keepdims=0)
    apart = samples - mean
    return measures | {
        "variance": (apart * apart).mean(),
        "bhattacharyya": op("Sqrt", histograms[0] * histograms[1]).sum().at_most(1),
        "mutual_information": (measures["entropy"] - entropy(samples).mean()).at_least(0),
    }


def _distance(name: str, distance: Mahalanobis, sampled: Sampled) -> Value:
    point = sampled.features if DISTANCES[name].of == "features" else sampled.statistics
    if distance.squared:
        point = point * point
    if DISTANCES[name].normalised:
        point = point / op("ReduceL2", point).at_least(1e-12)
    centred, whiten = point - distance.origin[None], distance.whiten
    if isinstance(whiten, LowRankWhitening):
        scaled, directions = centred * whiten.scale, point.constant(whiten.directions)
        whitened = scaled - op("Gemm", scaled, directions, transB=1) @ directions
    else:
        whitened = centred @ whiten.matrix.T
    return op("ReduceL2", whitened - distance.centres, [1], keepdims=0).min()


def _learnt_scores(check: PictureCheck, statistics: Value) -> dict[str, Value]:
    """`PictureCheck.scores`, with 0 for minus infinity, which not every engine computes with. Both pass."""
    scores = {}
    for part in check.parts:
        rows = op("Gemm", statistics.reshape(1, -1), part.weights, part.biases, transB=1)
        highest, leader = rows.max(), op("ArgMax", rows, axis=1, keepdims=0)
        for name, gives in part.rows_by_name.items():
            scores[name] = highest * op("Gather", gives.astype(float), leader)
    return scores
