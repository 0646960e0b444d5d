"""Telling from its graph what a user's network gives, and making that logits.

A graph's ending is all that follows its last layers with weights. An ending that only moves, scales or averages
numbers gives logits. Any other is run on inputs of our own, from small to huge, in place of what those layers give.
That shows what it computes however it was written, and however sure or hesitant the network is.
"""

import copy
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper
from scipy.special import expit, softmax

from edge_uq.arrays import Floats
from edge_uq.errors import ExportError
from edge_uq.export.bundling.graph_files import ExportedNetwork
from edge_uq.export.graph.editing import OUTPUTS, Builder, as_function, needed, renamed, replace_nodes
from edge_uq.imaging.input_spec import InputSpec

LAYERS = ("Gemm", "MatMul", "Conv")
_PLAIN = {
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Gather", "Slice"),
    *("Add", "Sub", "Mul", "Neg", "BatchNormalization", "GlobalAveragePool", "AveragePool", "ReduceMean"),
}
_SCORES = "ending/scores"
# The mean and the deviation of the ending's inputs, trial by trial. Large ones may overflow a hand-written softmax.
_MILD, _EXTREME = [(0, 1), (3, 3), (-3, 3)], [(0, 30), (1e4, 1e4), (-1e4, 1e4)]
_ROWS = 4
# What a clamp, or an epsilon under a logarithm, may add to a probability.
_SLACK = 0.02
# Probabilities may come as percentages or as bytes. Logits pass this in the extreme trials.
_LARGEST_TOTAL = 255
_MIN_PROBABILITY = 1e-7


@dataclass(frozen=True)
class _Scale:
    """How scores stand for probabilities."""

    logarithmic: bool
    total: float = 1

    def probabilities(self, scores: Floats) -> Floats:
        shares = np.exp(scores) if self.logarithmic else scores / self.total
        if shares.shape[1] == 1:
            shares = np.concatenate([1 - shares, shares], axis=1).clip(min=0)
        return shares / shares.sum(axis=1, keepdims=True)


def checked_width(output: Floats, classes: int) -> int:
    """Return how many scores the network gives for an image, from its `output` for some images."""
    width: int = output.shape[1]
    if width != classes and (width, classes) != (1, 2):
        raise ExportError(
            f"the network gives {width} scores for one image, but {classes} classes are named; "
            "name every class, in the order of its outputs"
        )
    if not np.isfinite(output).all():
        raise ExportError("the network gives NaN or infinity; check its weights")
    return width


def with_logits(network: ExportedNetwork, spec: InputSpec, width: int) -> ExportedNetwork:
    """Return the network with a logit for each class. It gives `width` scores of any kind for each image."""
    original, scores = network.logits, OUTPUTS[0]
    assert original is not None
    ending, inputs = _ending(network.graph)
    if any(node.op_type not in _PLAIN for node in ending):
        tensors, mild = _trials(network, spec, ending, inputs)
        scale = _scale(tensors, mild)
        if scale and (found := _logits_among(tensors, scale)) != scores:
            source = found or scores
            graph = _ended(network.graph, source, tensors[source].shape[1], None if found else scale)
            return replace(
                network, graph=graph, logits=lambda *x: scale.probabilities(original(*x)), gives_probabilities=True
            )
    if width > 1:
        return network
    graph = _ended(network.graph, scores, width, None)
    return replace(network, graph=graph, logits=lambda *given: _for_each_class(original(*given)))


def _for_each_class(logits: Floats) -> Floats:
    """One logit is that of the second of two classes, against 0 for the first."""
    return np.concatenate([np.zeros_like(logits), logits], axis=1) if logits.shape[1] == 1 else logits


def _ending(graph: onnx.GraphProto) -> tuple[list[NodeProto], set[str]]:
    """Return the nodes from the last layers to the scores, and what those layers give."""
    stored = {tensor.name: tensor for tensor in graph.initializer}

    def merges_classes(node: NodeProto) -> bool:
        """A matrix that shares each score out among fewer classes is part of the ending."""
        if node.op_type == "Conv" or node.input[1] not in stored:
            return False
        matrix = numpy_helper.to_array(stored[node.input[1]])
        return bool(matrix.min() >= 0) and any(np.allclose(matrix.sum(axis), 1) for axis in range(matrix.ndim))

    reached, layers, sizes = {"views"}, set(), set()
    for node in (node for node in graph.node if reached.intersection(node.input)):
        if node.op_type == "Shape":
            sizes.update(node.output)
            continue
        if node.op_type in LAYERS and not reached.issuperset(node.input[:2]) and not merges_classes(node):
            layers.update(node.output)
        reached.update(node.output)
    ending = [node for node in needed(graph.node, OUTPUTS[:1], layers | sizes) if node.output[0] in reached]
    return ending, layers & {name for node in ending for name in node.input}


