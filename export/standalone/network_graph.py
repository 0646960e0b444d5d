"""A bundle's networks with their views and masks as constants, in a form that is fast in ONNX Runtime on a CPU."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, TensorProto, helper, numpy_helper

from edge_uq.arrays import Tensors
from edge_uq.backends.gpu_batch import graph_feed
from edge_uq.backends.protocol import OUTPUTS, Capacity
from edge_uq.bundle.manifest import Manifest, Network, Precision
from edge_uq.bundle.store import Bundle
from edge_uq.export.graph.editing import Builder, needed, renamed, replace_nodes, with_constant_weights
from edge_uq.export.graph.view_graph import view_graph
from edge_uq.export.precision.qdq import SAFE_WEIGHT_BITS
from edge_uq.export.standalone.values import Value, op
from edge_uq.runtime.batching import BatchPlanner
from edge_uq.sampling.methods import Method

NETWORK = "network"
"""The names of the networks' tensors start with this."""
_EVERYTHING = Capacity(1, 2**20, 2**20)


class Sampled(NamedTuple):
    samples: Value
    """(T, classes)"""
    features: Value
    """(D,)"""
    statistics: Value
    """(K,)"""


def add_networks(planes: Value, bundle: Bundle, method: Method, samples: int) -> Sampled:
    """Return what the networks make of an input image's planes."""
    manifest, graph, outputs = bundle.manifest, planes.builder.graph, []
    for number, _, batch in BatchPlanner(bundle).steps([method], range(samples), 0, _EVERYTHING):
        network, feed = manifest.networks[number], graph_feed(np.zeros((1, *manifest.input.shape), np.uint8), batch)
        views = _add_views(planes, manifest, feed, f"viewer{number}/")
        joined = _joined(_stored_graphs(bundle, network), views, feed, f"{NETWORK}{number}")
        if manifest.precision is Precision.INT8 and network.int8_weight_bits != SAFE_WEIGHT_BITS:
            _make_weights_unsigned(joined)
        graph.node.extend(joined.node)
        graph.initializer.extend(joined.initializer)
        outputs.append(Sampled(*(Value(planes.builder, output.name, is_float=True) for output in joined.output)))
    rows = op("Concat", *(one.samples for one in outputs), axis=0)
    return outputs[0]._replace(samples=op("Slice", rows, [1], [1 + samples], [0]))


def _add_views(planes: Value, manifest: Manifest, feed: Tensors, prefix: str) -> str:
    """Add `view_graph`. Its grid is mirrored beforehand, once at loading: GridSample is much faster without that."""
    spec, builder = manifest.input, planes.builder
    viewer = view_graph(spec.shape[:2], manifest.views.shape(spec.height, spec.width))
    names = {value.name: builder("Identity", feed[value.name]) for value in viewer.input if value.name != "squares"}
    names["squares"] = op("Transpose", planes, perm=[0, 2, 3, 1]).name
    viewer = onnx.compose.add_prefix_graph(viewer, prefix, rename_inputs=False)
    builder.graph.initializer.extend(viewer.initializer)
    for node in viewer.node:
        if node.op_type != "GridSample":
            builder.graph.node.append(renamed(node, names))
            continue
        # Mirroring repeats every 4. Between the outer pixels' centres and the edge, it gives those pixels.
        copies, grid = (Value(builder, name, is_float=True) for name in node.input)
        phase, last = grid - op("Floor", (grid + 1) / 4) * 4, 1 - 1 / np.array([spec.width, spec.height])
        mirrored = (1 - op("Abs", phase - 1)).at_most(last).at_least(-last)
        op("GridSample", copies, mirrored, mode="bilinear", padding_mode="zeros", output=node.output[0])
    return str(viewer.output[0].name)


def _stored_graphs(bundle: Bundle, network: Network) -> list[GraphProto]:
    files = (network.backbone, network.head)
    with bundle.on_disk(*files, network.weights) as folder:
        return [with_constant_weights(onnx.load(folder / file).graph) for file in files]


def _joined(graphs: Iterable[GraphProto], views: str, feed: Tensors, name: str) -> GraphProto:
    """Return stored graphs, one after the other, from `views` to OUTPUTS. Their other inputs become constants."""
    graph = helper.make_graph([], name, [], [])
    builder, known = Builder(graph, name), {"views": views}
    for number, stored in enumerate(graphs):
        nodes = needed(stored.node, [output.name for output in stored.output], stop_at=["views"])
        tensors = [*(tensor.name for tensor in stored.initializer), *(made for node in nodes for made in node.output)]
        names = {old: f"{name}/{number}/{old}" for old in tensors if old}
        for given in ("views", *(value.name for value in stored.input)):
            names[given] = known[given] if given in known else builder("Identity", feed[given])
        for tensor in stored.initializer:
            tensor.name = names[tensor.name]
        graph.initializer.extend(stored.initializer)
        graph.node.extend(renamed(node, names) for node in nodes)
        known |= {output.name: names[output.name] for output in stored.output}
    probabilities, *vectors = (known[output] for output in OUTPUTS)
    for made in (probabilities, *(builder("Reshape", vector, [-1]) for vector in vectors)):
        graph.output.append(helper.make_tensor_value_info(made, TensorProto.FLOAT, None))
    replace_nodes(graph, graph.node)
    return graph


def _make_weights_unsigned(graph: GraphProto) -> None:
    """Shift 8-bit weights and their zero points by 128. The numbers stay, and no x86 kernel for them can overflow."""
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.INT8:
            shifted = numpy_helper.to_array(tensor).astype(np.int16) + 128
            tensor.CopyFrom(numpy_helper.from_array(shifted.astype(np.uint8), tensor.name))
