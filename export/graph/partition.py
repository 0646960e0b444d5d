"""Cutting a network at its first mask, and writing the three graphs of a bundle."""

import math
from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from edge_uq.bundle.manifest import Network
from edge_uq.export.graph.editing import OUTPUTS, needed, renamed, with_constant_weights
from edge_uq.export.graph.view_graph import view_graph
from edge_uq.export.graph.weights_file import save_graphs

_ENDING = """{
    logits = Identity(row_logits)
    probabilities = Softmax<axis = 1>(row_logits)
    features = Gather(row_features, first_rows)
    statistics = Gather(row_statistics, first_rows)
}"""
_PER_ROW = "float[R, C] logits, float[R, C] probabilities"
_ONE_IMAGE = onnx.parser.parse_graph(
    f"ending () => ({_PER_ROW}, float[D] features, float[K] statistics) <int64 first_rows = {{0}}> {_ENDING}"
)
_IMAGES = onnx.parser.parse_graph(
    f"ending (int64[N] first_rows) => ({_PER_ROW}, float[N, D] features, float[N, K] statistics) {_ENDING}"
)


def write_graphs(
    graph: onnx.GraphProto, network: Network, folder: Path, image: tuple[int, int], with_sampler: bool = True
) -> Network:
    """Write `network`'s files from a graph such as `to_onnx` makes, and return it with the size of its head.

    `image` is the height and width of the input images, from which the sampler graph draws its views.
    """
    graph = with_constant_weights(graph)
    views, *masks = graph.input
    described = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
    cut, head = _cut(graph, {mask.name for mask in masks})
    backbone = needed(graph.node, cut)
    shared = [_batched(described[name], f"{name}.per_view", "V") for name in cut]
    # The backbone's tensors get new names, so that the head can use the old ones for its per-row copies.
    backbone = [renamed(node, {name: f"{name}.per_view" for name in cut if name != "views"}) for node in backbone]
    if "views" in cut:
        backbone.append(helper.make_node("Identity", ["views"], ["views.per_view"]))
    gathers = [helper.make_node("Gather", [f"{name}.per_view", "view_of"], [name]) for name in cut]
    head = [renamed(node, {"views": "views.per_row"}) for node in (*gathers, *head, *_ONE_IMAGE.node)]
    made = {name for node in backbone for name in node.output}

    view_of = helper.make_tensor_value_info("view_of", TensorProto.INT64, ["R"])
    per_row = [view_of, *(_batched(mask, mask.name, "R") for mask in masks)]
    _, height, width, _ = (dim.dim_value for dim in views.type.tensor_type.shape.dim)
    viewer = view_graph(image, (height, width))
    whole = [*viewer.node, *backbone, *(node for node in head if node.output[0] not in made)]
    tensors = [*graph.initializer, *viewer.initializer]
    sampler = _graph(whole, [*viewer.input, *per_row, *_IMAGES.input], _IMAGES.output, tensors)
    files = {
        network.backbone: _graph(backbone, [_batched(views, "views", "V")], shared, tensors),
        network.head: _graph(head, [*shared, *per_row], _ONE_IMAGE.output, [*tensors, *_ONE_IMAGE.initializer]),
    }
    if with_sampler:
        files[network.sampler] = sampler
    save_graphs(files, sampler, network, folder)

    shapes = [described[name].type.tensor_type.shape.dim for node in head for name in node.output if name in described]
    sizes = [math.prod(dim.dim_value or 1 for dim in shape) for shape in shapes if shape and not shape[0].dim_value]
    return network.model_copy(update={"head_size": max(sizes, default=1)})


def _cut(graph: onnx.GraphProto, masks: set[str]) -> tuple[list[str], list[NodeProto]]:
    """Return the tensors that depend on the view but on no mask and that the rest needs, and that rest's nodes."""
    per_view, per_row = {"views"}, set(masks)
    sizes: set[str] = set()
    for node in graph.node:
        # The exporter reads the batch size from any input. Read from a mask, it would drag the backbone into the head.
        if _is_batch_size(node) and node.input[0] in masks:
            node.input[0] = "views"
        if per_row.intersection(node.input):
            per_row.update(node.output)
        elif per_view.intersection(node.input) and node.op_type != "Shape":
            per_view.update(node.output)
        elif per_view.union(sizes).intersection(node.input):
            sizes.update(node.output)
    # The head has its own batch size, so it works out afresh whatever comes from a tensor's shape.
    head = []
    for node in needed(graph.node, OUTPUTS, stop_at=per_view):
        node = renamed(node, {name: f"{name}.per_row" for name in sizes})
        if _is_batch_size(node) and node.input[0] == "views":
            node.input[0] = "view_of"
        head.append(node)
    used = [name for node in head for name in node.input] + list(OUTPUTS)
    return list(dict.fromkeys(name for name in used if name in per_view)), head


def _is_batch_size(node: NodeProto) -> bool:
    return node.op_type == "Shape" and [a.i for a in node.attribute if a.name == "end"] == [1]


def _batched(value: ValueInfoProto, name: str, batch: str) -> ValueInfoProto:
    tensor = value.type.tensor_type
    rest = [dim.dim_value or None for dim in tensor.shape.dim[1:]]
    return helper.make_tensor_value_info(name, tensor.elem_type, [batch, *rest])


def _graph(
    nodes: Sequence[NodeProto],
    inputs: Sequence[ValueInfoProto],
    outputs: Sequence[ValueInfoProto],
    tensors: Sequence[TensorProto],
) -> onnx.GraphProto:
    used = {name for node in nodes for name in node.input}
    return helper.make_graph(nodes, "part", inputs, outputs, [tensor for tensor in tensors if tensor.name in used])
