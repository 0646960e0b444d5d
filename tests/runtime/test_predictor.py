import dataclasses

import numpy as np
import pytest
from drawn import blob

from edge_uq import Method, Reason, UsageError, Verdict
from edge_uq.result import CalibrationStatus


def test_a_clear_familiar_image_is_accepted(predictor):
    result = predictor.predict(blob("mel", 1001), T=8, method="both")
    assert (result.label, result.verdict, result.reasons, result.ood) == ("mel", "accept", (), False)
    assert (result.samples, result.model, result.backend, result.calibration) == (8, "tiny-both", "cpu", "measured")
    assert sum(result.probabilities.values()) == pytest.approx(1)
    assert result.variance > 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.label = "nv"


@pytest.mark.parametrize("settings", [{"T": 1}, {"method": "single", "T": 50}])
def test_one_sample_has_no_spread(predictor, settings):
    result = predictor.predict(blob("nv", 1001), **settings)
    assert (result.samples, result.variance, result.bhattacharyya, result.mutual_information) == (1, None, None, None)


def test_every_smaller_t_is_measured_and_a_larger_one_says_it_is_not(predictor):
    statuses = [predictor.predict(blob("nv", 1001), T=T).calibration for T in range(1, 10)]
    assert statuses == [CalibrationStatus.MEASURED] * 8 + [CalibrationStatus.OTHER_T]


def test_an_unfamiliar_image_is_referred_whatever_the_settings_and_keeps_its_class(predictor):
    noise = np.random.default_rng(0).integers(256, size=(48, 48, 3), dtype=np.uint8)
    results = [predictor.predict(noise, T=4, method=method, seed=i) for i, method in enumerate(Method.BOTH.contains)]
    assert len({result.ood_scores["image"] for result in results}) == 1
    for result in results:
        assert result.ood
        assert result.verdict is Verdict.REFER
        assert Reason.UNFAMILIAR_IMAGE in result.reasons
        assert result.label == max(result.probabilities, key=result.probabilities.get)


def test_twelve_bit_colour_is_never_accepted(predictor):
    result = predictor.predict(blob("nv", 1001) // 16, T=4)
    assert (result.verdict, result.reasons[0]) == (Verdict.RETAKE, Reason.TOO_DARK)


def test_a_result_does_not_depend_on_what_came_before(predictor):
    first = predictor.predict(blob("nv", 1002), T=8)
    predictor.predict(blob("mel", 1002), T=30, seed=9)
    assert predictor.predict(blob("nv", 1002), T=8) == first


@pytest.mark.parametrize(
    "settings", [{"T": 0}, {"T": 2.5}, {"T": 10**6}, {"seed": -1}, {"method": "bsm"}, {"method": "x"}], ids=str
)
def test_wrong_settings_are_refused(predictor, settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        predictor.predict(blob("nv", 1), **settings)
