import logging
import re

import numpy as np
import pytest
from drawn import blob, write_set
from PIL import Image

from edge_uq import Method, Predictor, Reason
from edge_uq.calibration.fitting import sample_cache
from edge_uq.calibration.fitting.recalibrate import calibrate
from edge_uq.errors import DataError
from edge_uq.names import Split

CAMERA = (0.8, 0.85, 0.9)
NEW = [blob(label, seed, camera=CAMERA) for label in ("mel", "nv") for seed in range(5000, 5020)]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("site"), {"bkl": 40, "mel": 40, "nv": 40}, 2000, camera=CAMERA)


def answers(folder, images=NEW):
    predictor = Predictor(folder)
    return [predictor.predict(image, T=4) for image in images]


def test_labelled_images_make_a_new_camera_familiar(bundle, site, tmp_path):
    calibrate(site, bundle.folder, tmp_path / "out", T=4)
    before, after = answers(bundle.folder), answers(tmp_path / "out")
    assert np.mean([result.ood for result in before]) > 0.9
    assert np.mean([result.verdict == "accept" for result in after[20:]]) > 0.7
    assert not any(result.verdict == "accept" for result in after[:20])
    assert [result.raw_probabilities for result in after] == [result.raw_probabilities for result in before]


def test_unlabelled_images_change_ood_alone_and_everything_is_referred(bundle, site, tmp_path):
    calibrate(site, bundle.folder, tmp_path / "out", unlabelled=True)
    before, after = answers(bundle.folder), answers(tmp_path / "out")
    assert np.mean([result.ood for result in after]) < 0.2
    assert np.mean([result.verdict == "refer" for result in after]) > 0.8
    assert all(result.verdict != "accept" and Reason.NEW_CAMERA in result.reasons for result in after)
    assert [(r.label, r.confidence, r.prediction_set) for r in after] == [
        (r.label, r.confidence, r.prediction_set) for r in before
    ]
    calibrate(site, tmp_path / "out", tmp_path / "out", T=4)
    assert any(result.verdict == "accept" for result in answers(tmp_path / "out"))


def test_images_that_chose_the_weights_never_calibrate(bundle, run, data, tmp_path):
    again = calibrate(data, bundle.folder, tmp_path / "out", T=2, max_error=0.1)
    calibration, _ = again.calibration("cpu")
    assert sorted(again.seen()[Split.CALIBRATION]) == sorted(run.record.seen[Split.CALIBRATION])
    assert (calibration.policy.critical, calibration.policy.max_error) == (("mel",), 0.1)


def test_a_parzen_threshold_flags_what_the_field_has_more_of(bundle, site, tmp_path):
    field = write_set(tmp_path / "field", {"nv": 30}, 3000, camera=CAMERA)
    odd = [
        (share * blob("nv", seed, camera=CAMERA) + (1 - share) * blob("mel", seed, camera=CAMERA)).astype(np.uint8)
        for seed, share in enumerate(np.linspace(0.35, 0.65, 30))
    ]
    for number, image in enumerate(odd):
        Image.fromarray(image).save(field / f"{number}.png")
    plain, parzen = (
        calibrate(site, bundle.folder, tmp_path / name, T=4, parzen=folder, parzen_measure="entropy")
        for name, folder in (("plain", None), ("parzen", field))
    )
    limits = [b.calibration("cpu")[0].by_method[Method.BOTH][-1].ood_thresholds["entropy"] for b in (plain, parzen)]
    assert limits[0] != limits[1]
    results = answers(parzen.folder, NEW + odd)
    flagged = [Reason.UNFAMILIAR_SPREAD in result.reasons for result in results]
    assert flagged == [result.entropy > limits[1] for result in results]
    assert np.mean(flagged[len(NEW) :]) > np.mean(flagged[: len(NEW)]) + 0.3


@pytest.mark.parametrize(("counts", "cause"), [({"nv": 5}, "at least 20"), ({"cat": 30}, "not the model's")])
def test_unusable_data_is_refused_and_nothing_is_written(bundle, tmp_path, counts, cause):
    with pytest.raises(DataError, match=cause):
        calibrate(write_set(tmp_path / "data", counts, 2000), bundle.folder, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_a_train_folder_fits_no_threshold(bundle, tmp_path):
    for part, first, count in (("train", 2000, 20), ("valid", 3000, 8), ("test", 4000, 5)):
        write_set(tmp_path / "site" / part, {"bkl": count, "mel": count, "nv": count}, first)
    calibrated = calibrate(tmp_path / "site", bundle.folder, tmp_path / "out", T=2)
    assert calibrated.calibration("cpu")[0].class_counts == (8, 8, 8)


def test_photographs_of_one_lesion_count_once(bundle, tmp_path):
    site = write_set(tmp_path / "site", {"bkl": 32, "mel": 32, "nv": 32}, 2000)
    rows = [
        f"{path.stem},{path.parent.name},{path.parent.name}{n % 8}" for n, path in enumerate(sorted(site.glob("*/*")))
    ]
    (site / "labels.csv").write_text("\n".join(["image,dx,lesion_id", *rows]))
    calibration, _ = calibrate(site, bundle.folder, tmp_path / "out", T=2).calibration("cpu")
    assert (calibration.lesions, calibration.promised[0].lesions, calibration.policy.sensitivity) == (24, 8, 0.88)
    assert not any(result.verdict == "accept" for result in answers(tmp_path / "out", [blob("nv", 1001)]))


def test_another_policy_on_the_same_images_draws_no_sample_again(bundle, site, tmp_path, monkeypatch, caplog):
    first = calibrate(site, bundle.folder, tmp_path / "first", T=3)
    monkeypatch.setattr(sample_cache, "measure", lambda *given: pytest.fail("it sampled again"))
    caplog.set_level(logging.INFO, "edge_uq")
    again, other = (
        calibrate(site, bundle.folder, tmp_path / "out", T=3, **asked).calibration("cpu")[0]
        for asked in ({}, {"sensitivity": 0.9})
    )
    assert (again, other.policy.sensitivity) == (first.calibration("cpu")[0], 0.9)
    assert re.search(r"--sensitivity 0.9 \(chosen\) clears \d\d+%: mel \(40 lesions\) sets the limit", caplog.text)
    assert "--sensitivity 0.98 clears 0%: it needs 74 more lesions of mel" in caplog.text


def test_a_changed_label_or_picture_is_sampled_again(bundle, tmp_path):
    site = write_set(tmp_path / "site", {"mel": 12, "nv": 12}, 2000)

    def fitted():
        return calibrate(site, bundle.folder, tmp_path / "out", T=1).calibration("cpu")[0]

    before = fitted()
    (site / "mel" / "mel_2000.png").rename(site / "nv" / "mel_2000.png")
    relabelled = fitted()
    Image.fromarray(blob("nv", 7)).save(site / "nv" / "mel_2000.png")
    assert (before.class_counts, relabelled.class_counts) == ((0, 12, 12), (0, 11, 13))
    assert fitted().by_method != relabelled.by_method
