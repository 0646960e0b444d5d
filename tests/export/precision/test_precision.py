import shutil
from contextlib import nullcontext

import numpy as np
import onnx
import pytest
import torch
from drawn import blob, input_spec, write_set
from scipy import special
from torch import nn

from edge_uq import BackendError, Method, Predictor
from edge_uq.backends.onnx_runtime import CPU, open_session, runtime
from edge_uq.bundle import locations
from edge_uq.bundle.manifest import Agreement, Precision
from edge_uq.calibration.fitting.fit import fit_calibration
from edge_uq.calibration.fitting.measurement import CalibrationOutputs
from edge_uq.calibration.fitting.policy import make_policy
from edge_uq.calibration.fitting.recalibrate import calibrate
from edge_uq.decision.quality import CHECKS
from edge_uq.errors import ExportError
from edge_uq.export.bundling.options import ExportOptions
from edge_uq.export.dropout.masked_network import MaskedNetwork
from edge_uq.export.graph.editing import as_model
from edge_uq.export.graph.from_torch import folded, to_onnx
from edge_uq.export.precision import agreement, fp16, int8, qdq
from edge_uq.export.runs import export_runs, masked_network
from edge_uq.runtime.registry import Engine
from edge_uq.training.runs import Run


@pytest.fixture
def fresh_run(run, tmp_path_factory):
    """The tiny run, without the ranges and samples that its exports have left in it."""
    folder = tmp_path_factory.mktemp("fresh") / "run"
    return Run.open(shutil.copytree(run.folder, folder, ignore=shutil.ignore_patterns("calibration*")))


def sampler_graph(bundle):
    return onnx.shape_inference.infer_shapes(onnx.load(bundle.folder / bundle.manifest.networks[0].sampler)).graph


def arrays(graph):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_lower_precision_is_recalibrated_and_keeps_the_answers(bundle_in, bundle, predictor, cli, precision):
    lower = bundle_in(precision)
    found, expected = Predictor(lower.folder).predict(blob("mel", 1001)), predictor.predict(blob("mel", 1001))
    assert (found.label, found.calibration) == ("mel", "measured")
    assert 0 < abs(found.ood_scores["lesion"] / expected.ood_scores["lesion"] - 1) < 0.5
    assert lower.calibration("cpu")[0].distance_thresholds != bundle.calibration("cpu")[0].distance_thresholds
    assert {one.images for one in lower.manifest.agreement.values()} == {70}
    assert tuple(lower.manifest.agreement) == Method.BOTH.contains
    assert "against FP32" in cli("inspect", lower.folder).out
    assert {path.name for path in lower.folder.iterdir()} == {"manifest.json", *lower.manifest.files}


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_its_wider_self_test_still_catches_a_wrong_back_end(bundle_in, monkeypatch, precision):
    folder = bundle_in(precision).folder
    monkeypatch.setattr("edge_uq.backends.cpu.render", lambda square, views: square[None, :, :, 2::-1].copy())
    with pytest.raises(BackendError, match="self-test"):
        Predictor(folder, "cpu")


def test_fp16_is_in_the_convolutions_and_not_in_the_warp_statistics_or_softmax(bundle_in):
    graph = sampler_graph(bundle_in("fp16"))
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}

    def types_of(*operators):
        return {types[node.output[0]] for node in graph.node if node.op_type in operators}

    assert types_of("Conv") == {onnx.TensorProto.FLOAT16}
    assert types_of("GridSample", "Log", "Softmax", "Gemm") == {onnx.TensorProto.FLOAT}


def test_an_int8_bundle_gives_gpus_the_float_graph_with_that_graphs_calibration(bundle_in, bundle):
    lower = bundle_in("int8")
    for backend in ("cuda", "webgpu", "tensorrt"):
        on_gpu = lower.for_backend(backend)
        assert not {"QuantizeLinear", "DequantizeLinear"} & {node.op_type for node in sampler_graph(on_gpu).node}
        assert (on_gpu.manifest.precision, "limits" in on_gpu.golden()) == ("fp32", False)
        thresholds = lower.calibration(backend)[0].distance_thresholds
        assert thresholds == bundle.calibration("cpu")[0].distance_thresholds
        assert thresholds != lower.calibration("cpu")[0].distance_thresholds


