"""What the changes to an ONNX graph have in common."""

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import NodeProto, helper, numpy_helper

from edge_uq.arrays import Floats
from edge_uq.backends.onnx_runtime import CPU, open_session
from edge_uq.sampling.masks import MaskSpec

# From opset 20, TensorRT takes GridSample's `linear` for nearest-neighbour.
OPSET = 18
_IR_VERSION = 8
OUTPUTS = ("row_logits", "row_features", "row_statistics")
RANDOM = {"Dropout", "Bernoulli", "Multinomial"} | {
    f"Random{k}{s}" for k in ("Normal", "Uniform") for s in ("", "Like")
}


def as_model(graph: onnx.GraphProto) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="edge-uq")


def as_function(
    graph: onnx.GraphProto, masks: Sequence[MaskSpec], tensors: Sequence[str] = OUTPUTS[:1]
) -> Callable[..., list[Floats]]:
    """Return a function from views, and any other inputs by name, to these tensors. A mask not given drops nothing."""
    model, outputs = as_model(graph), {output.name for output in graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensors if name not in outputs)
    session = open_session(model.SerializeToString(), CPU)

    def run(views: Floats, **inputs: Floats) -> list[Floats]:
        no_dropout = {mask.name: np.ones((len(views), *mask.shape), np.float32) for mask in masks}
        return list(session.run(tensors, {"views": views, **no_dropout, **inputs}))

    return run


class Builder:
    """Appends nodes to a graph. An input that is no name becomes a constant, float32 or int64."""

    def __init__(self, graph: onnx.GraphProto, prefix: str) -> None:
        self.graph = graph
        self._names = (f"{prefix}/{number}" for number in itertools.count())

    def __call__(self, operator: str, *inputs: ArrayLike, output: str | None = None, **attributes: Any) -> str:
        (made,) = self.several(operator, 1, *inputs, **attributes)
        self.graph.node[-1].output[0] = output or made
        return output or made

    def several(self, operator: str, outputs: int, *inputs: ArrayLike, **attributes: Any) -> list[str]:
        names = [value if isinstance(value, str) else self._constant(np.asarray(value)) for value in inputs]
        made = [next(self._names) for _ in range(outputs)]
        self.graph.node.append(helper.make_node(operator, names, made, **attributes))
        return made

    def _constant(self, values: NDArray[Any]) -> str:
        kind = np.float32 if values.dtype.kind == "f" else np.int64
        self.graph.initializer.append(numpy_helper.from_array(values.astype(kind), name := next(self._names)))
        return name


def reads(node: NodeProto) -> set[str]:
    """Return the names of a node's inputs, and of all that its branches read."""
    return set(node.input).union(*(reads(inner) for attribute in node.attribute for inner in attribute.g.node))


def needed(nodes: Sequence[NodeProto], outputs: Iterable[str], stop_at: Iterable[str] = ()) -> list[NodeProto]:
    """Return the nodes that `outputs` depend on, in running order."""
    given = set(stop_at)
    wanted = set(outputs) - given
    kept = []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            kept.append(node)
            wanted.update(reads(node) - given - {""})
    return kept[::-1]


def reached(nodes: Iterable[NodeProto], source: str = "views") -> set[str]:
    """Return `source` and the tensors that depend on it."""
    found = {source}
    for node in nodes:
        if found.intersection(node.input):
            found.update(node.output)
    return found


def renamed(node: NodeProto, names: dict[str, str]) -> NodeProto:
    changed = copy.deepcopy(node)
    changed.ClearField("name")
    changed.input[:] = [names.get(name, name) for name in node.input]
    changed.output[:] = [names.get(name, name) for name in node.output]
    return changed


def replace_nodes(graph: onnx.GraphProto, nodes: Sequence[NodeProto]) -> None:
    """Give the graph these nodes, less those that no output needs, and drop the tensors that none reads."""
    kept = [renamed(node, {}) for node in needed(nodes, [output.name for output in graph.output])]
    used = {name for node in kept for name in reads(node)}
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name not in used:
            del graph.initializer[position]
    del graph.node[:]
    graph.node.extend(kept)


def with_constant_weights(graph: onnx.GraphProto) -> onnx.GraphProto:
    """Return a copy with no Cast or Identity after a stored tensor.

    TensorRT's parser takes what those give for a run-time input, which INT8 and its fastest kernels refuse.
    """
    graph = copy.deepcopy(graph)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type in ("Cast", "Identity")]:
        if (values := stored.get(node.input[0])) is not None:
            for kind in (attribute.i for attribute in node.attribute if attribute.name == "to"):
                values = values.astype(helper.tensor_dtype_to_np_dtype(kind))
            stored[node.output[0]] = values
            graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
            graph.node.remove(node)
    return graph


def trunk(graph: onnx.GraphProto) -> list[NodeProto]:
    """Return the nodes from the views to the last layer's input: those that may run at a lower precision."""
    from_views = reached(graph.node)
    return [node for node in needed(graph.node, ["row_features"]) if from_views.intersection(node.input)]
