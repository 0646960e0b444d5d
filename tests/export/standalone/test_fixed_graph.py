"""The file for one size of frame."""

import json
import logging
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from drawn import blob
from onnx import TensorProto
from onnxruntime.tools.mobile_helpers import usability_checker

from edge_uq import Predictor
from edge_uq.backends.onnx_runtime import CPU, open_session
from edge_uq.errors import UsageError
from edge_uq.export import write_standalone
from edge_uq.export.standalone.self_test import runtime_outputs
from edge_uq.imaging.artefacts import round_field

TINY = Path(__file__).parents[2] / "released" / "format-2" / "bundle"
FULL_HD = (1080, 1920)


@pytest.fixture(scope="module")
def shipped(reference_for_drawings, tmp_path_factory):
    return write_standalone(
        reference_for_drawings.bundle.folder, tmp_path_factory.mktemp("fixed") / "hd.onnx", frame=FULL_HD
    )


def network_partitions(path, monkeypatch):
    """Run ONNX Runtime's checker. For NNAPI and Core ML's two formats, return each partition's count of layers."""
    found, check = [], usability_checker.check_partitioning

    def is_layer(node):
        return node.op_type == "Conv" or (node.op_type == "Gemm" and node.output[0].startswith("network"))

    def recorded(*arguments):
        partitions = check(*arguments)
        counts = [sum(map(is_layer, group)) for group in partitions.supported_groups]
        found.append([count for count in counts if count])
        return partitions

    monkeypatch.setattr(usability_checker, "check_partitioning", recorded)
    usability_checker.analyze_model(path, logger=logging.getLogger("checker"))
    return found


def layers(bundle):
    """Return the number of its convolutions, and one for the classifier."""
    return 1 + sum(node.op_type == "Conv" for node in onnx.load(bundle.folder / "backbone-0.onnx").graph.node)


def assert_same_answers(path, predictor, frames, T):
    session, verdicts = open_session(path, CPU), set()
    for frame in frames:
        expected = runtime_outputs(predictor, frame, "both", T)
        found = dict(zip(expected, session.run(list(expected), {"image": frame}), strict=True))
        for name in ("verdict", "label", "reasons"):
            assert found[name].tolist() == expected[name]
        np.testing.assert_allclose(found["probabilities"], expected["probabilities"], atol=2e-3)
        verdicts.update(expected["verdict"])
    assert len(verdicts) > 1


def test_it_has_fixed_shapes_no_control_flow_no_doubles_and_at_most_10_mb(shipped):
    onnx.checker.check_model(shipped, full_check=True)
    graph = onnx.load(shipped).graph
    types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
    assert [dim.dim_value for dim in types["image"].shape.dim] == [*FULL_HD, 3]
    for tensor in (types[made] for node in graph.node for made in node.output):
        assert tensor.HasField("shape")
        assert all(dim.dim_value > 0 for dim in tensor.shape.dim)
        assert tensor.elem_type != TensorProto.DOUBLE
    assert TensorProto.DOUBLE not in {tensor.data_type for tensor in graph.initializer}
    assert not {node.op_type for node in graph.node} & {"If", "Loop", "Scan", "Shape", "Range"}
    assert shipped.stat().st_size <= 10_000_000


def test_the_mobile_checker_finds_the_network_in_one_partition(shipped, reference_for_drawings, monkeypatch):
    assert network_partitions(shipped, monkeypatch) == [[layers(reference_for_drawings.bundle)]] * 3


def test_an_int8_network_is_one_partition_for_nnapi_alone(reference_for_drawings, tmp_path, monkeypatch):
    path = write_standalone(
        reference_for_drawings.bundle.folder, tmp_path / "int8.onnx", T=2, precision="int8", frame=(240, 320)
    )
    nnapi, *core_ml = network_partitions(path, monkeypatch)
    assert nnapi == [layers(reference_for_drawings.bundle)]
    assert all(len(partitions) > 1 for partitions in core_ml)


def test_it_gives_the_runtimes_answers_with_a_round_field_or_bars(shipped, reference_for_drawings):
    picture = cv2.imread(Path(__file__).parents[3] / "examples" / "images" / "drawn-pale-tan.jpg")[..., ::-1]
    whole = cv2.resize(picture, FULL_HD[::-1])
    pillared = np.pad(cv2.resize(picture, (1440, 1080)), ((0, 0), (200, 280), (0, 0)))
    small = np.pad(cv2.resize(picture, (120, 90)), ((900, 90), (1800, 0), (0, 0)), constant_values=255)
    frames = [whole, round_field(whole, np.random.default_rng(0)), pillared, small, 0 * whole]
    assert_same_answers(shipped, Predictor(reference_for_drawings.bundle.for_backend("webgpu"), "cpu"), frames, 16)


def test_it_takes_frames_of_its_own_size_alone(tmp_path):
    path = write_standalone(TINY, tmp_path / "tiny.onnx", T=4, frame=(48, 64))
    frames = [cv2.resize(blob(name, 5), (64, 48)) // darker for name in ("nv", "mel") for darker in (1, 12)]
    assert_same_answers(path, Predictor(TINY, "cpu"), frames, 4)
    session = open_session(path, CPU)
    assert json.loads(session.get_modelmeta().custom_metadata_map["frame"]) == [48, 64]
    with pytest.raises(Exception, match="invalid dimensions"):
        session.run(None, {"image": frames[0].swapaxes(0, 1)})


@pytest.mark.parametrize("frame", [(), (0, 640), (480, 7), (480, 16385), (480, 640, 3), (480.5, 640)])
def test_a_size_at_which_nothing_could_be_accepted_is_refused(frame, tmp_path):
    with pytest.raises(UsageError, match="a height and a width in whole pixels"):
        write_standalone(TINY, tmp_path / "one.onnx", frame=frame)
    assert not list(tmp_path.iterdir())
