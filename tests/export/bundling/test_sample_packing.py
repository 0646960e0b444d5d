import lzma

import numpy as np
import pytest
from scipy import special

from edge_uq import Method
from edge_uq.calibration.fitting.fit import fit_calibration
from edge_uq.calibration.fitting.measurement import CalibrationOutputs
from edge_uq.calibration.fitting.policy import make_policy
from edge_uq.decision.uncertainty import variance
from edge_uq.export.bundling.sample_packing import packed, unpacked


def drawn(sharpness, spread, samples=100):
    rng = np.random.default_rng(0)
    logits = sharpness * rng.normal(size=(300, 1, 5)) + spread * rng.normal(size=(300, samples, 5))
    return special.softmax(logits, axis=-1).astype(np.float32)


@pytest.mark.parametrize(("sharpness", "spread"), [(1.5, 0.7), (1.5, 0.2), (4, 0.7), (1.5, 0)])
def test_every_running_mean_and_the_variance_survive_packing(sharpness, spread):
    samples = drawn(sharpness, spread)
    found = unpacked(packed(samples))
    errors = found.cumsum(axis=1) / samples.cumsum(axis=1) - 1
    # At every T, however small the probability, and to neither side.
    assert np.sqrt(np.square(errors).mean(axis=(0, 2))).max() < 0.015
    assert np.abs(errors.mean(axis=(0, 2))).max() < 0.002
    # Rounding adds a little. An export's verdicts do not use the variance; `calibrate` samples afresh.
    assert np.quantile(variance(found), 0.95) == pytest.approx(np.quantile(variance(samples), 0.95), rel=0.15, abs=1e-5)


def test_a_value_takes_under_four_bits():
    steps = packed(drawn(1.5, 0.7))["steps"]
    assert 8 * len(lzma.compress(steps.tobytes())) < 4 * steps.size


@pytest.mark.parametrize("count", [1, 3, 4])
def test_a_few_samples_with_a_zero_among_them_are_kept(count):
    samples = np.tile(np.float32([0, 0.25, 0.75]), (2, count, 1))
    assert unpacked(packed(samples)) == pytest.approx(samples, abs=3e-3)


def test_packed_samples_give_the_same_risk_threshold_at_every_t():
    samples, classes = drawn(1.5, 0.7, samples=24), list("abcde")
    labels = (samples.mean(axis=1).cumsum(axis=1) < np.random.default_rng(1).random((300, 1))).sum(axis=1)

    def risk_thresholds(samples):
        held = CalibrationOutputs({Method.DROPOUT: samples}, labels, np.arange(300), {})
        calibration = fit_calibration(held, classes, make_policy(classes, ["a"], sensitivity=0.9))
        return [fitted.risk_threshold for fitted in calibration.of_method(Method.DROPOUT)]

    expected = risk_thresholds(samples)
    assert min(expected) > 0
    assert risk_thresholds(unpacked(packed(samples))) == pytest.approx(expected, rel=0.03)