def test_tensorrt_runs_the_float_graph_of_an_int8_bundle(bundle_in, predictor, fake_gpu):
    found, expected = (
        one.predict(blob("nv", 7)) for one in (Predictor(bundle_in("int8").folder, "tensorrt"), predictor)
    )
    assert found.ood_scores == pytest.approx(expected.ood_scores, rel=1e-3, abs=1e-4)
    assert (found.backend, found.calibration) == ("tensorrt", "inherited")


def test_calibrating_an_int8_bundle_measures_each_of_its_graphs(bundle_in, bundle, tmp_path):
    site = write_set(tmp_path / "site", {"bkl": 8, "mel": 8, "nv": 8}, 2000)
    lower, exact = (
        calibrate(site, one.folder, tmp_path / one.manifest.name, T=2) for one in (bundle_in("int8"), bundle)
    )
    on_cpu, on_gpu = (lower.calibration(backend)[0] for backend in ("cpu", "webgpu"))
    assert on_cpu.class_counts == on_gpu.class_counts == (8, 8, 8)
    assert on_cpu.distance_thresholds != on_gpu.distance_thresholds == exact.calibration("cpu")[0].distance_thresholds


def test_the_cpus_weights_take_seven_bits_and_need_no_guard(bundle_in):
    lower = bundle_in("int8")
    path = lower.folder / lower.manifest.networks[0].backbone
    weights = [values for name, values in arrays(onnx.load(path).graph).items() if name.endswith(".int8")]
    assert max(np.abs(values).max() for values in weights) == 63
    views = {"views": np.stack([blob("mel", 1, 32), np.full((32, 32, 3), 255)]).astype(np.float32)}
    plain, guarded = (open_session(path, CPU, overflow_guard=guard).run(None, views) for guard in (False, True))
    for found, expected in zip(plain, guarded, strict=True):
        np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max())


def test_tensorrt_gets_int8_only_in_an_export_for_it(fresh_run, bundle_in, fake_gpu, build_plan, monkeypatch, tmp_path):
    assert list(bundle_in("int8").manifest.variants) == ["gpu"]
    monkeypatch.setattr(agreement, "min_images", lambda precision: 70)
    monkeypatch.setattr(agreement, "MAX_OOD_CHANGES", 0.1)
    asked = ExportOptions(tmp_path / "out", T=2, sensitivity=0.88, precision=Precision.INT8, engine=Engine.TENSORRT)
    exported = export_runs([fresh_run], asked)
    own = exported.for_backend("tensorrt")
    assert (own.manifest.precision, exported.for_backend("cuda").manifest.precision) == ("int8", "fp32")
    assert own.manifest.agreement[Method.BOTH].images == 70
    result = Predictor(exported.folder, "tensorrt").predict(blob("mel", 1001))
    assert (result.label, result.calibration) == ("mel", "measured")
    assert build_plan(own.folder / own.manifest.networks[0].sampler)


def test_the_gate_sees_float16s_rounding_and_overflow_on_a_cpu():
    text = """g (float[2] views) => (float[2] row_features) <float big = {300}, float[2] up>
        { up = Mul(views, big)  row_features = Div(up, big) }"""
    graph = fp16.emulating(fp16.to_half(onnx.parser.parse_graph(text)))
    views = np.array([300, 0.1234567], np.float32)
    (found,) = open_session(as_model(graph).SerializeToString(), CPU).run(None, {"views": views})
    assert found.tolist() == [np.inf, views.astype(np.float16)[1] * np.float16(300) / np.float16(300)]


def test_black_white_and_glare_stay_finite_in_the_shipped_networks_float16():
    graph = fp16.to_half(folded(to_onnx(masked_network(Run.open(locations.shipped("run")), Method.BOTH))))
    frames = np.stack([np.full((128, 128, 3), level, np.float32) for level in (0, 255, 255)])
    frames[2, :, :40] = 200, 150, 140
    session = open_session(as_model(fp16.emulating(graph)).SerializeToString(), CPU)
    outputs = session.run(None, {"views": frames, "mask_0": np.ones((3, 1280), np.float32)})
    assert all(np.isfinite(output).all() for output in outputs)


def test_a_range_gives_up_a_rare_outlier():
    counts = np.zeros(1000)
    counts[:100], counts[-1] = 10**7, 1
    assert int8.min_error_range(counts, 10.0) == pytest.approx(1, abs=0.15)
    assert int8.min_error_range(np.ones(1000), 10.0) == pytest.approx(10, abs=0.15)