def _trials(
    network: ExportedNetwork, spec: InputSpec, ending: list[NodeProto], inputs: set[str]
) -> tuple[dict[str, Floats], int]:
    """Return the ending's tensors in running order, each (rows, numbers), and how many of the first rows are mild."""
    graph, watched = copy.deepcopy(network.graph), []
    del graph.node[:], graph.output[:]
    op = Builder(graph, "trial")
    for number, node in enumerate(network.graph.node):
        name = node.output[0]
        graph.node.append(renamed(node, {name: f"{name}.replaced"} if name in inputs else {}))
        if name in inputs:
            noise = op("RandomNormalLike", f"{name}.replaced", seed=float(1000 * number + 1))
            op("Add", op("Mul", noise, "trial_std"), "trial_mean", output=name)
            watched.append(name)
    watched += [node.output[0] for node in ending]
    graph.input.extend(helper.make_tensor_value_info(n, TensorProto.FLOAT, []) for n in ("trial_mean", "trial_std"))
    run = as_function(graph, network.masks, watched)
    views = 255 * np.random.default_rng(0).random((_ROWS, *spec.shape), np.float32)
    runs = [run(views, trial_mean=np.array(mean, "f"), trial_std=np.array(std, "f")) for mean, std in _MILD + _EXTREME]
    tensors = {
        name: np.concatenate(values).reshape(_ROWS * len(runs), -1).astype(float)
        for name, values in zip(watched, zip(*runs, strict=True), strict=True)
        if isinstance(values[0], np.ndarray) and values[0].dtype.kind == "f" and values[0].shape[:1] == (_ROWS,)
    }
    defined = ~np.isnan(tensors[OUTPUTS[0]]).any(axis=1)
    if not (mild := int(defined[: _ROWS * len(_MILD)].sum())):
        raise ExportError("cannot tell what the network's last operations compute; export it so that it ends in logits")
    return {name: values[defined] for name, values in tensors.items()}, mild


def _scale(tensors: dict[str, Floats], mild: int) -> _Scale | None:
    """Return how the scores stand for probabilities, or None if they are logits. Any other scores are refused."""
    scores = tensors[OUTPUTS[0]]
    logarithmic = bool(scores.max() <= _SLACK)
    shares = np.exp(scores) if logarithmic else scores
    if shares.min() < -_SLACK:
        return None
    if scores.shape[1] == 1:
        if shares.max() > 1 + _SLACK:
            raise ExportError(
                "the network's one output is never negative and can pass 1, so it is neither a logit nor a "
                "probability; export it so that it ends in one of those"
            )
        return _Scale(logarithmic)
    totals = shares.sum(axis=1)
    total = 1.0 if logarithmic else float(np.median(totals[:mild]))
    if np.allclose(totals[:mild], total, rtol=_SLACK, atol=0) and totals.max() < total * (1 + _SLACK):
        return _Scale(logarithmic, total)
    if logarithmic:  # Negated distances are logits, and the logarithms of sigmoids are not.
        alike = (values for values in tensors.values() if values.shape == shares.shape and values.max() > 0)
        separate = any(np.allclose(expit(values), shares, atol=1e-5) for values in alike)
    else:
        separate = not _LARGEST_TOTAL < shares.max() < np.inf
    if separate:
        raise ExportError(
            "the network's scores are not logits and do not sum to 1, as when it ends in a sigmoid for each class or "
            "in part of a softmax; edge-uq needs one class for each image, from logits or a softmax over all classes"
        )
    return None


def _logits_among(tensors: dict[str, Floats], scale: _Scale) -> str | None:
    """Return the last tensor whose softmax the scores are. It keeps what they lose near 0 and 1."""
    with np.errstate(invalid="ignore"):
        wanted = scale.probabilities(tensors[OUTPUTS[0]])
    rows = np.isfinite(wanted).all(axis=1)
    for name, values in reversed(tensors.items()):
        logits = _for_each_class(values)
        usable = logits.shape == wanted.shape and np.isfinite(logits).all()
        if usable and np.allclose(softmax(logits, axis=1)[rows], wanted[rows], rtol=0, atol=1e-6):
            return name
    return None


def _ended(graph: onnx.GraphProto, source: str, width: int, scale: _Scale | None) -> onnx.GraphProto:
    """Return a copy whose first output is made from `source`, which holds logits unless it has a `scale`."""
    graph = copy.deepcopy(graph)
    nodes = [renamed(node, {OUTPUTS[0]: _SCORES}) for node in graph.node]
    del graph.node[:]
    op = Builder(graph, "ending")
    scores = op("Reshape", _SCORES if source == OUTPUTS[0] else source, [-1, width])
    if scale:
        scores = op("Exp", scores) if scale.logarithmic else op("Div", scores, float(scale.total))
    if width == 1:
        scores = op("Concat", op("Sub", 1.0, scores) if scale else op("Mul", scores, 0.0), scores, axis=1)
    op("Identity", op("Log", op("Max", scores, _MIN_PROBABILITY)) if scale else scores, output=OUTPUTS[0])
    for value in (*graph.output, *graph.value_info):
        if value.name == OUTPUTS[0]:
            value.type.tensor_type.shape.dim[1].dim_value = max(width, 2)
    replace_nodes(graph, [*nodes, *graph.node])
    return graph
