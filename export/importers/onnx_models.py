"""A user's ONNX classifier, made ready for a bundle. Its dropout is gone, so it serves `tta` and `single`."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from edge_uq.arrays import Floats
from edge_uq.backends.onnx_runtime import CPU, open_session
from edge_uq.errors import BackendError, ExportError, UsageError
from edge_uq.export.bundling.graph_files import ExportedNetwork
from edge_uq.export.dropout.masked_network import MAX_FEATURES, VARIANCE_FLOOR
from edge_uq.export.dropout.probing import EARLY_STAGES, is_feature_map
from edge_uq.export.graph.editing import OPSET, OUTPUTS, Builder, as_function, as_model, needed, reached
from edge_uq.export.graph.from_torch import folded
from edge_uq.export.importers.description import ModelDescription
from edge_uq.export.importers.onnx_files import read_onnx
from edge_uq.export.importers.output_kind import LAYERS, checked_width, with_logits
from edge_uq.imaging.input_spec import InputSpec, Normalisation
from edge_uq.progress import format_names
from edge_uq.runtime.self_test import synthetic_image

_PREFIX = "own/"

_Shapes = dict[str, list[int]]


class OnnxClassifier:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._model, published, self._provenance = read_onnx(path)
        graph = self._model.graph
        inputs = [value for value in graph.input if value.name not in {tensor.name for tensor in graph.initializer}]
        if len(inputs) != 1 or len(graph.output) != 1:
            raise ExportError(f"{path}: has {len(inputs)} inputs and {len(graph.output)} outputs; it needs one of each")
        self._input, tensor = inputs[0].name, inputs[0].type.tensor_type
        # A size that is left open is 0 here, and so is each of four where the file gives no shape.
        self._batch, *rest = [max(dim.dim_value, 0) for dim in tensor.shape.dim] or [0] * 4
        layouts = [first for first in (True, False) if len(rest) == 3 and rest[0 if first else -1] == 3]
        self._layouts = layouts or [first for first in (True, False) if len(rest) == 3 and not rest[0 if first else -1]]
        if tensor.elem_type != TensorProto.FLOAT or not self._layouts:
            raise ExportError(f"{path}: its input must be floats, (N, 3, height, width) or (N, height, width, 3)")
        if graph.output[0].type.tensor_type.elem_type != TensorProto.FLOAT:
            raise ExportError(f"{path}: its output is not class scores as floats; export it so that it ends in logits")
        self._planes_first = self._layouts[0]
        self._sides = rest[1:] if self._planes_first else rest[:-1]
        self.published = replace(published, size=(self._sides[0], self._sides[1])) if all(self._sides) else published

    def first_layer_input(self, spec: InputSpec, level: float) -> Floats:
        """Return what reaches the first layer with weights from an input that is `level` throughout."""
        graph, flat = self._model.graph, np.full((1, *spec.shape), level, np.float32)
        pictures = reached(graph.node, self._input)
        given = (name for node in graph.node if node.op_type in LAYERS for name in node.input if name in pictures)
        if (first := next(given, self._input)) == self._input:
            return flat
        opening = copy.deepcopy(self._model)
        opening.graph.output[0].CopyFrom(onnx.ValueInfoProto(name=first))
        del opening.graph.node[:]
        opening.graph.node.extend(needed(graph.node, [first]))
        return self._as_function(opening, spec, Normalisation(mean=(0, 0, 0), std=(1, 1, 1)))(255 * flat)

    def _as_function(
        self, model: onnx.ModelProto, spec: InputSpec, normalisation: Normalisation
    ) -> Callable[[Floats], Floats]:
        """Return the file, or a part of it, as a function from views to its output, (V, outputs).

        Where the file leaves its layout open, a trial run settles it. One that squeezes may need two images at once.
        """
        if any(side not in (0, wanted) for side, wanted in zip(self._sides, spec.shape, strict=False)):
            sides = "x".join(str(side or "any") for side in self._sides)
            raise UsageError(f"{self._path} takes {sides} px, not {spec.height}x{spec.width}")
        try:
            session = open_session(model.SerializeToString(), CPU)
        except BackendError as error:
            raise BackendError(f"{self._path}: {error}") from error
        mean, std = normalisation.in_levels()

        def run(views: Floats, planes_first: bool, batch: int) -> Floats:
            planes = (views.transpose(0, 3, 1, 2)[:, normalisation.order] - mean) / std
            given = planes if planes_first else planes.transpose(0, 2, 3, 1)
            rows = [session.run(None, {self._input: one[None].repeat(batch, 0)})[0] for one in given]
            return np.stack([row.reshape(batch, -1)[0] for row in rows])

        faults = []
        for planes_first, batch in product(self._layouts, [self._batch] if self._batch else [1, 2]):
            try:
                run(np.zeros((1, *spec.shape), np.float32), planes_first, batch)
            except Exception as error:  # ONNX Runtime's errors share no narrower base.
                faults.append(error)
            else:
                self._planes_first = planes_first
                return partial(run, planes_first=planes_first, batch=batch)
        raise BackendError(f"{self._path}: does not run at {spec.height}x{spec.width} px: {faults[0]}") from faults[0]

    def network(self, described: ModelDescription) -> ExportedNetwork:
        """Return the file as a graph from views to logits, features and statistics."""
        spec, normalisation, classes = described.input_spec(), described.normalisation(), len(described.class_names())
        features, stages = described.features, described.stages or ()
        original, (mean, std) = self._as_function(self._model, spec, normalisation), normalisation.in_levels()
        width = checked_width(original(synthetic_image(spec)[None].astype(np.float32)), classes)
        graph = self._any_batch(spec)
        op, scores, shapes = Builder(graph, "adapter"), graph.output[0].name, _shapes(graph)
        last = [node for node in needed(graph.node, [scores]) if node.op_type in LAYERS]
        if not (last or features):
            raise ExportError(f"{self._path}: has no Gemm, MatMul or Conv to take features from; name a tensor")
        chosen = _named(features, shapes) if features else last[-1].input[0]
        watched = [_named(name, shapes) for name in stages] or _early_maps(graph.node, shapes, spec)

        planes = op("Transpose", "views", perm=[0, 3, 1, 2])
        ordered = op("Gather", planes, normalisation.order, axis=1) if normalisation.channels == "bgr" else planes
        scaled = op("Div", op("Sub", ordered, mean), std)
        op("Transpose", scaled, perm=[0, 1, 2, 3] if self._planes_first else [0, 2, 3, 1], output=_PREFIX + self._input)
        op("Reshape", scores, [-1, width], output=OUTPUTS[0])
        _add_features(op, chosen, shapes, spec)
        statistics = [_statistics(op, name, shapes[name], spec) for name in watched] or [
            _statistics(op, planes, [0, 3, spec.height, spec.width], spec)
        ]
        op("Concat", *statistics, axis=1, output=OUTPUTS[2])
        del graph.input[:], graph.output[:], graph.value_info[:]
        graph.input.append(helper.make_tensor_value_info("views", TensorProto.FLOAT, ["V", *spec.shape]))
        graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["V", None]) for name in OUTPUTS)
        provenance: dict[str, str | int | float] = {
            **self._provenance,
            "features": chosen.removeprefix(_PREFIX),
            "stages": " ".join(name.removeprefix(_PREFIX) for name in watched) or "the picture itself",
        }
        graph = folded(graph)
        if self._batch > 0 and not _takes_any_batch(graph, spec):
            raise ExportError(
                f"{self._path}: its batch size of {self._batch} is built into its layers; "
                "export it with a dynamic batch size, or give edge-uq the PyTorch model"
            )
        return with_logits(ExportedNetwork(graph, (), provenance, lambda views, _: original(views)), spec, width)

    def _any_batch(self, spec: InputSpec) -> onnx.GraphProto:
        """The graph at our opset, with names that cannot clash with ours, and any fixed batch size set free."""
        try:
            model = onnx.shape_inference.infer_shapes(self._model)
            model = onnx.inliner.inline_selected_functions(model, [("", "Gelu")], inline_schema_functions=True)
            model = onnx.version_converter.convert_version(model, OPSET)
        except Exception as error:  # The converter raises several built-in types.
            cause = str(error).rpartition("failed: ")[2]
            raise ExportError(
                f"{self._path}: cannot be brought to opset {OPSET} ({cause}); export it at that"
            ) from error
        graph = model.graph
        dims = [self._batch or "V", *((3, spec.height, spec.width) if self._planes_first else spec.shape)]
        del graph.input[:], graph.value_info[:]
        graph.input.append(helper.make_tensor_value_info(self._input, TensorProto.FLOAT, dims))
        graph.output[0].type.tensor_type.ClearField("shape")
        _keep_batch_axis(graph, self._batch)
        graph = onnx.compose.add_prefix_graph(folded(graph), _PREFIX)
        for node in (node for node in graph.node if node.op_type == "Dropout"):
            raise ExportError(
                f"{self._path}: node {node.name} is dropout in training mode; export it in evaluation mode"
            )
        if self._batch > 0:
            _free_batch(graph, self._batch)
        return graph


def _keep_batch_axis(graph: onnx.GraphProto, batch: int) -> None:
    """Stop each Squeeze, and each Reshape to one axis, from taking away a batch of one."""
    pictures, changed = reached(graph.node, graph.input[0].name), False
    shapes = before = _inferred_shapes(graph)
    for node in (node for node in graph.node if pictures.intersection(node.input[:1])):
        given, vector = shapes.get(node.input[0], []), len(before.get(node.output[0], [0, 0])) <= 1
        if node.op_type in ("Softmax", "LogSoftmax") and changed and len(given) == 2:
            del node.attribute[:]  # Its one axis has become the last, which is the default.
        if len(given) < 2 or given[0] != batch:
            continue
        if node.op_type == "Squeeze" and (len(node.input) == 1 or (vector and batch == 1)):
            # A Reshape, since a Squeeze that is given no axes takes them all.
            wanted = [0, *(size or -1 for size in given[1:] if size != 1)]
        elif node.op_type == "Reshape" and vector and batch == 1:
            wanted = [0, -1]
        else:
            continue
        _make_reshape(graph, node, wanted)
        shapes, changed = _inferred_shapes(graph), True


def _free_batch(graph: onnx.GraphProto, batch: int) -> None:
    """Let each Reshape that keeps the batch size copy it. The parity check shows whether that was enough."""
    shapes, constants = _shapes(graph), {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Reshape" and node.input[1] in constants and node.input[0] not in constants:
            wanted = numpy_helper.to_array(constants[node.input[1]]).tolist()
            if wanted[:1] == shapes.get(node.input[0], [])[:1] == [batch]:
                _make_reshape(graph, node, [0, *wanted[1:]])


def _make_reshape(graph: onnx.GraphProto, node: onnx.NodeProto, shape: list[int]) -> None:
    """Turn a node into a Reshape of its first input. A size of 0 copies the input's."""
    graph.initializer.append(numpy_helper.from_array(np.array(shape, np.int64), f"shape/{node.output[0]}"))
    node.CopyFrom(helper.make_node("Reshape", [node.input[0], graph.initializer[-1].name], node.output, node.name))


