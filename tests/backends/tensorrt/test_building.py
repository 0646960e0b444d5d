"""Real builds, by TensorRT for RTX. It needs no GPU for that, and cannot run what it builds without one."""

import onnx
import pytest

from edge_uq import BackendError


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_the_graph_for_gpus_builds_in_every_precision(bundle_in, build_plan, precision):
    assert build_plan(bundle_in(precision).folder / "sampler-0.onnx")


def test_the_shipped_graphs_build(reference, build_plan):
    assert len(build_plan(reference.bundle.folder / "sampler-0.onnx")) > 3_000_000


def test_a_graph_that_tensorrt_refuses_gives_the_cause(build_plan, tmp_path):
    text = '<ir_version: 8, opset_import: ["": 18]> g (float[V, 3] views) => (float[V, 3] y) {y = Bernoulli(views)}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "random.onnx")
    with pytest.raises(BackendError, match=r"cannot read .*random\.onnx.*Bernoulli"):
        build_plan(tmp_path / "random.onnx")
