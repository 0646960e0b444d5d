import json
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from drawn import blob, centre_square, write_set

from edge_uq import Predictor, Verdict
from edge_uq.backends.onnx_runtime import CPU, open_session
from edge_uq.calibration.fitting.recalibrate import calibrate
from edge_uq.decision import quality
from edge_uq.export import write_standalone
from edge_uq.export.graph.editing import Builder, as_model
from edge_uq.export.standalone.quality_graph import add_quality
from edge_uq.imaging.artefacts import round_field
from edge_uq.imaging.input_spec import InputSpec
from edge_uq.imaging.loading import load_input_image

BLENDS = [(share * blob("nv", 9) + (1 - share) * blob("mel", 9)).astype(np.uint8) for share in np.linspace(0, 1, 21)]
GLARING = cv2.circle(blob("nv", 5), (20, 20), 6, (255, 255, 255), cv2.FILLED)
SPOILT = [GLARING, blob("nv", 5) // 3, cv2.GaussianBlur(blob("nv", 5), (0, 0), 9), np.zeros((32, 32, 3), np.uint8)]
IMAGES = [*BLENDS, *SPOILT, cv2.multiply(blob("nv", 5), (2, 2, 2)), *(blob(name, 1001) for name in ("bkl", "odd"))]


def answers(path, squares):
    session = open_session(path, CPU, threads=2)
    names = [output.name for output in session.get_outputs()]
    facts = session.get_modelmeta().custom_metadata_map
    return facts, [dict(zip(names, session.run(None, {"square": square}), strict=True)) for square in squares]


def assert_as_the_runtime(bundle, path, method, T):
    squares = [centre_square(image, 32) for image in IMAGES]
    facts, found = answers(write_standalone(bundle, path, method, T), squares)
    classes, verdicts, reasons = (np.array(json.loads(facts[name])) for name in ("classes", "verdicts", "reasons"))
    results = list(Predictor(bundle, "cpu").predict_many(squares, T, method))
    for outputs, result in zip(found, results, strict=True):
        assert (verdicts[outputs["verdict"]], classes[outputs["label"]]) == (result.verdict, result.label)
        assert (set(reasons[outputs["reasons"] == 1]), outputs["ood"]) == (set(result.reasons), result.ood)
        assert set(classes[outputs["prediction_set"] == 1]) == set(result.prediction_set)
        np.testing.assert_allclose(outputs["probabilities"], list(result.probabilities.values()), atol=1e-3)
        np.testing.assert_allclose(
            outputs["ood_scores"], [result.ood_scores[n] for n in ("lesion", "image")], rtol=5e-3
        )
        for name in ("confidence", "risk", "entropy", "variance", "bhattacharyya", "mutual_information"):
            assert outputs.get(name, [None])[0] == pytest.approx(getattr(result, name), abs=2e-3)
    return results


@pytest.mark.parametrize(("method", "T"), [("both", 8), ("dropout", 5), ("tta", 1), ("single", 16)])
def test_it_gives_the_runtimes_whole_answer(bundle, tmp_path, method, T):
    results = assert_as_the_runtime(bundle.folder, tmp_path / "one.onnx", method, T)
    assert {result.verdict for result in results} == set(Verdict)
    assert {"glare", "blurred", "too-dark", "too-bright"} <= {reason for result in results for reason in result.reasons}
    onnx.checker.check_model(tmp_path / "one.onnx", full_check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["one.onnx"]


def test_a_new_cameras_bundle_and_a_parzen_threshold_refer_in_it_too(bundle, tmp_path):
    site, field = (write_set(tmp_path / name, {name: 25}, first_seed=4000) for name in ("nv", "odd"))
    refitted = calibrate(site, bundle.folder, tmp_path / "site-bundle", unlabelled=True, parzen=field)
    reasons = [result.reasons for result in assert_as_the_runtime(refitted.folder, tmp_path / "one.onnx", "both", 8)]
    assert all("new-camera" in own for own in reasons)
    assert any("unfamiliar-spread" in own for own in reasons)


def test_a_format_1_bundle_becomes_one_too(tmp_path):
    assert_as_the_runtime(Path(__file__).parents[2] / "released/format-1/bundle", tmp_path / "one.onnx", "both", 4)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_it_builds_with_tensorrt(bundle_in, build_plan, tmp_path, precision):
    assert build_plan(write_standalone(bundle_in(precision).folder, tmp_path / "one.onnx", T=8))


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


def test_the_shipped_model_gives_the_runtimes_verdicts_on_real_images(reference, stopping_images, build_plan, tmp_path):
    images = [load_input_image(one.path, reference.bundle.manifest.input) for one in stopping_images[:200]]
    squares = [image.pixels for image in images]
    facts, found = answers(write_standalone(reference.bundle.folder, tmp_path / "one.onnx", T=2), squares)
    verdicts = [json.loads(facts["verdicts"])[outputs["verdict"][0]] for outputs in found]
    assert np.mean(np.array(verdicts) == [result.verdict.value for result in reference.predict_many(images, 2)]) >= 0.99
    assert 0.25 < verdicts.count("accept") / len(verdicts) < 0.75
    assert build_plan(tmp_path / "one.onnx")


@pytest.mark.parametrize("shape", [(160, 160), (90, 131)])
def test_its_quality_scores_are_the_runtimes_inside_a_field_of_view(shape):
    spec, rng = InputSpec(height=shape[0], width=shape[1], surround="mask"), np.random.default_rng(0)
    graph = onnx.helper.make_graph(
        [], "g", [onnx.helper.make_tensor_value_info("square", onnx.TensorProto.UINT8, spec.shape)], []
    )
    build = Builder(graph, "quality")
    scores, highest = add_quality(build, spec)
    graph.output.append(onnx.helper.make_tensor_value_info(build("Concat", *scores.values(), highest, axis=0), 1, None))
    session, skin = open_session(as_model(graph).SerializeToString(), CPU), cv2.resize(blob("mel", 1), shape[::-1])
    for pixels in (skin, 0 * skin, *(round_field(skin, rng) for _ in range(12))):
        expected = quality.measure(load_input_image(pixels, spec), spec)[[*map(list(quality.CHECKS).index, scores), -1]]
        np.testing.assert_allclose(session.run(None, {"square": pixels})[0], expected, rtol=2e-3, atol=1e-4)