def _takes_any_batch(graph: onnx.GraphProto, spec: InputSpec) -> bool:
    views = np.zeros((7, *spec.shape), np.float32)
    try:
        outputs = as_function(graph, (), OUTPUTS)(views)
    except Exception:  # ONNX Runtime's errors share no narrower base.
        return False
    return all(len(output) == len(views) for output in outputs)


def _inferred_shapes(graph: onnx.GraphProto) -> _Shapes:
    """Of the float tensors. A size that is not known is 0."""
    described = onnx.shape_inference.infer_shapes(as_model(graph), data_prop=True).graph
    values = (*described.input, *described.value_info, *described.output)
    floats = (value for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT)
    return {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in floats}


def _shapes(graph: onnx.GraphProto) -> _Shapes:
    """Of the float tensors that depend on the picture, and whose sizes after the batch are known."""
    pictures, shapes = reached(graph.node, graph.input[0].name), _inferred_shapes(graph)
    return {name: shape for name, shape in shapes.items() if name in pictures and len(shape) > 1 and all(shape[1:])}


def _named(name: str, shapes: _Shapes) -> str:
    if _PREFIX + name not in shapes:
        known = format_names((known.removeprefix(_PREFIX) for known in reversed(shapes)), 8)
        raise UsageError(f"the graph has no tensor of known shape called {name}; its last are {known}")
    return _PREFIX + name


