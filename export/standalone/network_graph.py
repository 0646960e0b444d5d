"""A bundle's networks with their views and masks as constants, in a form that is fast in ONNX Runtime on a CPU.

An INT8 network is stored twice, since a CPU is fast only with unsigned activations and TensorRT reads those as signed.
The graph tries one unsigned pair, and takes the branch that is right for the engine that runs it.
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from edge_uq.arrays import Tensors
from edge_uq.backends.gpu_batch import graph_feed
from edge_uq.backends.protocol import OUTPUTS, Capacity
from edge_uq.bundle.manifest import Network, Precision
from edge_uq.bundle.store import Bundle
from edge_uq.export.graph.editing import Builder, needed, renamed, replace_nodes
from edge_uq.export.graph.view_graph import view_graph
from edge_uq.imaging.input_spec import InputSpec
from edge_uq.runtime.batching import BatchPlanner
from edge_uq.sampling.methods import Method

_EVERYTHING = Capacity(1, 2**20, 2**20)


def add_networks(op: Builder, planes: str, bundle: Bundle, method: Method, samples: int) -> tuple[str, str, str]:
    """Return the (T, classes) samples, the (D,) features and the (K,) statistics of an input image's planes."""
    spec, outputs = bundle.manifest.input, []
    for number, _, batch in BatchPlanner(bundle).steps([method], range(samples), 0, _EVERYTHING):
        name, feed = f"network{number}", graph_feed(np.zeros((1, *spec.shape), np.uint8), batch)
        network, views = bundle.manifest.networks[number], _add_views(op, planes, spec, feed, f"{name}/viewer/")
        symmetric = _joined(bundle, [network.sampler], views, feed, f"{name}/sampler")
        if bundle.manifest.precision is Precision.INT8:
            unsigned = _unsigned(bundle, network, views, feed, f"{name}/unsigned")
            choice = _has_unsigned_levels(op, name)
            outputs.append(op.several("If", len(OUTPUTS), choice, then_branch=unsigned, else_branch=symmetric))
        else:
            op.graph.node.extend(symmetric.node)
            op.graph.initializer.extend(symmetric.initializer)
            outputs.append([output.name for output in symmetric.output])
    rows = op("Concat", *(probabilities for probabilities, _, _ in outputs), axis=0)
    _, features, statistics = outputs[0]
    return op("Slice", rows, [1], [1 + samples], [0]), features, statistics


def _add_views(op: Builder, planes: str, spec: InputSpec, feed: Tensors, prefix: str) -> str:
    """Add `view_graph`. Its grid is mirrored beforehand, once at loading: GridSample is much faster without that."""
    viewer = view_graph(spec.height, spec.width)
    names = {value.name: op("Identity", feed[value.name]) for value in viewer.input if value.name != "squares"}
    viewer = onnx.compose.add_prefix_graph(viewer, prefix, rename_inputs=False)
    names["squares"] = op("Transpose", planes, perm=[0, 2, 3, 1])
    op.graph.initializer.extend(viewer.initializer)
    for node in viewer.node:
        if node.op_type != "GridSample":
            op.graph.node.append(renamed(node, names))
            continue
        # Mirroring repeats every 4. Between the outer pixels' centres and the edge, it gives those pixels.
        copies, grid = node.input
        phase = op("Sub", grid, op("Mul", op("Floor", op("Div", op("Add", grid, 1.0), 4.0)), 4.0))
        mirrored, last = op("Sub", 1.0, op("Abs", op("Sub", phase, 1.0))), 1 - 1 / np.array([spec.width, spec.height])
        inside = op("Max", op("Min", mirrored, last), -last)
        op("GridSample", copies, inside, mode="bilinear", padding_mode="zeros", output=node.output[0])
    return str(viewer.output[0].name)


def _joined(bundle: Bundle, files: Iterable[str], views: str, feed: Tensors, name: str) -> GraphProto:
    """Return stored graphs, one after the other, from `views` to OUTPUTS. Their other inputs become constants."""
    graph = helper.make_graph([], name, [], [])
    op, known = Builder(graph, name), {"views": views}
    for number, file in enumerate(files):
        stored = onnx.load(bundle.folder / file).graph
        nodes = needed(stored.node, [output.name for output in stored.output], stop_at=["views"])
        own = [*(tensor.name for tensor in stored.initializer), *(made for node in nodes for made in node.output)]
        names = {old: f"{name}/{number}/{old}" for old in own if old}
        for given in ("views", *(value.name for value in stored.input)):
            names[given] = known[given] if given in known else op("Identity", feed[given])
        for tensor in stored.initializer:
            tensor.name = names[tensor.name]
        graph.initializer.extend(stored.initializer)
        graph.node.extend(renamed(node, names) for node in nodes)
        known |= {output.name: names[output.name] for output in stored.output}
    probabilities, *vectors = (known[output] for output in OUTPUTS)
    for made in (probabilities, *(op("Reshape", vector, [-1]) for vector in vectors)):
        graph.output.append(helper.make_tensor_value_info(made, TensorProto.FLOAT, None))
    replace_nodes(graph, graph.node)
    return graph


def _has_unsigned_levels(op: Builder, name: str) -> str:
    """Return whether an unsigned pair clips -1 to 0. It does not where the engine reads it as signed, or drops it."""
    zero = f"{name}/zero"
    op.graph.initializer.append(numpy_helper.from_array(np.array(0, np.uint8), zero))
    levels = op("QuantizeLinear", [-1.0], 1.0, zero)
    return op("Equal", op("Gather", op("DequantizeLinear", levels, 1.0, zero), 0), 0.0)


def _unsigned(bundle: Bundle, network: Network, views: str, feed: Tensors, name: str) -> GraphProto:
    """Return the CPU's graphs with the same numbers, but without the zero points of 128 that TensorRT's parser refuses.

    Those pairs become signed. ONNX Runtime turns a signed pair back, and so fuses it, only if it has one reader.
    """
    graph = _joined(bundle, [network.backbone, network.head], views, feed, name)
    tensors, nodes = {tensor.name: tensor for tensor in graph.initializer}, list(graph.node)
    zeros = {node.input[2] for node in nodes if node.op_type == "QuantizeLinear"}
    shifted = {zero for zero in zeros if numpy_helper.to_array(tensors[zero]) == 128}
    for zero in shifted:
        tensors[zero].CopyFrom(numpy_helper.from_array(np.array(0, np.int8), zero))
    readers = Counter(given for node in nodes for given in node.input)
    forks: dict[str, NodeProto] = {}
    del graph.node[:]
    op = Builder(graph, f"{name}/forks")

    def own_pair(given: str) -> str:
        # One scale has no use for an axis, but a different one keeps the pairs from being merged again.
        readers[given] -= 1
        scale = forks[given].input[1:]
        return op("DequantizeLinear", op("QuantizeLinear", given, *scale, axis=readers[given] % 4), *scale)

    for node in nodes:
        if node.op_type == "DequantizeLinear" and node.input[-1] in shifted and readers[node.output[0]] > 1:
            # The Max changes no value. It is the pair's one reader.
            op("Max", op("DequantizeLinear", *node.input), np.finfo(np.float32).min, output=node.output[0])
            forks[node.output[0]] = node
        else:
            fusable = node.input if node.op_type in ("Conv", "Add", "MaxPool") else ()
            graph.node.append(renamed(node, {given: own_pair(given) for given in fusable if given in forks}))
    return graph
