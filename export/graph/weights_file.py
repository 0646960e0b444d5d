"""Saving graphs that share one weights file, as ONNX external data."""

import copy
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import set_external_data

from edge_uq.bundle.manifest import WIDENED_WEIGHTS, Network
from edge_uq.export.graph.editing import as_model

# Shape inference cannot read outside data, so the small tensors stay in the graphs.
_SMALLEST_SHARED = 1024


def save_graphs(files: dict[str, onnx.GraphProto], sampler: onnx.GraphProto, network: Network, folder: Path) -> None:
    """Write graphs by their file names, and `network.weights` from the tensors of `sampler`, which has them all.

    If the network names a widened sampler, weights that lose nothing as float16 are stored so, behind a Cast.
    ONNX Runtime folds those when it loads a graph. TensorRT does not, and the widened sampler is for it.
    """
    stored, widened = {}, {}
    with (folder / network.weights).open("wb") as file:
        for tensor in (tensor for tensor in sampler.initializer if len(tensor.raw_data) >= _SMALLEST_SHARED):
            file.write(bytes(-file.tell() % 64))
            half = as_float16(tensor, f"{tensor.name}.stored") if network.widened_sampler else None
            stored[tensor.name] = _outside(half or tensor, network.weights, file.tell())
            widened[tensor.name] = _outside(tensor, WIDENED_WEIGHTS, 2 * file.tell()) if half else stored[tensor.name]
            file.write((half or tensor).raw_data)
    if network.widened_sampler:
        _save(copy.deepcopy(sampler), widened, folder / network.widened_sampler)
    for name, graph in files.items():
        _save(graph, stored, folder / name)


def as_float16(tensor: TensorProto, name: str) -> TensorProto | None:
    """Return a float32 tensor as float16 under this name, or None if it would lose anything by that."""
    values = numpy_helper.to_array(tensor)
    with np.errstate(over="ignore"):
        is_exact = values.dtype == np.float32 and np.array_equal(values.astype(np.float16), values)
    return numpy_helper.from_array(values.astype(np.float16), name) if is_exact else None


def _outside(tensor: TensorProto, file: str, offset: int) -> TensorProto:
    """Return the tensor with a place in a file instead of its contents."""
    tensor = copy.copy(tensor)
    set_external_data(tensor, file, offset, len(tensor.raw_data))
    tensor.ClearField("raw_data")
    return tensor


def _save(graph: onnx.GraphProto, outside: dict[str, TensorProto], path: Path) -> None:
    graph.name = path.stem
    for tensor in (tensor for tensor in graph.initializer if tensor.name in outside):
        stored = outside[tensor.name]
        if stored.data_type != tensor.data_type:
            graph.node.insert(0, helper.make_node("Cast", [stored.name], [tensor.name], to=tensor.data_type))
        tensor.CopyFrom(stored)
    path.write_bytes(as_model(graph).SerializeToString())