def _early_maps(nodes: Sequence[onnx.NodeProto], shapes: _Shapes, spec: InputSpec) -> list[str]:
    """What the last convolution to read each of the first resolutions is given."""
    read = [node.input[0] for node in nodes if node.op_type == "Conv" and len(shapes.get(node.input[0], ())) == 4]
    return list({shapes[name][2]: name for name in read if 1 < shapes[name][2] < spec.height}.values())[:EARLY_STAGES]


def _by_channel(op: Builder, name: str, shape: list[int], spec: InputSpec) -> tuple[str, int]:
    """(N, channels, positions), and the number of channels."""
    if is_feature_map(shape, spec):
        return op("Reshape", name, [0, shape[1], -1]), shape[1]
    return op("Transpose", op("Reshape", name, [0, -1, shape[-1]]), perm=[0, 2, 1]), shape[-1]


def _add_features(op: Builder, name: str, shapes: _Shapes, spec: InputSpec) -> None:
    if name not in shapes:
        raise ExportError(f"the size of {name.removeprefix(_PREFIX)} is not known; name another tensor as the features")
    maps, width = _by_channel(op, name, shapes[name], spec)
    run = math.ceil(width / MAX_FEATURES)
    pooled = op("Pad", op("ReduceMean", maps, [2], keepdims=0), [0, 0, 0, -width % run])
    op("ReduceMean", op("Reshape", pooled, [-1, math.ceil(width / run), run]), [2], keepdims=0, output=OUTPUTS[1])


def _statistics(op: Builder, name: str, shape: list[int], spec: InputSpec) -> str:
    maps, _ = _by_channel(op, name, shape, spec)
    mean, square = (op("ReduceMean", values, [2], keepdims=0) for values in (maps, op("Mul", maps, maps)))
    variance = op("Add", op("Relu", op("Sub", square, op("Mul", mean, mean))), VARIANCE_FLOOR)
    return op("Concat", mean, op("Mul", op("Log", variance), 0.5), axis=1)
