"""A masked network as one ONNX graph."""

import io
import logging
import re
import warnings
from contextlib import redirect_stderr

import onnx
import onnx_ir.passes.common
import onnxscript.optimizer
import torch

from edge_uq.errors import ExportError, first_line
from edge_uq.export.dropout.layer_trace import LayerTrace, trace_layers
from edge_uq.export.dropout.masked_network import MaskedNetwork
from edge_uq.export.graph.editing import OPSET, OUTPUTS, RANDOM, as_model


def to_onnx(network: MaskedNetwork) -> onnx.GraphProto:
    """Return the graph from `views` and the masks to OUTPUTS, with its nodes in running order."""
    inputs = (torch.zeros(2, *network.input_spec.shape), *(torch.ones(2, *spec.shape) for spec in network.masks))
    batch = {0: torch.export.Dim.DYNAMIC}
    # The exporter warns of its own internals, and of packages that this network does not use.
    for name in ("torch.onnx", "torch.fx.experimental.symbolic_shapes"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    shapes = (batch, tuple(batch for _ in network.masks)) if network.masks else (batch,)
    traced = None
    try:
        with warnings.catch_warnings(), trace_layers(network.network) as trace, redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            traced = torch.export.export(network, inputs, dynamic_shapes=shapes)
            program = torch.onnx.export(
                traced,
                input_names=["views", *(spec.name for spec in network.masks)],
                output_names=OUTPUTS,
                opset_version=OPSET,
                # Every engine folds BatchNorm when it loads the graph, and `folded` does it for a lower precision.
                optimize=False,
                verbose=False,
            )
    except Exception as error:  # Tracing runs the network's own code, which may raise anything.
        raise _refusal(error, trace, traced) from error
    assert program is not None
    onnxscript.optimizer.inline(program.model)
    onnxscript.optimizer.fold_constants(program.model)
    onnxscript.optimizer.remove_unused_nodes(program.model)
    # The metadata holds stack traces, with the paths of the exporting machine.
    onnx_ir.passes.common.ClearMetadataAndDocStringPass()(program.model)
    _use_global_pooling(program.model.graph)
    graph = program.model_proto.graph
    if random := sorted({node.op_type for node in graph.node} & RANDOM):
        raise ExportError(f"the network draws random numbers of its own ({', '.join(random)}), which no seed controls")
    return graph


def _refusal(error: BaseException, trace: LayerTrace, traced: torch.export.ExportedProgram | None) -> ExportError:
    """Tracing stops inside the layer at fault. The translation that follows names a node, which knows its layer."""
    place = trace.here
    while error.__cause__ and traced:
        named = re.search(r"node %(\w+)", str(error))
        for node in (node for node in traced.graph.nodes if named and node.name == named[1]):
            paths = [
                path.removeprefix("network").removeprefix(".") for path, _ in node.meta["nn_module_stack"].values()
            ]
            place = next((trace.describe(layer) for layer, name in trace.names.items() if name == paths[-1]), place)
        error = error.__cause__
    cause = first_line(error)
    if "data-dependent" in cause:
        cause = "what it does depends on the values in a tensor, and a graph cannot"
    return ExportError(f"{place} cannot be exported: {cause}")


def folded(graph: onnx.GraphProto) -> onnx.GraphProto:
    """Return a copy in running order, with BatchNorm folded into the weights, as it must be before rounding them."""
    model = onnx_ir.from_proto(as_model(graph))
    model.graph.sort()
    onnxscript.optimizer.optimize(model)
    onnx_ir.passes.common.ClearMetadataAndDocStringPass()(model)
    return onnx.shape_inference.infer_shapes(onnx_ir.serde.serialize_model(model)).graph


def _use_global_pooling(graph: onnx_ir.Graph) -> None:
    """ONNX Runtime keeps its fast channel layout through GlobalAveragePool, and leaves it for each ReduceMean."""
    for node in (node for node in graph if node.op_type == "ReduceMean"):
        maps, given = node.inputs[0], node.inputs[-1]
        axes = onnx_ir.convenience.get_const_tensor(given) if given else None
        keeps = node.attributes.get_int("keepdims") != 0
        if keeps and maps and len(maps.shape or ()) == 4 and axes is not None and sorted(axes.numpy() % 4) == [2, 3]:
            node.op_type = "GlobalAveragePool"
            node.resize_inputs(1)
            node.attributes.clear()
