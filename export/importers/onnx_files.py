"""Reading a user's ONNX file, with what it and the configs beside it say."""

from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, numpy_helper

from edge_uq.errors import ExportError
from edge_uq.export.graph.editing import RANDOM
from edge_uq.export.importers.description import ModelDescription
from edge_uq.export.importers.model_files import configs_beside, file_provenance, refuse_other_tasks, refuse_quantised
from edge_uq.export.importers.stated_preprocessing import stated_preprocessing

_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


def read_onnx(path: Path) -> tuple[onnx.ModelProto, ModelDescription, dict[str, str]]:
    """Return the model in float32 and standard operators, what is published about it, and its provenance."""
    try:
        model = onnx.load(path, load_external_data=False)
        stored_apart = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
        weights = sorted({path.parent / entry.value for entry in stored_apart if entry.key == "location"})
        onnx.load_external_data_for_model(model, str(path.parent))
    except OSError:
        raise
    except Exception as error:  # protobuf's and ONNX's errors share no narrower base.
        raise ExportError(f"{path}: not a whole ONNX file ({error}); copy it again, with any weights file") from error
    model = onnx.inliner.inline_local_functions(model)
    refuse_quantised(path, model.graph.node)
    for node in model.graph.node:
        branches = any(attribute.type == onnx.AttributeProto.GRAPH for attribute in node.attribute)
        if node.domain not in ("", "ai.onnx") or branches or node.op_type in RANDOM - {"Dropout"}:
            raise ExportError(
                f"{path}: node {node.name or node.output[0]} ({node.op_type}) is random, branches, or is "
                "not standard ONNX, and cannot go into a bundle"
            )
    _make_float32(model.graph)
    records = [{entry.key: entry.value for entry in model.metadata_props}, *configs_beside(path)]
    refuse_other_tasks(path, *records)
    published = stated_preprocessing(*records)
    if any("model_type" in record for record in records):
        doubt = f"{path}: a transformers model keeps its preprocessing in a preprocessor_config.json beside it"
        published = published.over(ModelDescription(doubt=doubt))
    return model, published, file_provenance(path.name, [path, *weights])


def _make_float32(graph: onnx.GraphProto) -> None:
    """Change every float in a graph without branches to float32, in place."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type in _OTHER_FLOATS:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype", "stash_type") and attribute.i in _OTHER_FLOATS:
            attribute.i = TensorProto.FLOAT
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.type.tensor_type.elem_type in _OTHER_FLOATS:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
