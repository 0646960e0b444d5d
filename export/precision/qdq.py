"""INT8, written into the graph as symmetric QuantizeLinear and DequantizeLinear pairs, which TensorRT requires."""

import copy
from collections import Counter, defaultdict
from collections.abc import Collection

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from edge_uq.arrays import Floats
from edge_uq.export.graph.editing import renamed, replace_nodes, trunk

LEVELS = 127
_SAME_RANGE = ("Relu", "MaxPool")


def quantisable(graph: onnx.GraphProto) -> list[NodeProto]:
    """The trunk's convolutions, without those on a 1 x 1 map, which take no time."""
    weights = {tensor.name for tensor in graph.initializer}
    shapes = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}
    return [
        node
        for node in trunk(graph)
        if node.op_type == "Conv"
        and weights.issuperset(node.input[1:])
        and any(dim.dim_value != 1 for dim in shapes.get(node.output[0], [])[2:])
    ]


def range_sources(graph: onnx.GraphProto, layers: Collection[str]) -> dict[str, str]:
    """The tensors that are INT8 when these layers are, each with the tensor whose range it takes.

    A layer is named by its output. What lies between two INT8 layers joins them where it can, so that engines fuse it.
    """
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    sources: dict[str, str] = {}
    for node in trunk(graph):
        made, given = node.output[0], node.input[0]
        if made in layers or (node.op_type == "Add" and sources.keys() >= set(node.input)):
            sources.setdefault(given, given)
            # What a ReLU is about to discard needs no room in the range.
            only_relu = [reader.op_type for reader in readers[made]] == ["Relu"]
            sources[made] = readers[made][0].output[0] if only_relu else made
        elif node.op_type in _SAME_RANGE and given in sources:
            sources[made] = sources[given]
    return sources


def to_int8(
    graph: onnx.GraphProto, layers: Collection[str], limits: dict[str, float], means: dict[str, Floats]
) -> onnx.GraphProto:
    """A copy with `layers` in INT8. `limits` are the tensors' largest magnitudes, and `means` their channel means."""
    graph = copy.deepcopy(graph)
    sources = range_sources(graph, layers)
    weights = {tensor.name: tensor for tensor in graph.initializer}
    described = {value.name: value.type for value in graph.value_info}
    pairs: Counter[str] = Counter()
    nodes: list[NodeProto] = []

    def store(name: str, values: np.ndarray | np.generic) -> str:
        graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def rounded(name: str) -> str:
        """Each reader gets a pair of its own: ONNX Runtime leaves in float whatever shares one."""
        pairs[name] += 1
        new = f"{name}.rounded{pairs[name]}"
        step = np.float32(max(limits[sources[name]], 1e-6) / LEVELS)
        scale = [store(f"{new}.scale", step), store(f"{new}.zero", np.int8(0))]
        # One scale has no use for an axis, but a different one keeps the pairs from being merged again.
        nodes.append(helper.make_node("QuantizeLinear", [name, *scale], [f"{new}.levels"], axis=pairs[name] % 4))
        nodes.append(helper.make_node("DequantizeLinear", [f"{new}.levels", *scale], [new]))
        graph.value_info.append(helper.make_value_info(new, described[name]))
        return new

    for original in list(graph.node):
        node = renamed(original, {})
        node.input[:] = [rounded(name) if name in sources else name for name in original.input]
        if (made := node.output[0]) in layers:
            exact = numpy_helper.to_array(weights[node.input[1]])
            levels, scales = _per_channel(exact)
            stored = [store(f"{made}.{part}", values) for part, values in (("int8", levels), ("scales", scales))]
            zeros = store(f"{made}.zeros", np.zeros(len(scales), np.int8))
            nodes.append(helper.make_node("DequantizeLinear", [*stored, zeros], [f"{made}.weights"], axis=0))
            bias = numpy_helper.to_array(weights[node.input[2]]) if len(node.input) > 2 else np.zeros_like(scales)
            drift = _drift((levels.T * scales).T - exact, means[original.input[0]])
            node.input[1:] = [f"{made}.weights", store(f"{made}.bias", (bias - drift).astype(np.float32))]
        nodes.append(node)
    replace_nodes(graph, nodes)
    return graph


def _per_channel(weights: Floats) -> tuple[np.ndarray, Floats]:
    scales = np.maximum(np.abs(weights).reshape(len(weights), -1).max(axis=1) / LEVELS, 1e-7).astype(np.float32)
    return np.rint(weights.T / scales).T.astype(np.int8), scales


def _drift(errors: Floats, means: Floats) -> Floats:
    """How far the weights' rounding moves each output channel's mean (Nagel et al. 2019, bias correction)."""
    by_group = means.reshape(-1, errors.shape[1])
    summed = errors.reshape(len(by_group), -1, errors.shape[1], errors[0, 0].size).sum(axis=3)
    return np.einsum("goi,gi->go", summed, by_group).ravel()
