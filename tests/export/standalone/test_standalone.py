import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from drawn import blob, write_set

from edge_uq import Predictor, Verdict
from edge_uq.backends.onnx_runtime import CPU, open_session, runtime
from edge_uq.backends.tensorrt.builder import logger as tensorrt_logger
from edge_uq.calibration.fitting.recalibrate import calibrate
from edge_uq.decision.ood_scores import Distances
from edge_uq.errors import ExportError
from edge_uq.export import write_standalone
from edge_uq.export.standalone import framing_graph, self_test
from edge_uq.imaging.artefacts import round_field
from edge_uq.imaging.loading import load_picture

RELEASED = Path(__file__).parents[2] / "released"
BLENDS = [(share * blob("nv", 9) + (1 - share) * blob("mel", 9)).astype(np.uint8) for share in np.linspace(0, 1, 21)]
GLARING = cv2.circle(blob("nv", 5), (20, 20), 6, (255, 255, 255), cv2.FILLED)
SPOILT = [GLARING, blob("nv", 5) // 3, cv2.GaussianBlur(blob("nv", 5), (0, 0), 9), np.zeros((32, 32, 3), np.uint8)]
RESHAPED = [cv2.resize(blob("nv", 5), size) for size in ((20, 20), (101, 47), (61, 59))]
IMAGES = [*BLENDS, *SPOILT, *RESHAPED, cv2.multiply(blob("nv", 5), (2, 2, 2)), blob("bkl", 1001), blob("odd", 1001)]


def answers(path, frames):
    session = open_session(path, CPU)
    names = [output.name for output in session.get_outputs()]
    facts = session.get_modelmeta().custom_metadata_map
    return facts, [dict(zip(names, session.run(None, {"image": frame}), strict=True)) for frame in frames]


def failures(model):
    session = open_session(model.SerializeToString(), CPU)
    return list(self_test.failures(session, json.loads(session.get_modelmeta().custom_metadata_map["self_test"])))


def assert_as_the_runtime(bundle, path, method, T):
    facts, found = answers(write_standalone(bundle, path, method, T), IMAGES)
    classes, verdicts, reasons = (np.array(json.loads(facts[name])) for name in ("classes", "verdicts", "reasons"))
    results = list(Predictor(bundle, "cpu").predict_many(IMAGES, T, method))
    for outputs, result in zip(found, results, strict=True):
        assert (verdicts[outputs["verdict"]], classes[outputs["label"]]) == (result.verdict, result.label)
        assert (set(reasons[outputs["reasons"] == 1]), outputs["ood"]) == (set(result.reasons), result.ood)
        assert set(classes[outputs["prediction_set"] == 1]) == set(result.prediction_set)
        np.testing.assert_allclose(outputs["probabilities"], list(result.probabilities.values()), atol=1e-3)
        np.testing.assert_allclose(
            outputs["ood_scores"], [result.ood_scores[n] for n in json.loads(facts["ood_scores"])], rtol=5e-3
        )
        for name in ("confidence", "risk", "entropy", "variance", "bhattacharyya", "mutual_information"):
            assert outputs.get(name, [None])[0] == pytest.approx(getattr(result, name), abs=2e-3)
        assert facts["bundle_sha256"] == result.bundle_sha256
    return results


@pytest.fixture(scope="module")
def shipped(reference, tmp_path_factory):
    return write_standalone(reference.bundle.folder, tmp_path_factory.mktemp("standalone") / "shipped.onnx", T=2)


@pytest.mark.parametrize(("method", "T"), [("both", 8), ("dropout", 5), ("tta", 1), ("single", 16)])
def test_it_gives_the_runtimes_whole_answer(bundle, tmp_path, method, T):
    results = assert_as_the_runtime(bundle.folder, tmp_path / "one.onnx", method, T)
    assert {result.verdict for result in results} == set(Verdict)
    met = {reason for result in results for reason in result.reasons}
    assert {"glare", "blurred", "too-dark", "too-bright", "low-resolution", "unfamiliar-shape"} <= met
    assert [result.verdict for result in results[len(BLENDS) :][: len(SPOILT)]] == ["retake"] * len(SPOILT)
    assert met & {"hazy", "over-processed", "wrong-colours"}, "the learnt check"
    onnx.checker.check_model(tmp_path / "one.onnx", full_check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["one.onnx"]


def test_it_squares_the_features_where_the_runtime_does(bundle, tmp_path):
    calibration, distances = bundle.calibration("cpu")
    squared = Distances(distances.fitted | {"lesion": replace(distances.fitted["lesion"], squared=True)})
    (tmp_path / "copy").mkdir()
    bundle.copy_to(tmp_path / "copy", "copy").with_calibration("cpu", calibration, squared).seal(bundle.seen())
    first = assert_as_the_runtime(tmp_path / "copy", tmp_path / "one.onnx", "single", 1)[0]
    assert first.ood_scores["lesion"] > 2 * Predictor(bundle.folder, "cpu").predict(IMAGES[0]).ood_scores["lesion"]


def test_a_new_cameras_bundle_and_a_parzen_threshold_refer_in_it_too(bundle, tmp_path):
    site, field = (write_set(tmp_path / name, {name: 25}, first_seed=4000) for name in ("nv", "odd"))
    refitted = calibrate(site, bundle.folder, tmp_path / "site-bundle", unlabelled=True, parzen=field)
    reasons = [result.reasons for result in assert_as_the_runtime(refitted.folder, tmp_path / "one.onnx", "both", 8)]
    assert all("new-camera" in own for own in reasons)
    assert any("unfamiliar-spread" in own for own in reasons)


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_an_older_bundle_becomes_one_too_and_sends_back_a_sliver(release, tmp_path):
    assert_as_the_runtime(RELEASED / release / "bundle", tmp_path / "one.onnx", "both", 4)
    facts, (found,) = answers(tmp_path / "one.onnx", [blob("nv", 5)[20:27]])
    assert (found["verdict"], found["reasons"][json.loads(facts["reasons"]).index("low-resolution")]) == (2, 1)


def test_a_degenerate_frame_is_never_accepted(shipped):
    skin, longest = cv2.resize(blob("nv", 5), (240, 200)), framing_graph.MAX_SIDE
    slivers = [cv2.resize(skin, size) for size in ((1, 1), (2, 2), (3000, 1), (1, 3000), (1_000_000, 2))]
    flat = [np.full_like(skin, level) for level in (0, 128, 255)]
    speck = np.pad(skin[:3, :3], ((99, 99), (99, 99), (0, 0)))
    _, found = answers(shipped, [*slivers, *flat, speck])
    assert [outputs["verdict"][0] for outputs in found] == [2] * len(found)
    assert all(np.isfinite(values).all() for outputs in found for values in outputs.values())
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        answers(shipped, [skin[:0]])
    # The bar hides the frame's length from the checks of shape, and all that lies beyond it from the network.
    facts, found = answers(
        shipped, [np.pad(skin, ((0, 0), (0, side - 240), (0, 0))) for side in (longest, longest + 1)]
    )
    assert [outputs["reasons"][json.loads(facts["reasons"]).index("unfamiliar-shape")] for outputs in found] == [0, 1]


def test_only_format_3_leaves_a_jpeg_limit_to_the_host_and_it_is_the_runtimes(shipped, tmp_path):
    frame, stored = cv2.resize(blob("nv", 5), (56, 56)), RELEASED / "format-3" / "bundle"
    assert answers(shipped, [frame])[1][0]["jpeg_limit"][0] >= 1e9
    file, predictor = write_standalone(stored, tmp_path / "stored.onnx", T=1), Predictor(stored)
    limit, sent_back = answers(file, [frame])[1][0]["jpeg_limit"][0], set()
    for quality in range(30, 70, 4):
        cv2.imwrite(tmp_path / "one.jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, quality])
        table = (tmp_path / "one.jpg").read_bytes().split(b"\xff\xdb\x00\x43\x00")[1][:64]
        sent_back.add(compressed := "heavily-compressed" in predictor.predict(tmp_path / "one.jpg", 1).reasons)
        assert (sum(table) / 64 > limit) == compressed
    assert sent_back == {False, True}


def test_the_self_test_fails_for_each_output_that_is_stuck(shipped):
    model = onnx.load(shipped)
    assert not failures(model)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(0, np.float32), "nothing"))
    for output in model.graph.output:
        (last,) = (node for node in model.graph.node if node.output == [output.name])
        stuck = onnx.helper.make_node("Mul", [f"{output.name}.float", "nothing"], [f"{output.name}.stuck"])
        model.graph.node.extend([onnx.helper.make_node("Cast", last.input, stuck.input[:1], to=1), stuck])
        last.input[0] = stuck.output[0]
    assert {failure.split("`")[1] for failure in failures(model)} == {output.name for output in model.graph.output}


def test_the_self_test_fails_on_an_engine_that_samples_the_nearest_pixel(bundle, tmp_path):
    model = onnx.load(write_standalone(bundle.folder, tmp_path / "one.onnx", T=8))
    for node in (node for node in model.graph.node if node.op_type == "GridSample"):
        next(attribute for attribute in node.attribute if attribute.name == "mode").s = b"nearest"
    assert failures(model)


def test_a_file_that_frames_otherwise_than_the_runtime_is_not_written(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(framing_graph, "_FILTERS", dict.fromkeys(framing_graph._FILTERS, framing_graph._triangle))
    with pytest.raises(ExportError, match="differs from the runtime"):
        write_standalone(bundle.folder, tmp_path / "one.onnx", T=2)
    assert not list(tmp_path.iterdir())


def test_an_int8_file_holds_one_network_and_needs_no_session_option(shipped, reference):
    operators = Counter(node.op_type for node in onnx.load(shipped).graph.node)
    backbone = onnx.load(reference.bundle.folder / "backbone-0.onnx").graph
    assert operators["If"] == 0
    assert operators["QuantizeLinear"] == sum(node.op_type == "QuantizeLinear" for node in backbone.node)
    sessions = [open_session(shipped, CPU, overflow_guard=guard) for guard in (False, True)]
    for frame in BLENDS[::5]:
        plain, guarded = (session.run(["risk"], {"image": frame})[0] for session in sessions)
        assert plain == pytest.approx(guarded, abs=1e-3)


def test_onnx_runtime_runs_as_many_convolutions_in_int8_as_for_the_bundle(shipped, reference, tmp_path):
    def optimised(path):
        options = runtime().SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 3
        runtime().InferenceSession(path, options, [CPU])
        return onnx.load(tmp_path / "optimised.onnx", load_external_data=False).graph

    graphs = map(optimised, (shipped, reference.bundle.folder / "backbone-0.onnx"))
    found, expected = (Counter(node.op_type for node in graph.node)["QLinearConv"] for graph in graphs)
    assert found == expected > 0


def parsed_by_tensorrt(trt, path):
    builder = trt.Builder(logger := tensorrt_logger(trt))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    return builder, network, parser, parser.parse_from_file(str(path))


def test_tensorrt_refuses_the_cpus_int8_file_and_does_not_misread_it(shipped):
    assert not parsed_by_tensorrt(pytest.importorskip("tensorrt_rtx"), shipped)[-1]


def test_tensorrt_refuses_a_fixed_files_operators_on_bytes(tmp_path):
    path = write_standalone(RELEASED / "format-2" / "bundle", tmp_path / "fixed.onnx", T=2, frame=(48, 64))
    assert not parsed_by_tensorrt(pytest.importorskip("tensorrt_rtx"), path)[-1]


@pytest.mark.parametrize(("stored", "precision"), [("fp16", None), ("int8", "fp32")])
def test_tensorrt_builds_a_float_file_for_frames_of_any_size(stored, precision, bundle_in, tmp_path):
    trt = pytest.importorskip("tensorrt_rtx")
    path = write_standalone(bundle_in(stored).folder, tmp_path / "f.onnx", T=8, precision=precision)
    builder, network, _parser, parsed = parsed_by_tensorrt(trt, path)
    assert parsed
    assert [tuple(network.get_input(place).shape) for place in range(network.num_inputs)] == [(-1, -1, 3)]
    assert trt.LayerType.QUANTIZE not in {network.get_layer(place).type for place in range(network.num_layers)}
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    profile.set_shape("image", (1, 1, 3), (1080, 1920, 3), (4096, 4096, 3))
    config.add_optimization_profile(profile)
    assert builder.build_serialized_network(network, config)


def test_the_command_takes_a_run_or_a_bundle_and_replaces_nothing_else(cli, run, bundle, tmp_path):
    out = tmp_path / "device.onnx"
    assert cli("export", run.folder, "--standalone", "--T", 3, "--out", tmp_path / "device").out == f"{out}\n"
    assert cli("export", bundle.folder, "--standalone", "--T", 4, "--out", out).status == 0
    assert [answers(out, [])[0][name] for name in ("method", "samples")] == ["both", "4"]
    (mine := tmp_path / "mine.onnx").write_text("my only copy")
    for arguments, cause in [
        (["--standalone", "--T", 4, "--out", mine], "exists and is not"),
        (["--standalone", "--T", 9, "--out", out], "calibrated up to T=8"),
        (["--standalone", "--critical", "nv"], "takes no --critical"),
        ([], "already a bundle"),
    ]:
        finished = cli("export", bundle.folder, *arguments)
        assert (finished.status, cause in finished.err) == (2, True)
    assert (mine.read_text(), sorted(tmp_path.iterdir())) == ("my only copy", [out, mine])


def test_the_shipped_model_gives_the_runtimes_verdicts_on_real_frames(shipped, reference, stopping_images):
    rng, frames = np.random.default_rng(0), []
    for number, one in enumerate(stopping_images[:200]):
        frame = np.asarray(load_picture(Path(one.path)).resize(tuple(rng.integers((280, 200), (420, 320)))))
        frames.append([frame, round_field(frame, rng), np.pad(frame, ((30, 9), (0, 0), (0, 0)))][number % 3])
    facts, found = answers(shipped, frames)
    verdicts = [json.loads(facts["verdicts"])[outputs["verdict"][0]] for outputs in found]
    assert np.mean(np.array(verdicts) == [result.verdict.value for result in reference.predict_many(frames, 2)]) >= 0.99
    assert 0.2 < verdicts.count("accept") / len(verdicts) < 0.75
