import cv2
import numpy as np
import pytest
from drawn import blob

from edge_uq.calibration.conformal import quality_thresholds
from edge_uq.decision import quality
from edge_uq.imaging.input_spec import InputSpec
from edge_uq.imaging.loading import load_input_image

DARK_SKIN = (0.5, 0.38, 0.3)
SPOIL = {
    "blurred": lambda frame: cv2.GaussianBlur(frame, (0, 0), 8),
    "blurred slightly": lambda frame: cv2.GaussianBlur(frame, (0, 0), 3),
    "blurred by motion": lambda frame: cv2.filter2D(frame, -1, np.eye(15) / 15),
    "too-dark": lambda frame: cv2.convertScaleAbs(frame, alpha=0.25),
    "too-dark by far": lambda frame: cv2.convertScaleAbs(frame, alpha=0.15),
    "too-bright": lambda frame: cv2.convertScaleAbs(frame, alpha=2.2),
    "glare": lambda frame: cv2.circle(frame.copy(), (150, 120), 45, (255, 255, 255), cv2.FILLED),
    "low-resolution": lambda frame: cv2.resize(frame, (160, 120), interpolation=cv2.INTER_AREA),
}


def scores(pixels, surround="ignore"):
    spec = InputSpec(height=pixels.shape[0], width=pixels.shape[1], surround=surround)
    return dict(zip([*quality.CHECKS, "highest"], quality.measure(load_input_image(pixels, spec), spec), strict=True))


def test_scores_by_hand():
    square = np.full((8, 8, 3), 100, np.uint8)
    square[2:4, 2:4] = 255
    square[0, :4, 0] = 250
    mean = (192 * 100 + 12 * 155 + 4 * 150) / 192
    # At half size one of the four inner pixels stands out: 310 there, and along the rising diagonal nothing else.
    expected = {"too-dark": -mean, "too-bright": 16 / 192, "glare": 4 / 64, "blurred": -310 / 4, "highest": 255}
    assert {name: scores(square)[name] for name in expected} == pytest.approx(expected)


def test_stripes_are_blurred_along_their_length():
    stripes = np.tile(np.array([0, 0, 200, 200], np.uint8), (32, 8))[..., None].repeat(3, axis=2)
    assert scores(stripes)["blurred"] == 0


@pytest.mark.parametrize("contrast", [20, 100])
def test_softness_falls_with_blur_whatever_the_contrast(contrast):
    texture = np.random.default_rng(0).normal(0, 1, (160, 160))
    found = [
        -scores((128 + contrast * plane / np.abs(plane).max())[..., None].repeat(3, 2).astype(np.uint8))["soft"]
        for plane in (texture, cv2.GaussianBlur(texture, (0, 0), 3))
    ]
    # White noise loses half its amplitude with each halving.
    assert found[0] == pytest.approx(2, rel=0.1)
    assert found[1] < 0.5


@pytest.mark.parametrize("diameter", [12, 40, 100])
def test_a_lesions_span_is_its_diameter(diameter):
    skin = np.full((160, 160, 3), (210, 170, 150), np.uint8)
    assert -scores(cv2.circle(skin, (70, 90), diameter // 2, (140, 100, 80), cv2.FILLED))[
        "small-lesion"
    ] == pytest.approx(diameter, abs=2)


@pytest.mark.parametrize("level", [0, 255])
def test_a_surround_hides_no_fault_and_is_none(level):
    ring = cv2.circle(np.zeros((160, 160, 1), np.uint8), (80, 80), 75, 1, cv2.FILLED)
    skin = cv2.GaussianBlur(np.pad(blob("nv", 1, 80), ((40, 40), (40, 40), (0, 0)), "edge"), (0, 0), 6)
    plain, masked, unmasked = (
        scores(skin),
        *(scores(np.where(ring, skin, np.uint8(level)), way) for way in ("mask", "ignore")),
    )
    assert (masked["glare"], masked["too-bright"]) == (0, 0)
    for name in ("too-dark", "small-lesion"):
        assert masked[name] == pytest.approx(plain[name], rel=0.05)
    # Nearly all the detail is at the lesion, so its mean rises as the field shrinks: to a circle of radius 71.
    assert plain["blurred"] * 160**2 / (np.pi * 71**2) < masked["blurred"] < plain["blurred"]
    assert unmasked["blurred"] < 3 * plain["blurred"]


def test_thresholds_by_hand():
    found = np.array([[-150, 0, 0, -4, -40, 0.5, 10, 1.2, -1.2, 240], [-100, 0.1, 0, -2, -30, 0.6, 20, 1.4, -1.4, 255]])
    found = np.insert(found, -1, [-0.7, -0.5], axis=1)
    assert quality_thresholds(found).tolist() == pytest.approx([-90, 0.11, 0.01, -0.8, -27, 1, 50, 1.47, -1.14, -0.45])


@pytest.mark.parametrize("fault", [None, *SPOIL])
def test_real_images_are_retaken_only_when_spoilt(reference, stopping_images, fault, request):
    if fault == "too-dark":
        reason = "only 74 are retaken: the brightest are as light as well-exposed dark skin, which must pass"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    frames = [SPOIL.get(fault, np.copy)(cv2.imread(one.path, cv2.IMREAD_COLOR_RGB)) for one in stopping_images[:100]]
    retaken = [result for result in reference.predict_many(frames, method="single") if result.verdict == "retake"]
    assert sum(fault.split()[0] in result.reasons for result in retaken) >= 90 if fault else len(retaken) <= 3


@pytest.mark.parametrize("gains", [DARK_SKIN, 0.25], ids=["dark skin", "dim"])
def test_dark_pictures_that_pass_keep_the_promise(reference, stopping_images, gains):
    melanomas = [one for one in stopping_images if one.label == "mel"]
    assert (verdicts_when_darkened(reference, melanomas, gains) == "accept").mean() <= 0.05


def test_dark_skin_is_not_sent_back(reference, stopping_images):
    assert (verdicts_when_darkened(reference, stopping_images, DARK_SKIN) == "retake").mean() <= 0.05


def verdicts_when_darkened(predictor, examples, gains):
    frames = [(cv2.imread(one.path, cv2.IMREAD_COLOR_RGB) * gains).astype(np.uint8) for one in examples]
    return np.array([result.verdict for result in predictor.predict_many(frames, method="single")])
