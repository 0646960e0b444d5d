"""Real builds, by TensorRT for RTX. It needs no GPU for that, and cannot run what it builds without one."""

from dataclasses import replace
from pathlib import Path

import onnx
import pytest

from edge_uq import BackendError
from edge_uq.backends.tensorrt.builder import graph_to_build, logger
from edge_uq.bundle.store import Bundle


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_the_graph_for_gpus_builds_in_every_precision(bundle_in, build_plan, precision):
    bundle = bundle_in(precision).for_backend("tensorrt")
    with graph_to_build(bundle.folder, bundle.manifest.networks[0]) as graph:
        assert build_plan(graph)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_the_parser_gets_each_convolutions_weights_as_constants(bundle_in, precision):
    trt = pytest.importorskip("tensorrt_rtx")

    def most_inputs(bundle):
        builder = trt.Builder(logger(trt))
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, logger(trt))
        with graph_to_build(bundle.folder, bundle.manifest.networks[0]) as graph:
            assert parser.parse_from_file(str(graph))
        return max(layer.num_inputs for layer in network if layer.type == trt.LayerType.CONVOLUTION)

    assert most_inputs(bundle_in(precision).for_backend("tensorrt")) == 1
    # Its weights are behind a Cast.
    assert most_inputs(Bundle.open(Path(__file__).parents[2] / "released" / "format-2" / "bundle")) > 1


def test_the_shipped_graphs_build(reference, build_plan):
    bundle = reference.bundle.for_backend("tensorrt")
    with graph_to_build(bundle.folder, bundle.manifest.networks[0]) as graph:
        assert len(build_plan(graph)) > 3_000_000


def test_a_graph_that_tensorrt_refuses_gives_the_cause(build_plan, tmp_path):
    text = '<ir_version: 8, opset_import: ["": 18]> g (float[V, 3] views) => (float[V, 3] y) {y = Bernoulli(views)}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "random.onnx")
    with pytest.raises(BackendError, match=r"cannot read .*random\.onnx.*Bernoulli"):
        build_plan(tmp_path / "random.onnx")


def test_the_widened_graph_is_among_the_files_that_a_signed_build_checks_and_copies(bundle_in):
    bundle = replace(bundle_in("int8").for_backend("tensorrt"), trusted=(b"any key",))
    with bundle.on_disk(*bundle.manifest.gpu_files) as folder:
        with graph_to_build(folder, bundle.manifest.networks[0]) as graph:
            types = {tensor.data_type for tensor in onnx.load(graph).graph.initializer}
        stored_types = {tensor.data_type for tensor in onnx.load(folder / "sampler-0.onnx").graph.initializer}
    assert stored_types - types == {onnx.TensorProto.FLOAT16}
