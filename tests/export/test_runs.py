import shutil

import cv2
import numpy as np
import pytest
import torch
from drawn import blob

from edge_uq import BundleError, Method, Predictor, Reason, UsageError
from edge_uq.backends.onnx_runtime import CPU, open_session
from edge_uq.bundle.store import Bundle
from edge_uq.errors import ExportError
from edge_uq.export import write_standalone
from edge_uq.export.bundling.calibration_cache import CalibrationCache
from edge_uq.export.bundling.options import ExportOptions
from edge_uq.export.runs import export_runs
from edge_uq.training.initial_run import continued_recipe
from edge_uq.training.pipeline import train
from edge_uq.training.runs import Run

IMAGE = blob("nv", 1001)


@pytest.fixture
def travelled(run, bundle, tmp_path):
    """The run on a machine without its images."""
    folder = shutil.copytree(run.folder, tmp_path / "travelled")
    run.record.model_copy(update={"data": (str(tmp_path / "gone"),)}).write(folder)
    return Run.open(folder)


def test_a_both_bundle_serves_every_method_at_every_t(bundle):
    calibration, _ = bundle.calibration("cpu")
    assert {method: len(fitted) for method, fitted in calibration.by_method.items()} == {
        "both": 8, "dropout": 8, "tta": 8, "single": 1,
    }  # fmt: skip
    assert (calibration.class_counts, calibration.policy.critical) == ((20, 20, 30), ("mel",))


@pytest.mark.parametrize("method", [Method.DROPOUT, Method.TTA, Method.SINGLE])
def test_without_images_an_export_inherits(travelled, predictor, tmp_path, method):
    bundle = export_runs([travelled], ExportOptions(tmp_path / "out", method, critical=["bkl"]))
    found, expected = Predictor(bundle.folder).predict(IMAGE, T=8), predictor.predict(IMAGE, T=8, method=method)
    assert (found.method, found.calibration) == (method, "inherited")
    assert found.confidence == pytest.approx(expected.confidence, abs=1e-4)
    assert bundle.calibration("cpu")[0].policy.critical == ("bkl",)
    assert Method.BOTH not in bundle.manifest.methods


def test_graphs_that_miss_the_golden_outputs_inherit_nothing(travelled, tmp_path):
    cache = CalibrationCache.read(travelled.folder / "calibration.safetensors")
    cache.golden["features"] = cache.golden["features"] * 1.1
    cache.write(travelled.folder / "calibration.safetensors")
    result = Predictor(export_runs([travelled], ExportOptions(tmp_path / "out")).folder).predict(IMAGE, T=4)
    assert (result.calibration, result.verdict, result.reasons) == ("none", "refer", ("uncalibrated",))


def test_moved_images_are_found_and_a_lesser_measurement_does_not_replace_the_runs(travelled, data, tmp_path):
    bundle = export_runs([travelled], ExportOptions(tmp_path / "out", Method.SINGLE, data=data))
    assert not bundle.calibration("cpu")[0].inherited
    cache = CalibrationCache.read(travelled.folder / "calibration.safetensors")
    assert Method.BOTH in cache.measurement.outputs.samples


@pytest.mark.parametrize("name", ["weights.safetensors", "calibration.safetensors"])
def test_a_damaged_run_is_refused(travelled, tmp_path, name):
    (travelled.folder / name).write_bytes((travelled.folder / name).read_bytes()[:-4] + b"oops")
    with pytest.raises(BundleError, match=f"{name}: .*damaged"):
        export_runs([travelled], ExportOptions(tmp_path / "out"))


def test_an_interrupted_export_leaves_the_old_bundle_whole(run, bundle, bundle_copy):
    def dying(items, description):
        if description == "Calibrating":
            raise KeyboardInterrupt
        return items

    with pytest.raises(KeyboardInterrupt):
        export_runs([run], ExportOptions(bundle_copy, Method.TTA), dying)
    assert Bundle.open(bundle_copy).manifest == bundle.manifest
    assert list(bundle_copy.parent.iterdir()) == [bundle_copy]


def test_a_method_that_the_run_cannot_serve_is_refused(small_data, tiny_recipe, tmp_path):
    plain = train(small_data, tmp_path / "run", tiny_recipe.changed(epochs=1, dropout=0))
    for method, cause in [(Method.BOTH, "no dropout"), (Method.DROPOUT, "no dropout"), (Method.BSM, "--loss bsm")]:
        with pytest.raises(ExportError, match=cause):
            export_runs([plain], ExportOptions(tmp_path / "out", method))


