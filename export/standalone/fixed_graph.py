"""What a graph for one size of frame needs before an NPU's compiler or a phone takes it."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from edge_uq.export.graph.editing import Builder, replace_nodes
from edge_uq.export.graph.weights_file import as_float16
from edge_uq.export.standalone.network_graph import NETWORK

_MOST_SLICES = 512
_LEAST_TO_HALVE = 256


def settled(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model with every shape stated, no Gather in the network's way, and its weights in less room."""
    # Importing it takes a second, which no other export of a bundle needs.
    from onnxscript.optimizer import fold_constants

    # Only integers decide a shape. Floats are left to the engine: the views' grid would add megabytes to the file.
    folded = fold_constants(
        ir.from_proto(model),
        onnx_shape_inference=True,
        output_size_limit=2**24,
        should_fold=lambda node: node.outputs[0].dtype is ir.DataType.INT64,
    )
    model = ir.to_proto(folded.model)
    builder = Builder(model.graph, "fixed")
    _slice_for_gather(builder)
    _halve_weights(builder)
    del model.graph.value_info[:]
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def _take_nodes(graph: GraphProto) -> list[NodeProto]:
    nodes = list(graph.node)
    graph.ClearField("node")
    return nodes


def _slice_for_gather(builder: Builder) -> None:
    """Take the networks' rows with Slice and Concat. Core ML has no Gather, and would hand back to the CPU at each."""
    constants = {tensor.name: tensor for tensor in builder.graph.initializer}
    shapes = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in builder.graph.value_info
    }
    for node in _take_nodes(builder.graph):
        made, runs = node.output[0], []
        takes_rows = node.op_type == "Gather" and not any(axis.i for axis in node.attribute)
        if takes_rows and made.startswith(NETWORK) and node.input[1] in constants and made in shapes:
            rows = numpy_helper.to_array(constants[node.input[1]]).ravel()
            runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1) if rows.min() >= 0 else []
        if 0 < len(runs) <= _MOST_SLICES:
            slices = [builder("Slice", node.input[0], run[:1], run[-1:] + 1, [0]) for run in runs]
            builder("Reshape", builder("Concat", *slices, axis=0), np.array(shapes[made], int), output=made)
        else:
            builder.graph.node.append(node)
    replace_nodes(builder.graph, builder.graph.node)


def _halve_weights(builder: Builder) -> None:
    """Store as float16 each tensor that loses nothing by it, as a run's weights do. The engine casts it at loading."""
    nodes = _take_nodes(builder.graph)
    for tensor in builder.graph.initializer:
        name = tensor.name
        if np.prod(tensor.dims) >= _LEAST_TO_HALVE and (halved := as_float16(tensor, f"{name}.float16")):
            tensor.CopyFrom(halved)
            builder("Cast", tensor.name, to=TensorProto.FLOAT, output=name)
    builder.graph.node.extend(nodes)