def test_int8_ranges_come_from_training_images_alone(fresh_run, tmp_path, monkeypatch):
    def stop(graph, masks, training, *_):
        raise LookupError({example.name for example in training})

    monkeypatch.setattr(agreement, "min_images", lambda precision: 1)
    monkeypatch.setattr("edge_uq.export.precision.int8.choose_ranges", stop)
    with pytest.raises(LookupError) as stopped:
        export_runs([fresh_run], ExportOptions(tmp_path / "out", Method.SINGLE, precision=Precision("int8")))
    assert stopped.value.args[0] == set(fresh_run.record.split["train"])


@pytest.mark.parametrize(("precision", "fewest"), [("fp16", 230), ("int8", 76)])
def test_too_few_images_are_refused_with_the_figures(run, cli, tmp_path, precision, fewest):
    finished = cli("export", run.folder, "--precision", precision, "--out", tmp_path / "out")
    assert finished.status == 1
    assert f"70 held-out images against the {fewest}" in finished.err
    assert not list(tmp_path.iterdir())


def test_a_precision_that_ruins_the_network_is_refused_and_the_old_bundle_stays(
    fresh_run, bundle, bundle_copy, monkeypatch
):
    monkeypatch.setattr(agreement, "min_images", lambda precision: 1)
    monkeypatch.setattr(int8, "_MAX_NOISE", np.inf)
    monkeypatch.setattr(int8, "min_error_range", lambda counts, largest: 1000 * largest)
    with pytest.raises(ExportError, match=r"int8 is refused.*class changed for \d\d of 70"):
        export_runs([fresh_run], ExportOptions(bundle_copy, Method.SINGLE, precision=Precision("int8")))
    assert Predictor(bundle_copy).bundle.manifest == bundle.manifest
    assert list(bundle_copy.parent.iterdir()) == [bundle_copy]


@pytest.mark.parametrize(
    ("precision", "within", "beyond"),
    [
        (Precision.FP16, {"class_changed": 3}, {"class_changed": 4}),
        (Precision.INT8, {"class_changed": 9}, {"class_changed": 10}),
        (Precision.FP16, {"ood_changed": 9}, {"ood_changed": 10}),
        (
            Precision.INT8,
            {"newly_wrongly_accepted": 3, "error_bounds": (0.03, 0.039)},
            {"newly_wrongly_accepted": 3, "error_bounds": (0.03, 0.041)},
        ),
        (
            Precision.INT8,
            {"newly_wrongly_accepted": 1, "error_bounds": (0.1, 0.2)},
            {"newly_wrongly_accepted": 2, "error_bounds": (0.1, 0.2)},
        ),
    ],
)
def test_each_limit_alone_refuses(precision, within, beyond):
    same = Agreement(images=300, class_changed=0, ood_changed=0, newly_wrongly_accepted=0)
    agreement.check({Method.BOTH: same.model_copy(update=within)}, precision)
    with pytest.raises(ExportError, match="with single"):
        agreement.check({Method.BOTH: same, Method.SINGLE: same.model_copy(update=beyond)}, precision)


def test_only_a_critical_lesion_that_was_not_wrongly_accepted_before_counts():
    before, after = np.array([0, 1, 0, 0, 0], bool), np.ones(5, bool)
    found = agreement.critical_errors(before, after, np.array([0, 1, 2, 3, 3]), np.array([1, 1, 0, 1, 1], bool))
    assert found.newly_wrongly_accepted == 2
    # One error among three lesions: (1 - p) ** 3 + 3 p (1 - p) ** 2 is 0.1 at p = 0.804.
    assert found.error_bounds == pytest.approx((0.804, 1), abs=1e-3)


@pytest.mark.parametrize(("noise", "drop", "refused"), [(0.03, 0, False), (0.03, 2.5, True)])
def test_the_gate_refuses_a_graph_that_lowers_the_risk_of_doubtful_cancers_and_changes_no_class(noise, drop, refused):
    rng, classes = np.random.default_rng(0), ["mel", "nv"]
    labels = np.repeat([0, 1], [300, 700])
    margin = rng.normal(np.where(labels, -4.5, 1.5), 2.2)
    rounded = margin + rng.normal(0, noise, 1000) - drop * ((margin < -1) & (labels == 0))

    def calibrated(margin):
        samples = special.expit(np.c_[margin, -margin])[:, None]
        scores = np.full((1000, len(CHECKS) + 1), 255.0)
        outputs = CalibrationOutputs({Method.SINGLE: samples}, labels, np.arange(1000), {}, None, scores)
        return agreement.Calibrated(outputs, fit_calibration(outputs, classes, make_policy(classes, None)))

    found = agreement.compare(calibrated(margin), calibrated(rounded), classes)
    with pytest.raises(ExportError, match="wrongly accepted") if refused else nullcontext():
        agreement.check(found, Precision.INT8)
    exact, lower = found[Method.SINGLE].error_bounds
    assert (lower > exact + 0.02) == refused


