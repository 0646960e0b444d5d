"""INT8, written into the graph as QuantizeLinear and DequantizeLinear pairs.

TensorRT takes only symmetric pairs. A CPU is fast only when a ReLU between two convolutions disappears into an
unsigned pair. So each gets its own graph, and the two compute the same numbers: unsigned levels are signed ones that
are shifted by 128, and the shift is folded into the biases on either side.
"""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from edge_uq.arrays import Floats
from edge_uq.export.graph.editing import renamed, replace_nodes, trunk

LEVELS = 127
_UNSIGNED_LEVELS, _SHIFT = 255, 128


def quantisable(graph: onnx.GraphProto) -> list[NodeProto]:
    """Return the trunk's convolutions, without those that INT8 makes no faster: on the colours, or on a 1 x 1 map."""
    weights = {tensor.name for tensor in graph.initializer}
    shapes = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}
    return [
        node
        for node in trunk(graph)
        if node.op_type == "Conv"
        and weights.issuperset(node.input[1:])
        and [dim.dim_value for dim in shapes.get(node.input[0], [])[1:2]] != [3]
        and any(dim.dim_value != 1 for dim in shapes.get(node.output[0], [])[2:])
    ]


@dataclass(frozen=True)
class Ranges:
    """All that an INT8 graph needs beside the float one."""

    layers: Collection[str]
    """The convolutions that are INT8, each named by its output."""
    limits: dict[str, float]
    """By tensor, the largest magnitude that is kept."""
    means: dict[str, Floats]
    """By tensor, its channel means."""

    def fits(self, graph: onnx.GraphProto) -> bool:
        """Return whether the graph has these layers and tensors. Another release of PyTorch may name them otherwise."""
        known = {node.output[0] for node in quantisable(graph)}
        return known.issuperset(self.layers) and self.limits.keys() >= range_sources(graph, self.layers).keys()


