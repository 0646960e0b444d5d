"""FP16, written into the graph's types, since TensorRT 11 has no flag for it."""

import copy

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from edge_uq.errors import ExportError
from edge_uq.export.graph.editing import renamed, replace_nodes, trunk

# Sums of squares and exponentials leave float16's range, and Resize takes float32 scales only.
_KEPT_EXACT = {"LayerNormalization", "InstanceNormalization", "Softmax", "Pow", "Exp", "ReduceL2", "Resize", "Cast"}
_LARGEST = float(np.finfo(np.float16).max)


def to_half(graph: onnx.GraphProto) -> onnx.GraphProto:
    """Return a copy whose trunk computes in float16. Inputs, the last layer and the statistics stay float32."""
    graph = copy.deepcopy(graph)
    weights = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    described = (*graph.input, *graph.value_info, *graph.output)
    floats = {*weights, *(value.name for value in described if value.type.tensor_type.elem_type == TensorProto.FLOAT)}
    lowered = {node.output[0] for node in trunk(graph) if node.op_type not in _KEPT_EXACT and node.output[0] in floats}
    halves: dict[str, str] = {}
    nodes: list[NodeProto] = []
    for node in graph.node:
        if node.output[0] not in lowered:
            nodes.append(node)
            continue
        for name in dict.fromkeys(name for name in node.input if name in floats and name not in halves):
            halves[name] = f"{name}.fp16"
            if name in weights:
                graph.initializer.append(_half_weights(weights[name], halves[name]))
            else:
                nodes.append(helper.make_node("Cast", [name], [halves[name]], to=TensorProto.FLOAT16))
        made = [name for name in node.output if name in floats]
        halves |= {name: f"{name}.fp16" for name in made}
        nodes.append(renamed(node, halves))
        nodes += [helper.make_node("Cast", [halves[name]], [name], to=TensorProto.FLOAT) for name in made]
    for value in (value for value in described if value.name in halves):
        graph.value_info.append(helper.make_value_info(halves[value.name], value.type))
        graph.value_info[-1].type.tensor_type.elem_type = TensorProto.FLOAT16
    replace_nodes(graph, nodes)
    return graph


def emulating(half: onnx.GraphProto) -> onnx.GraphProto:
    """Return a copy of `to_half`'s graph that rounds each result to float16, and overflows, on a CPU too.

    ONNX Runtime computes such a graph in float32 there, which would hide from a comparison what a GPU does to it.
    """
    graph = copy.deepcopy(half)
    nodes = []
    for node in graph.node:
        made = [name for name in node.output if name.endswith(".fp16")]
        if node.op_type == "Cast" and made:
            nodes += _rounding(node.input[0], made[0])
            continue
        nodes.append(renamed(node, {name: f"{name}.exact" for name in made}))
        nodes += [step for name in made for step in _rounding(f"{name}.exact", name)]
    for value in graph.value_info:
        if value.name.endswith(".fp16"):
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for tensor in graph.initializer:
        if tensor.name.endswith(".fp16"):
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    replace_nodes(graph, nodes)
    return graph


def _rounding(exact: str, rounded: str) -> list[NodeProto]:
    return [
        helper.make_node("Cast", [exact], [f"{rounded}.narrow"], to=TensorProto.FLOAT16),
        helper.make_node("Cast", [f"{rounded}.narrow"], [rounded], to=TensorProto.FLOAT),
    ]


def _half_weights(tensor: TensorProto, name: str) -> TensorProto:
    values = numpy_helper.to_array(tensor)
    if np.abs(values[np.isfinite(values)]).max(initial=0) > _LARGEST:
        raise ExportError(f"{tensor.name} holds values beyond float16's range; export with --precision fp32")
    return numpy_helper.from_array(values.astype(np.float16), name)
