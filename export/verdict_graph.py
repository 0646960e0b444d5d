"""`edge_uq.verdict`, with its measures, distances and picture quality, as operators that TensorRT accepts too."""

import numpy as np
from onnx import TensorProto, helper

from edge_uq import quality
from edge_uq.distances import Mahalanobis
from edge_uq.export.surgery import Builder
from edge_uq.methods import Method
from edge_uq.result import Reason
from edge_uq.thresholds import LEAST_PROBABILITY
from edge_uq.verdict import UNFAMILIAR, Judge, procedure_for

REASONS = (
    *quality.FAULTS,
    Reason.NEW_CAMERA,
    *(Reason.UNFAMILIAR_IMAGE, Reason.UNFAMILIAR_LESION, Reason.UNFAMILIAR_SPREAD),
    *(Reason.UNCERTAIN, Reason.CRITICAL_POSSIBLE),
)
_FLOAT, _INT = TensorProto.FLOAT, TensorProto.INT32

# `quality.measure`'s four second differences, as kernels.
_BENDS = np.zeros((4, 3, 3), np.float32)
_BENDS[:, 1, 1] = -2
_BENDS[0, 1, ::2] = _BENDS[1, ::2, 1] = _BENDS[2, (0, 2), (0, 2)] = _BENDS[3, (0, 2), (2, 0)] = 1


def add_verdict(
    op: Builder, judge: Judge, method: Method, count: int, size: int, samples: str, features: str, statistics: str
) -> None:
    """Add the outputs. Conditions are 0 or 1, and each asks that all is well, so that a NaN fails it."""
    assert judge.calibration and judge.distances
    calibration, classes = judge.calibration, len(judge.classes)
    procedure, _ = procedure_for(calibration, method, count)

    def beyond(value: str | float, limit: str | float) -> str:
        return op("Cast", op("Not", op("LessOrEqual", value, limit)), to=_FLOAT)

    mean = op("ReduceMean", samples, [0], keepdims=0)
    label = op("Reshape", op("ArgMax", op("Reshape", mean, [1, -1]), axis=1), [1])
    measures = _measures(op, samples, mean, count)
    length = op("Max", op("ReduceL2", features), 1e-12)
    distances = {
        "lesion": _distance(op, judge.distances.lesion, op("Div", features, length)),
        "image": _distance(op, judge.distances.image, statistics),
    }
    unfamiliar = {
        UNFAMILIAR.get(name, Reason.UNFAMILIAR_SPREAD): beyond((measures | distances)[name], limit)
        for name, limit in judge.ood_limits(method, count).items()
    }

    logits = op("Mul", op("Log", op("Max", mean, LEAST_PROBABILITY)), procedure.slope)
    rescaled = op("Reshape", op("Softmax", op("Add", logits, np.array([procedure.offsets])), axis=1), [-1])
    confidence = op("Gather", rescaled, label)
    is_label = op("Cast", op("Equal", np.arange(classes), label), to=_FLOAT)
    in_set = op("Max", op("Cast", op("GreaterOrEqual", rescaled, np.array(procedure.set_floors)), to=_FLOAT), is_label)
    critical = np.isin(judge.classes, calibration.policy.critical).astype(float)

    scores = _quality(op, size)
    faults = {
        fault: beyond(score, calibration.quality_limits.get(fault, 1e9))
        for fault, score in zip(quality.FAULTS, scores, strict=False)
    }
    faults[Reason.TOO_DARK] = op("Max", faults[Reason.TOO_DARK], beyond(float(quality.DARKEST_USABLE), scores[-1]))
    raised = faults | unfamiliar
    raised[Reason.UNCERTAIN] = beyond(procedure.least_confidence or 2.0, confidence)
    raised[Reason.CRITICAL_POSSIBLE] = op("ReduceMax", op("Mul", op("Sub", in_set, is_label), critical))
    fixed = {reason: np.array([float(reason is Reason.NEW_CAMERA and calibration.new_camera)]) for reason in REASONS}
    reasons = op("Concat", *(raised.get(reason, fixed[reason]) for reason in REASONS), axis=0)

    outputs = {
        "verdict": (op("Add", op("ReduceMax", reasons), op("Max", *faults.values())), _INT, 1),
        "label": (label, _INT, 1),
        "confidence": (confidence, _FLOAT, 1),
        "probabilities": (mean, _FLOAT, classes),
        **{name: (value, _FLOAT, 1) for name, value in measures.items()},
        "ood": (op("Max", *unfamiliar.values()), _INT, 1),
        "ood_scores": (op("Concat", *distances.values(), axis=0), _FLOAT, 2),
        "prediction_set": (in_set, _INT, classes),
        "reasons": (reasons, _INT, len(REASONS)),
    }
    for name, (value, kind, width) in outputs.items():
        op("Cast", value, to=kind, output=name)
        op.graph.output.append(helper.make_tensor_value_info(name, kind, [width]))


def _measures(op: Builder, samples: str, mean: str, count: int) -> dict[str, str]:
    """Each (1,). One sample has no spread, and gets the entropy alone."""

    def entropy(values: str) -> str:
        return op("Abs", op("ReduceSum", op("Mul", values, op("Log", op("Max", values, 1e-30))), [-1]))

    def overall_mean(values: str) -> str:
        return op("ReduceMean", op("Reshape", values, [-1]))

    measures = {"entropy": entropy(mean)}
    if count == 1:
        return measures
    apart = op("Sub", samples, mean)
    likeliest = op.several("TopK", 2, op("Reshape", mean, [1, -1]), [2], axis=1)[1]
    scores = op("Gather", samples, op("Reshape", likeliest, [2, 1]), axis=1)
    places = op("Min", op("Floor", op("Mul", scores, 10.0)), 9.0)
    histograms = op("ReduceMean", op("Cast", op("Equal", places, np.arange(10.0)), to=_FLOAT), [0], keepdims=0)
    overlap = op("ReduceSum", op("Sqrt", op("ReduceProd", histograms, [0], keepdims=0)))
    return measures | {
        "variance": overall_mean(op("Mul", apart, apart)),
        "bhattacharyya": op("Min", overlap, 1.0),
        "mutual_information": op("Relu", op("Sub", measures["entropy"], overall_mean(entropy(samples)))),
    }


def _distance(op: Builder, distance: Mahalanobis, point: str) -> str:
    whitened = op("MatMul", op("Sub", point, distance.origin[None]), distance.whitening.T)
    return op("ReduceMin", op("ReduceL2", op("Sub", whitened, distance.centres), [1], keepdims=0))


def _quality(op: Builder, size: int) -> list[str]:
    """`quality.measure`, each score as (1,)."""
    pixels = op("Reshape", op("Cast", "square", to=_FLOAT), [-1, 3])
    levels = op("Reshape", pixels, [-1])

    def share_from(values: str, level: int) -> str:
        return op("ReduceMean", op("Cast", op("GreaterOrEqual", values, float(level)), to=_FLOAT))

    green = op("Reshape", op("Gather", pixels, [1], axis=1), [1, 1, size, size])
    bends = op("Conv", op("AveragePool", green, kernel_shape=[2, 2], strides=[2, 2]), _BENDS[:, None])
    return [
        op("Neg", op("ReduceMean", levels)),
        share_from(levels, quality.CLIPPED),
        share_from(op("ReduceMin", pixels, [1], keepdims=0), quality.WHITE),
        op("Neg", op("ReduceMin", op("ReduceMean", op("Abs", bends), [0, 2, 3], keepdims=0))),
        op("ReduceMax", levels),
    ]