def test_an_ensemble_is_its_members_in_turn(run, data, tiny_recipe, predictor, tmp_path):
    second = train(data, tmp_path / "second", tiny_recipe.changed(seed=1, epochs=2, loss="bsm"))
    alone = Predictor(export_runs([second], ExportOptions(tmp_path / "alone", Method.BSM)).folder)
    together = Predictor(export_runs([run, second], ExportOptions(tmp_path / "together", T=4)).folder)
    one_each = [alone.predict(IMAGE), predictor.predict(IMAGE, method="single")]
    result = together.predict(IMAGE, method="single")
    assert (one_each[0].method, one_each[0].samples, one_each[0].calibration) == ("bsm", 1, "measured")
    assert (result.samples, result.calibration, result.variance > 0) == (2, "measured", True)
    assert result.raw_probabilities["nv"] == pytest.approx(np.mean([one.raw_probabilities["nv"] for one in one_each]))

    square = blob("nv", 1001, 32)
    one_file = open_session(write_standalone(tmp_path / "together", tmp_path / "together.onnx", T=3), CPU)
    expected = list(together.predict(square, T=3).probabilities.values())
    np.testing.assert_allclose(one_file.run(["probabilities"], {"image": square})[0], expected, atol=1e-4)
    turns, *members = (
        p.sampler.draw(square, [Method.BOTH], 6).samples[Method.BOTH] for p in (together, predictor, alone)
    )
    np.testing.assert_allclose(turns, [members[i % 2][i] for i in range(6)], atol=1e-6)


def test_members_must_differ_in_weights_and_agree_in_split(run, data, tiny_recipe, tmp_path):
    other = train(data, tmp_path / "other", tiny_recipe.changed(split_seed=1, epochs=1))
    for members, cause in [([run, run], "same weights"), ([run, other], "calibration images")]:
        with pytest.raises(UsageError, match=cause):
            export_runs(members, ExportOptions(tmp_path / "out"))


def test_it_says_first_what_its_images_support_and_clears_nothing_beyond_that(cli, run, tmp_path):
    finished = cli("export", run.folder, "--method", "single", "--out", tmp_path / "out")
    assert "needs 45 lesions of mel, and there are 20; add 25 more, or give --sensitivity 0.89" in finished.err
    assert finished.err.index("nothing will be cleared") < finished.err.index("exporting")
    predictor = Predictor(tmp_path / "out")
    assert Reason.CRITICAL_POSSIBLE in predictor.predict(blob("nv", 1001)).reasons
    assert "--sensitivity 0.95 (chosen) clears 0%: it needs 25 more lesions of mel" in finished.err
    assert cli("inspect", tmp_path / "out").out.startswith("This bundle accepts nothing: 20 lesions of mel are too few")


def test_inspect_states_the_promise_and_the_confidence_of_two(cli, bundle, travelled, tmp_path):
    promise = "at most 12% of the lesions of each of mel (20 lesions) are cleared."
    shown = cli("inspect", bundle.folder).out
    assert f"With 90% confidence, {promise} `accept` means" in shown
    assert "Its 70 images were counted as 70 lesions. An image without a lesion or patient id counts as" in shown
    assert (
        cli("export", travelled.folder, "--max-error", 0.05, "--sensitivity", 0.88, "--out", tmp_path / "out").status
        == 0
    )
    shown = cli("inspect", tmp_path / "out").out
    assert f"at most 5% of accepted answers are wrong (70 lesions), and {promise}" in shown
    assert "both hold together with 80%" in shown


@pytest.mark.parametrize("command", ["export", "standalone", "calibrate", "train"])
def test_a_target_that_cannot_be_written_is_refused_first_by_its_own_name(cli, run, bundle, data, tmp_path, command):
    (tmp_path / "notes.txt").touch()
    out = tmp_path / "notes.txt" / "deeper" / "out.onnx"
    arguments = {
        "export": ["export", run.folder],
        "standalone": ["export", run.folder, "--standalone"],
        "calibrate": ["calibrate", data, "--model", bundle.folder],
        "train": ["train", data],
    }
    finished = cli(*arguments[command], "--out", out)
    assert (finished.status, f"{out}: cannot be written" in finished.err, "Reading" in finished.err) == (2, True, False)


def test_a_network_that_takes_smaller_views_gives_the_same_answer_on_every_path(run, data, tmp_path, fake_gpu):
    views = run.record.recipe.views.model_copy(update={"size": 32})
    recipe = continued_recipe(run).changed(size=48, views=views, epochs=1)
    cropped = train(data, tmp_path / "run", recipe, initial=run)
    folder = export_runs([cropped], ExportOptions(tmp_path / "out", T=4, sensitivity=0.88)).folder
    on_cpu, on_gpu = (Predictor(folder, backend) for backend in ("cpu", "tensorrt"))
    with torch.no_grad():
        whole = cropped.network()(torch.from_numpy(cv2.resize(IMAGE.astype(np.float32), (32, 32)))[None]).softmax(1)[0]
    assert list(on_cpu.predict(IMAGE, method="single").raw_probabilities.values()) == pytest.approx(
        whole.tolist(), abs=1e-4
    )
    expected = on_cpu.predict(IMAGE, T=4)
    assert on_gpu.predict(IMAGE, T=4).probabilities == pytest.approx(expected.probabilities, abs=1e-4)
    (found,) = open_session(write_standalone(folder, tmp_path / "one.onnx", T=4), CPU).run(["risk"], {"image": IMAGE})
    assert found[0] == pytest.approx(expected.risk, abs=1e-4)
