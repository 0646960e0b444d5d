import json

import cv2
import numpy as np
import pytest
from drawn import centre_square

from edge_uq.bundle import locations
from edge_uq.calibration.conformal import quality_thresholds
from edge_uq.decision import quality

SPOIL = {
    "blurred": lambda square: cv2.GaussianBlur(square, (0, 0), 4),
    "too-dark": lambda square: cv2.convertScaleAbs(square, alpha=0.3),
    "too-bright": lambda square: cv2.convertScaleAbs(square, alpha=2),
    "glare": lambda square: cv2.circle(square.copy(), (100, 120), 25, (255, 255, 255), cv2.FILLED),
}


def test_scores_by_hand():
    square = np.full((8, 8, 3), 100, np.uint8)
    square[2:4, 2:4] = 255
    square[0, :4, 0] = 250
    mean = (192 * 100 + 12 * 155 + 4 * 150) / 192
    # At half size one of the four inner pixels stands out: 310 there, and along the rising diagonal nothing else.
    assert quality.measure(square).tolist() == pytest.approx([-mean, 16 / 192, 4 / 64, -310 / 4, 255])


def test_stripes_are_blurred_along_their_length():
    stripes = np.tile(np.array([0, 0, 200, 200], np.uint8), (32, 8))[..., None].repeat(3, axis=2)
    assert quality.measure(stripes)[3] == 0


def test_limits_lie_a_tenth_beyond_the_familiar_and_allow_a_speck_of_white():
    scores = np.array([[-150, 0, 0, -4, 240], [-100, 0.1, 0, -2, 255]])
    assert quality_thresholds(scores).tolist() == pytest.approx([-90, 0.11, 0.01, -1.8])


@pytest.mark.parametrize("fault", [None, *SPOIL])
def test_real_images_are_retaken_only_when_spoilt(reference, real_data, fault):
    names = list(json.loads((locations.shipped("run") / "run.json").read_text())["split"]["stopping"])[:100]
    squares = [SPOIL.get(fault, np.copy)(centre_square(real_data / "ham10000" / name, 224)) for name in names]
    retaken = [result for result in reference.predict_many(squares, method="single") if result.verdict == "retake"]
    assert sum(fault in result.reasons for result in retaken) >= 95 if fault else len(retaken) <= 3
