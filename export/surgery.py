"""What the changes to an ONNX graph have in common."""

from collections.abc import Iterable, Sequence

import onnx
from onnx import NodeProto, helper

# From opset 20, TensorRT takes GridSample's `linear` for nearest-neighbour.
OPSET = 18
_IR_VERSION = 8
OUTPUTS = ("row_logits", "row_features", "row_statistics")


def as_model(graph: onnx.GraphProto) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="edge-uq")


def needed(nodes: Sequence[NodeProto], outputs: Iterable[str], stop_at: Iterable[str] = ()) -> list[NodeProto]:
    """The nodes that `outputs` depend on, in running order."""
    given = set(stop_at)
    wanted = set(outputs) - given
    kept = []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            kept.append(node)
            wanted.update(set(node.input) - given - {""})
    return kept[::-1]


def renamed(node: NodeProto, names: dict[str, str]) -> NodeProto:
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.ClearField("name")
    copy.input[:] = [names.get(name, name) for name in node.input]
    copy.output[:] = [names.get(name, name) for name in node.output]
    return copy


def replace_nodes(graph: onnx.GraphProto, nodes: Sequence[NodeProto]) -> None:
    """Give the graph these nodes, less those that no output needs, and drop the tensors that none reads."""
    kept = [renamed(node, {}) for node in needed(nodes, [output.name for output in graph.output])]
    used = {name for node in kept for name in node.input}
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name not in used:
            del graph.initializer[position]
    del graph.node[:]
    graph.node.extend(kept)


def trunk(graph: onnx.GraphProto) -> list[NodeProto]:
    """All that leads from the views to the last layer's input: the part that may run at a lower precision."""
    reached, nodes = {"views"}, []
    for node in needed(graph.node, ["row_features"]):
        if reached.intersection(node.input):
            reached.update(node.output)
            nodes.append(node)
    return nodes
