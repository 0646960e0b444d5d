import json
from pathlib import Path

import pytest

from edge_uq import BundleError, Method
from edge_uq.bundle.manifest import read_manifest
from edge_uq.bundle.store import Bundle
from edge_uq.bundle.versions import upgraded_run
from edge_uq.export.bundling.calibration_cache import CalibrationCache

RELEASED = Path(__file__).parents[1] / "released"


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_old_bundle_keeps_what_made_its_answers_when_it_is_written_again(version, tmp_path):
    old = Bundle.open(RELEASED / f"format-{version}" / "bundle")
    old.copy_to(tmp_path, "copy").with_calibration("cpu", *old.calibration("cpu")).seal(old.seen())
    copy = Bundle.open(tmp_path)
    assert (old.manifest.format_version, copy.manifest.format_version) == (version, 4)
    for bundle in (old, copy):
        manifest, (calibration, _) = bundle.manifest, bundle.calibration("cpu")
        assert (manifest.stratified, calibration.calibrated_labels) == (False, False)
        assert (manifest.networks[0].int8_weight_bits, manifest.size, manifest.title("mel")) == (8, 32, "Melanoma")
        assert calibration.of_method(Method.BSM) == calibration.by_method[Method.SINGLE]


@pytest.mark.parametrize("change", [{"networks": 3}, {"networks": [3]}, {"classes": None}, {"classes": [1, 2]}])
def test_a_damaged_old_manifest_is_refused_as_damaged(change):
    folder = RELEASED / "format-2" / "bundle"
    fields = json.loads((folder / "manifest.json").read_bytes()) | change
    with pytest.raises(BundleError, match="damaged"):
        read_manifest(folder, json.dumps(fields).encode())


@pytest.mark.parametrize(("data", "expected"), [("images", ["images"]), (None, []), (["a", "b"], ["a", "b"])])
def test_an_old_run_gets_a_list_of_paths_and_the_noise_model_that_it_had(data, expected):
    found = upgraded_run({"format_version": 2, "data": data, "recipe": {"loss": "bsm"}})
    assert (found["data"], found["recipe"]) == (expected, {"loss": "bsm", "noise_model": "beta-mixture"})


@pytest.mark.parametrize(("version", "T", "knows_lesions"), [(1, 4, False), (2, 8, False), (3, 12, True)])
def test_an_old_runs_samples_are_read_whole(version, T, knows_lesions):
    cache = CalibrationCache.read(RELEASED / f"format-{version}" / "run" / "calibration.safetensors")
    outputs = cache.measurement.outputs
    assert (outputs.samples[Method.BOTH].shape, len(outputs.lesions)) == ((70, T, 3), 70)
    assert (cache.knows_lesions, cache.stratified) == (knows_lesions, False)
