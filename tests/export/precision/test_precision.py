from dataclasses import replace

import numpy as np
import onnx
import pytest
from drawn import blob

from edge_uq import BackendError, Method, Predictor, Verdict
from edge_uq.backends.onnx_runtime import CPU, open_session
from edge_uq.bundle import locations
from edge_uq.bundle.manifest import Agreement, Precision
from edge_uq.calibration.fitting.policy import make_policy
from edge_uq.errors import ExportError
from edge_uq.export.bundling.options import ExportOptions
from edge_uq.export.graph.editing import as_model
from edge_uq.export.graph.from_torch import folded, to_onnx
from edge_uq.export.precision import agreement, fp16, int8
from edge_uq.export.runs import export_runs, masked_network
from edge_uq.training.runs import Run


def sampler_graph(bundle):
    return onnx.shape_inference.infer_shapes(onnx.load(bundle.folder / "sampler-0.onnx")).graph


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


def test_int8_is_symmetric(bundle_in):
    graph = sampler_graph(bundle_in("int8"))
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zeros = [stored[node.input[2]] for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert len(zeros) > 10
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)


def test_the_gate_sees_float16s_rounding_and_overflow_on_a_cpu():
    text = """g (float[2] views) => (float[2] row_features) <float big = {300}, float[2] up>
        { up = Mul(views, big)  row_features = Div(up, big) }"""
    graph = fp16.emulating(fp16.to_half(onnx.parser.parse_graph(text)))
    views = np.array([300, 0.1234567], np.float32)
    (found,) = open_session(as_model(graph).SerializeToString(), CPU).run(None, {"views": views})
    assert found.tolist() == [np.inf, views.astype(np.float16)[1] * np.float16(300) / np.float16(300)]


def test_black_white_and_glare_stay_finite_in_the_shipped_networks_float16():
    graph = fp16.to_half(folded(to_onnx(masked_network(Run.open(locations.shipped("run")), Method.BOTH))))
    frames = np.stack([np.full((224, 224, 3), level, np.float32) for level in (0, 255, 255)])
    frames[2, :, :40] = 200, 150, 140
    session = open_session(as_model(fp16.emulating(graph)).SerializeToString(), CPU)
    outputs = session.run(None, {"views": frames, "mask_0": np.ones((3, 1280), np.float32)})
    assert all(np.isfinite(output).all() for output in outputs)


def test_a_range_gives_up_a_rare_outlier():
    counts = np.zeros(1000)
    counts[:100], counts[-1] = 10**7, 1
    assert int8.min_error_range(counts, 10.0) == pytest.approx(1, abs=0.15)
    assert int8.min_error_range(np.ones(1000), 10.0) == pytest.approx(10, abs=0.15)


def test_int8_ranges_come_from_training_images_alone(run, tmp_path, monkeypatch):
    def stop(graph, masks, training, *_):
        raise LookupError({example.name for example in training})

    monkeypatch.setattr(agreement, "min_images", lambda precision: 1)
    monkeypatch.setattr("edge_uq.export.bundling.writer.quantise", stop)
    with pytest.raises(LookupError) as stopped:
        export_runs([run], ExportOptions(tmp_path / "out", Method.SINGLE, precision=Precision("int8")))
    assert stopped.value.args[0] == set(run.record.split["train"])


@pytest.mark.parametrize(("precision", "fewest"), [("fp16", 230), ("int8", 76)])
def test_too_few_images_are_refused_with_the_figures(run, cli, tmp_path, precision, fewest):
    finished = cli("export", run.folder, "--precision", precision, "--out", tmp_path / "out")
    assert finished.status == 1
    assert f"70 held-out images against the {fewest}" in finished.err
    assert not list(tmp_path.iterdir())


def test_a_precision_that_ruins_the_network_is_refused_and_the_old_bundle_stays(run, bundle, bundle_copy, monkeypatch):
    monkeypatch.setattr(agreement, "min_images", lambda precision: 1)
    monkeypatch.setattr(int8, "_MAX_NOISE", np.inf)
    monkeypatch.setattr(int8, "min_error_range", lambda counts, largest: 1000 * largest)
    with pytest.raises(ExportError, match=r"int8 is refused.*class changed for \d\d of 70"):
        export_runs([run], ExportOptions(bundle_copy, Method.SINGLE, precision=Precision("int8")))
    assert Predictor(bundle_copy).bundle.manifest == bundle.manifest
    assert list(bundle_copy.parent.iterdir()) == [bundle_copy]


@pytest.mark.parametrize(
    ("precision", "within", "beyond"),
    [
        (Precision.FP16, {"class_changed": 3}, {"class_changed": 4}),
        (Precision.INT8, {"class_changed": 9}, {"class_changed": 10}),
        (Precision.FP16, {"ood_changed": 9}, {"ood_changed": 10}),
        (Precision.INT8, {}, {"newly_wrongly_accepted": 1}),
    ],
)
def test_each_limit_alone_refuses(precision, within, beyond):
    same = Agreement(images=300, class_changed=0, ood_changed=0, newly_wrongly_accepted=0)
    agreement.check({Method.BOTH: same.model_copy(update=within)}, precision)
    with pytest.raises(ExportError, match="with single"):
        agreement.check({Method.BOTH: same, Method.SINGLE: same.model_copy(update=beyond)}, precision)


def test_only_a_critical_image_that_was_not_wrongly_accepted_before_counts(predictor):
    accepted = replace(predictor.predict(blob("nv", 1001)), label="nv", verdict=Verdict.ACCEPT, ood=False)
    referred = replace(accepted, verdict=Verdict.REFER, ood=True)
    old = [referred, accepted, referred, replace(accepted, label="mel")]
    found = agreement.count_changes(old, [accepted] * 4, ["MEL", "mel", "bkl", "mel"], ["mel"])
    assert found == Agreement(images=4, class_changed=1, ood_changed=2, newly_wrongly_accepted=2)


def test_a_critical_class_counts_however_its_accent_is_composed(predictor):
    accepted = replace(predictor.predict(blob("nv", 1001)), label="nv", verdict=Verdict.ACCEPT)
    referred, right = replace(accepted, verdict=Verdict.REFER), replace(accepted, label="Me\u0301lanome")
    found = agreement.count_changes([referred] * 2, [accepted, right], ["m\u00e9lanome"] * 2, ["Me\u0301lanome"])
    assert found.newly_wrongly_accepted == 1
    assert make_policy(["nv", "Me\u0301lanome"], ["M\u00c9LANOME"], 0.05).critical == ("Me\u0301lanome",)
