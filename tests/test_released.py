"""Runs and bundles that earlier releases wrote, with the answers that those gave. Never write them again."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from drawn import blob, write_set

from edge_uq import Predictor
from edge_uq.bundle.manifest import Precision
from edge_uq.calibration.fitting.recalibrate import calibrate
from edge_uq.export import write_standalone
from edge_uq.export.bundling.options import ExportOptions
from edge_uq.export.runs import export_runs
from edge_uq.training.runs import Run

FORMAT_1 = Path(__file__).parent / "released" / "format-1"
FORMAT_3 = FORMAT_1.with_name("format-3")
IMAGES = [blob("mel", 1001), blob("nv", 900) // 2 + blob("mel", 900) // 2]


OF_THE_SAMPLES = {"raw_probabilities", "entropy", "variance", "bhattacharyya", "mutual_information", "method"}
"""What an export of a stored run gives as before. Its thresholds are fitted anew, to today's default policy."""


def assert_released_answers(predictor, fields=None):
    answers = json.loads((FORMAT_1 / "answers.json").read_text())
    for method in ("both", "dropout", "tta", "single"):
        expected = [answer for answer in answers if answer["method"] == method]
        for result, answer in zip(predictor.predict_many(IMAGES, 4, method), expected, strict=True):
            answer = {name: value for name, value in answer.items() if fields is None or name in fields}
            assert {name: getattr(result, name) for name in answer} == pytest.approx(answer, abs=1e-4)


def test_a_format_1_bundle_gives_its_answers_and_keeps_its_default_of_100(cli):
    predictor = Predictor(FORMAT_1 / "bundle", "cpu")
    assert_released_answers(predictor)
    assert predictor.predict(IMAGES[0]).samples == 100
    assert "format version 1" in cli("inspect", FORMAT_1 / "bundle").out


def test_its_graph_for_one_image_still_runs_on_a_gpu(fake_gpu, build_plan):
    assert_released_answers(Predictor(FORMAT_1 / "bundle", "tensorrt"))
    assert build_plan(FORMAT_1 / "bundle" / "sampler-0.onnx")


def test_calibrating_it_brings_adaptive_sampling(tmp_path):
    data = write_set(tmp_path / "data", {"bkl": 20, "mel": 20, "nv": 20}, first_seed=2000)
    upgraded = calibrate(data, FORMAT_1 / "bundle", tmp_path / "new", T=8)
    assert (upgraded.manifest.format_version, Predictor(upgraded.folder).predict(IMAGES[0]).samples) == (4, 8)


def test_a_format_1_run_exports_with_its_calibration_and_says_that_it_counts_images(cli, tmp_path):
    exported = export_runs([Run.open(FORMAT_1 / "run")], ExportOptions(tmp_path / "out", sensitivity=0.88))
    predictor = Predictor(exported.folder, "cpu")
    assert_released_answers(predictor, OF_THE_SAMPLES | {"label"})
    assert predictor.predict(blob("nv", 1002), 4).verdict == "accept"
    assert "Each image was counted as a lesion" in cli("inspect", exported.folder).out


@pytest.mark.parametrize(("version", "max_cleared"), [(1, 0), (2, 0), (3, 1)])
def test_a_run_that_does_not_know_its_lesions_clears_no_critical_calibration_image(version, max_cleared, tmp_path):
    # A sensitivity of 0.8 lets one of 20 separate lesions be cleared, but none of 11 to 17.
    run = Run.open(FORMAT_1.with_name(f"format-{version}") / "run")
    exported = export_runs([run], ExportOptions(tmp_path / "out", T=2, sensitivity=0.8))
    (promised,) = exported.calibration("cpu")[0].promised
    assert (promised.lesions, promised.max_cleared) == (20, max_cleared)


@pytest.mark.parametrize("source", ["bundle", "run"])
@pytest.mark.parametrize(("version", "options"), [(2, {}), (3, {"precision": Precision.INT8, "sensitivity": 0.88})])
def test_later_formats_give_every_field_of_their_answers(source, version, options, tmp_path):
    stored = FORMAT_1.with_name(f"format-{version}")
    folder = stored / "bundle"
    if source == "run":
        folder = export_runs([Run.open(stored / "run")], ExportOptions(tmp_path / "out", **options)).folder
    oblong = np.pad(blob("nv", 1001), ((0, 0), (9, 8), (0, 0)), "edge")
    images = [*IMAGES, oblong, np.pad(blob("bkl", 1001), ((6, 6), (6, 6), (0, 0))), blob("nv", 1002), blob("bkl", 1002)]
    predictor = Predictor(folder, "cpu")
    assert predictor.bundle.manifest.format_version == (version if source == "bundle" else 4)
    # Format 3's files are INT8, whose roundings differ a little between CPUs.
    tolerance = 1e-4 if version == 2 else 0.02
    for answer in json.loads((stored / "answers.json").read_text()):
        image, T = images[answer.pop("image")], answer.pop("T")
        answer["raw_probabilities"] = answer.pop("probabilities")
        result = predictor.predict(image, T if source == "bundle" else answer["samples"], answer["method"])
        if source == "run":
            answer = {name: answer[name] for name in (*OF_THE_SAMPLES, "ood_scores")}
        for name, value in answer.items():
            expected = pytest.approx(value, rel=tolerance, abs=tolerance) if isinstance(value, float | dict) else value
            assert getattr(result, name) == (tuple(value) if isinstance(value, list) else expected), name


def test_format_3s_int8_graph_still_runs_on_a_gpu(fake_gpu):
    assert Predictor(FORMAT_3 / "bundle", "tensorrt").predict(blob("nv", 1002)).verdict == "accept"


def test_format_3s_8_bit_weights_cannot_overflow_in_a_standalone_file(tmp_path):
    graph = onnx.load(write_standalone(FORMAT_3 / "bundle", tmp_path / "one.onnx", T=2)).graph
    types = {tensor.data_type for tensor in graph.initializer}
    assert onnx.TensorProto.UINT8 in types
    assert onnx.TensorProto.INT8 not in types
