"""The learnt check, and the limits of the hand-made ones, on a tiny network."""

import logging
from pathlib import Path

import cv2
import numpy as np
import pytest
from drawn import blob, input_spec, write_set
from PIL import Image, ImageFilter

from edge_uq import Predictor
from edge_uq.calibration.fitting.picture_check import shows_skin_lesions
from edge_uq.calibration.fitting.recalibrate import calibrate
from edge_uq.data.datasets import read_unlabelled
from edge_uq.errors import DataError
from edge_uq.explanation.reasons import PLAIN_WORDS
from edge_uq.imaging.spoiling import SPOILT

NAEVI = [blob("nv", seed) for seed in range(1000, 1040)]
FORMAT_3 = Path(__file__).parents[2] / "released" / "format-3" / "bundle"


def share_with(reason, folder, images):
    results = Predictor(folder).predict_many(images, method="single")
    return np.mean([reason in result.reasons or reason == result.verdict for result in results])


def grey(image):
    return np.asarray(Image.fromarray(image).convert("L").convert("RGB"))


def glaring(image):
    return cv2.circle(image.copy(), (16, 16), 12, (255, 255, 255), cv2.FILLED)


def stripes(seed):
    return np.roll(np.tile(np.repeat([[200, 160, 150], [150, 70, 60]], 6, axis=0), (48, 4, 1)), seed, 1).astype(
        np.uint8
    )


def save(folder, images):
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"extra-{number}.png")
    return folder


@pytest.mark.parametrize("spoil", SPOILT)
@pytest.mark.parametrize("shape", [(64, 64), (40, 100)])
def test_each_way_of_spoiling_changes_a_picture_of_any_shape_and_has_advice(spoil, shape):
    image = cv2.resize(blob("nv", 1), shape[::-1])
    spoilt = [spoil(image, np.random.default_rng(seed)) for seed in range(8)]
    assert {(one.shape, one.dtype) for one in spoilt} == {(image.shape, image.dtype)}
    assert any((one != image).any() for one in spoilt)
    assert PLAIN_WORDS[SPOILT[spoil]]


@pytest.mark.parametrize(
    "spoil",
    [
        grey,
        lambda image: image[..., ::-1],
        lambda image: np.asarray(Image.fromarray(image).filter(ImageFilter.UnsharpMask(2, 500, 0))),
        lambda image: image // 3 + 160,
    ],
    ids=["grey", "swapped", "sharpened", "hazy"],
)
def test_spoilt_pictures_are_sent_back_and_sound_ones_are_not(bundle, spoil):
    assert share_with("retake", bundle.folder, NAEVI) <= 0.1
    assert share_with("retake", bundle.folder, map(spoil, NAEVI)) >= 0.9


def test_a_new_bundle_has_no_check_that_the_learnt_one_replaces(bundle):
    assert "soft" not in bundle.calibration("cpu")[0].quality_thresholds


def test_a_grey_set_is_not_taught_that_grey_is_wrong(tmp_path, caplog):
    for label in ("mel", "nv"):
        save(tmp_path / "site" / label, [grey(blob(label, seed)) for seed in range(2000, 2030)])
    calibrated = calibrate(tmp_path / "site", FORMAT_3, tmp_path / "out", T=1)
    assert share_with("retake", calibrated.folder, map(grey, NAEVI)) <= 0.2
    assert share_with("retake", calibrated.folder, [~grey(image) for image in NAEVI]) >= 0.9
    assert not shows_skin_lesions(["benign", "malignant"], read_unlabelled(tmp_path / "site"), input_spec(32))


def test_skin_is_known_by_its_classes_or_by_its_pictures(small_data):
    examples = read_unlabelled(small_data)
    assert shows_skin_lesions(["benign", "malignant"], examples, input_spec(32))
    assert shows_skin_lesions(["BCC", "other"], [], input_spec(32))


def test_a_few_bad_pictures_are_named_and_move_no_limit(bundle, tmp_path, caplog):
    site = write_set(tmp_path / "site", {"mel": 30, "nv": 30}, 2000)
    save(site / "nv", [glaring(blob("nv", 3000 + seed)) for seed in range(4)] + [grey(blob("nv", 3010))])
    caplog.set_level(logging.INFO, "edge_uq")
    calibrated = calibrate(site, bundle.folder, tmp_path / "out", T=1)
    assert calibrated.calibration("cpu")[0].quality_thresholds == pytest.approx(
        bundle.calibration("cpu")[0].quality_thresholds, rel=0.25
    )
    assert share_with("glare", calibrated.folder, map(glaring, NAEVI)) == 1
    assert share_with("retake", calibrated.folder, map(grey, NAEVI)) >= 0.9
    assert "as glare (4): nv/extra-0.png, nv/extra-1.png" in caplog.text
    assert "moves from" not in caplog.text


def test_a_limit_that_a_whole_site_fails_moves_and_is_named_and_the_makers_frames_still_pass(bundle, tmp_path, caplog):
    for label in ("mel", "nv"):
        save(tmp_path / "site" / label, [cv2.resize(blob(label, seed), (80, 48)) for seed in range(2000, 2015)])
    calibrated = calibrate(tmp_path / "site", bundle.folder, tmp_path / "out", T=1)
    assert "the limit of too-elongated moves from 1.05 to 1.75" in caplog.text
    assert share_with("unfamiliar-shape", calibrated.folder, [*NAEVI, cv2.resize(NAEVI[0], (80, 48))]) == 0


def test_rejects_are_never_judged_and_a_check_can_be_turned_off(bundle, cli, tmp_path):
    site, unwanted = (
        write_set(tmp_path / "site", {"mel": 30, "nv": 30}, 2000),
        save(tmp_path / "no", map(stripes, range(10))),
    )
    asked = ("--reject", unwanted, "--no-check", "glare", "--T", 1, "--out", tmp_path / "out")
    assert cli("calibrate", site, "--model", bundle.folder, *asked).status == 0
    assert share_with("retake", tmp_path / "out", [stripes(11), stripes(3)[:, ::-1]]) == 1
    assert share_with("retake", tmp_path / "out", NAEVI) <= 0.15
    assert share_with("glare", tmp_path / "out", map(glaring, NAEVI)) == 0
    kept = calibrate(site, tmp_path / "out", tmp_path / "again", T=1).calibration("cpu")
    assert (kept[0].policy.disabled_checks, kept[1].check.reasons.count("unsuitable-picture")) == (("glare",), 1)
    with pytest.raises(DataError, match="at least 10 pictures"):
        calibrate(site, bundle.folder, tmp_path / "few", reject=[save(tmp_path / "one", [stripes(0)])])