def test_a_critical_class_counts_however_its_accent_is_composed():
    assert make_policy(["nv", "Me\u0301lanome"], ["M\u00c9LANOME"], 0.05).critical == ("Me\u0301lanome",)


@pytest.mark.parametrize("rectifier", [nn.ReLU, nn.ReLU6])
def test_the_cpus_int8_graph_is_all_integer_and_tensorrts_follows_nvidias_guide(rectifier, tmp_path):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.last = nn.Conv2d(3, 8, 3, 2), nn.Linear(8, 3)
            layers = [nn.Conv2d(8, 32, 1), rectifier(), nn.Conv2d(32, 32, 5, padding=2, groups=32), rectifier()]
            self.block = nn.Sequential(*layers, nn.Conv2d(32, 8, 1))

        def forward(self, views):
            maps = self.stem(views.permute(0, 3, 1, 2) / 10)
            return self.last((maps + self.block(maps)).mean((2, 3)))

    torch.manual_seed(0)
    graph = folded(to_onnx(MaskedNetwork(Block(), [], input_spec(16))))
    drawn = [blob("nv", seed, 16)[None].astype(np.float32) for seed in range(8)]
    layers = [node.output[0] for node in qdq.quantisable(graph)]
    ranges = qdq.Ranges(layers, *int8._ranges(graph, (), sorted(qdq.range_sources(graph, layers)), drawn))
    for_cpu, for_gpu = qdq.for_cpu(graph, ranges), qdq.for_tensorrt(graph, ranges)
    exact, unsigned, signed = (int8._logits(one, (), drawn) for one in (graph, for_cpu, for_gpu))
    # The two round at different places, so each is held to the float graph and not to the other.
    for found in (unsigned, signed):
        assert 0 < np.abs(found - exact).max() < 0.02 * np.abs(exact).max()

    maker = {node.output[0]: node for node in for_gpu.node}
    zeros = [arrays(for_gpu)[node.input[2]] for node in for_gpu.node if node.op_type.endswith("uantizeLinear")]
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    assert {maker[name].op_type for layer in layers for name in maker[layer].input[:2]} == {"DequantizeLinear"}
    (residual,) = (node for node in for_gpu.node if node.op_type == "Add" and layers[-1] in node.input)
    assert sorted(maker[name].op_type for name in residual.input) == ["Conv", "DequantizeLinear"]
    quantised = {node.input[0] for node in for_gpu.node if node.op_type == "QuantizeLinear"}
    assert quantised == {next(node for node in graph.node if layer in node.output).input[0] for layer in layers}
    assert "Pad" not in {node.op_type for node in for_gpu.node}

    options = runtime().SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 3
    runtime().InferenceSession(as_model(for_cpu).SerializeToString(), options)
    operators = [node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node]
    assert [operators.count(name) for name in ("QLinearConv", "QLinearAdd", "QuantizeLinear")] == [3, 1, 1]


def test_int8_that_passed_its_gate_is_exported_again_without_the_images(run, bundle_in, tmp_path):
    gated = bundle_in("int8")
    run.record.model_copy(update={"data": ()}).write(folder := shutil.copytree(run.folder, tmp_path / "run"))
    again = export_runs([Run.open(folder)], ExportOptions(tmp_path / "out", precision=Precision.INT8, sensitivity=0.88))
    found, expected = (Predictor(one.folder).predict(blob("nv", 1001)) for one in (again, gated))
    assert (found.raw_probabilities, found.verdict, found.calibration) == (
        expected.raw_probabilities,
        "accept",
        "inherited",
    )
    assert again.manifest.agreement == gated.manifest.agreement
    assert again.calibration("cuda")[0].distance_thresholds == gated.calibration("cuda")[0].distance_thresholds