class _Structure:
    """Which node reads each tensor, and which nodes are a ReLU or a ReLU6."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.readers[name].append(node)

    def ceiling(self, node: NodeProto) -> float | None:
        """Return the largest value that a rectifier lets through, or None for any other node."""
        if node.op_type == "Clip" and len(node.input) == 3 and self.weights.keys() >= set(node.input[1:]):
            low, high = (numpy_helper.to_array(self.weights[name]).item() for name in node.input[1:])
            return high if low == 0 else None
        return math.inf if node.op_type == "Relu" else None

    def rectifier_after(self, name: str) -> NodeProto | None:
        """Return the rectifier that alone reads a tensor, if one does."""
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and self.ceiling(readers[0]) else None


def range_sources(graph: onnx.GraphProto, layers: Collection[str]) -> dict[str, str]:
    """Return the tensors that are INT8 when these layers are, each with the tensor whose range it takes.

    What lies between two INT8 layers joins them where it can, so that engines fuse it.
    """
    structure = _Structure(graph)
    sources: dict[str, str] = {}
    for node in trunk(graph):
        made, given = node.output[0], node.input[0]
        if made in layers or (node.op_type == "Add" and sources.keys() >= set(node.input)):
            sources.setdefault(given, given)
            # What a rectifier is about to discard needs no room in the range.
            rectifier = structure.rectifier_after(made)
            sources[made] = rectifier.output[0] if rectifier else made
        elif given in sources and (node.op_type == "MaxPool" or structure.ceiling(node)):
            sources[made] = sources[given]
    return sources


def to_int8(graph: onnx.GraphProto, ranges: Ranges, symmetric: bool) -> onnx.GraphProto:
    """Return a copy with the layers of `ranges` in INT8: `symmetric` for TensorRT, or else for a CPU."""
    graph = copy.deepcopy(graph)
    layers, sources, structure = ranges.layers, range_sources(graph, ranges.layers), _Structure(graph)
    steps = {name: np.float32(max(ranges.limits[source], 1e-6) / LEVELS) for name, source in sources.items()}
    # By the output of a rectifier that lies between INT8 layers alone: the output of the layer before it.
    unsigned: dict[str, str] = {}
    for layer in layers:
        rectifier = structure.rectifier_after(layer)
        if rectifier and all(_takes_unsigned(one, layers) for one in structure.readers[rectifier.output[0]]):
            limit = min(ranges.limits[rectifier.output[0]], structure.ceiling(rectifier) or math.inf)
            unsigned[rectifier.output[0]] = layer
            # Rounded down, so that the top level never passes the rectifier's ceiling.
            steps[rectifier.output[0]] = np.nextafter(np.float32(max(limit, 1e-6) / _UNSIGNED_LEVELS), np.float32(0))
    shifts = {layer: _SHIFT * steps[name] * symmetric for name, layer in unsigned.items()}
    described = {value.name: value.type for value in graph.value_info}
    pairs: Counter[str] = Counter()
    nodes: list[NodeProto] = []

    def store(name: str, values: np.ndarray | np.generic) -> str:
        graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def rounded(name: str, reader: NodeProto) -> str:
        """TensorRT gets a pair for each reader. ONNX Runtime leaves in float a layer that feeds several."""
        if pairs[name] and not symmetric:
            return f"{name}.rounded1"
        pairs[name] += 1
        new, given = f"{name}.rounded{pairs[name]}", unsigned.get(name, name)
        zero = np.int8(0) if symmetric else np.uint8(0 if name in unsigned else _SHIFT)
        scale = [store(f"{new}.scale", steps[name]), store(f"{new}.zero", zero)]
        if name in unsigned and symmetric and any(pads := _take_padding(reader)):
            # A shifted zero is no longer the zero that a convolution pads with.
            filling = [store(f"{new}.pads", np.array(pads, np.int64)), store(f"{new}.fill", -shifts[given])]
            nodes.append(helper.make_node("Pad", [given, *filling], [given := f"{new}.padded"]))
        else:
            graph.value_info.append(helper.make_value_info(new, described[name]))
        # One scale has no use for an axis, but a different one keeps the pairs from being merged again.
        nodes.append(helper.make_node("QuantizeLinear", [given, *scale], [f"{new}.levels"], axis=pairs[name] % 4))
        nodes.append(helper.make_node("DequantizeLinear", [f"{new}.levels", *scale], [new]))
        return new

    # An unsigned pair's own saturation does its rectifier's work.
    for original in [node for node in graph.node if node.output[0] not in unsigned]:
        node, given = renamed(original, {}), next(iter(original.input), "")
        node.input[:] = [rounded(name, node) if name in sources else name for name in original.input]
        if (made := node.output[0]) in layers:
            exact = numpy_helper.to_array(structure.weights[node.input[1]])
            levels, scales = _per_channel(exact)
            stored = [store(f"{made}.{part}", values) for part, values in (("int8", levels), ("scales", scales))]
            zeros = store(f"{made}.zeros", np.zeros(len(scales), np.int8))
            nodes.append(helper.make_node("DequantizeLinear", [*stored, zeros], [f"{made}.weights"], axis=0))
            bias = numpy_helper.to_array(structure.weights[node.input[2]]) if len(node.input) > 2 else 0
            bias = bias - _drift((levels.T * scales).T - exact, ranges.means[given]) - shifts.get(made, 0)
            bias += shifts.get(unsigned.get(given, ""), 0) * levels.reshape(len(levels), -1).sum(axis=1) * scales
            bias_name = f"{made}.{'symmetric' if symmetric else 'unsigned'}_bias"
            node.input[1:] = [f"{made}.weights", store(bias_name, bias.astype(np.float32))]
        nodes.append(node)
    replace_nodes(graph, nodes)
    return graph


def _takes_unsigned(reader: NodeProto, layers: Collection[str]) -> bool:
    automatic = any(one.name == "auto_pad" and one.s.startswith(b"SAME") for one in reader.attribute)
    return reader.output[0] in layers and not automatic


def _take_padding(convolution: NodeProto) -> list[int]:
    """Remove a convolution's padding, and return it as a Pad node takes it."""
    for attribute in (one for one in convolution.attribute if one.name == "pads"):
        pads, half = list(attribute.ints), len(attribute.ints) // 2
        attribute.ints[:] = [0] * len(pads)
        return [0, 0, *pads[:half], 0, 0, *pads[half:]]
    return []


def _per_channel(weights: Floats) -> tuple[np.ndarray, Floats]:
    scales = np.maximum(np.abs(weights).reshape(len(weights), -1).max(axis=1) / LEVELS, 1e-7).astype(np.float32)
    return np.rint(weights.T / scales).T.astype(np.int8), scales


def _drift(errors: Floats, means: Floats) -> Floats:
    """Return how far the weights' rounding moves each output channel's mean (Nagel et al. 2019)."""
    by_group = means.reshape(-1, errors.shape[1])
    summed = errors.reshape(len(by_group), -1, errors.shape[1], errors[0, 0].size).sum(axis=3)
    return np.einsum("goi,gi->go", summed, by_group).ravel()
