import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from edge_uq.decision import uncertainty
from edge_uq.decision.ood_scores import uncertainty_scores

SAMPLES = np.array([[0.85, 0.15, 0.0], [0.55, 0.45, 0.0], [0.45, 0.55, 0.0], [0.55, 0.25, 0.2]])


def test_entropy_by_hand():
    assert uncertainty.entropy(np.array([0.5, 0.25, 0.25, 0])) == pytest.approx(1.5 * math.log(2))
    assert math.copysign(1, uncertainty.entropy(np.array([1.0, 0.0]))) == 1


def test_variance_by_hand():
    # Means 0.6, 0.35 and 0.05; squared deviations sum to 0.09, 0.10 and 0.03.
    assert uncertainty.variance(SAMPLES) == pytest.approx((0.09 + 0.10 + 0.03) / 4 / 3)


def test_bhattacharyya_by_hand():
    # The two likeliest classes share bin 4 (1/4 each) and bin 5 (2/4 and 1/4).
    assert uncertainty.bhattacharyya(SAMPLES) == pytest.approx(math.sqrt(1 / 16) + math.sqrt(2 / 16))
    assert uncertainty.bhattacharyya(np.array([[1.0, 0.0]] * 3)) == 0
    assert uncertainty.bhattacharyya(np.array([[1.0, 0.0], [0.0, 1.0]])) == pytest.approx(1)


def test_mutual_information_is_disagreement():
    assert uncertainty.mutual_information(np.eye(2)) == pytest.approx(math.log(2))
    assert uncertainty.mutual_information(np.full((5, 2), 0.5)) == 0


@given(st.integers(0, 1000), st.integers(2, 30), st.integers(2, 9))
def test_batches_agree_with_scipy_and_with_one_image(seed, count, classes):
    samples = np.random.default_rng(seed).dirichlet(np.full(classes, 0.3), (4, count))
    scores = uncertainty_scores(samples)
    assert scores["entropy"] == pytest.approx(stats.entropy(samples.mean(axis=1), axis=1))
    assert {name: values[2] for name, values in scores.items()} == pytest.approx(uncertainty_scores(samples[2]))
    assert (uncertainty.mutual_information(samples) <= scores["entropy"] + 1e-12).all()
    assert ((scores["bhattacharyya"] >= 0) & (scores["bhattacharyya"] <= 1)).all()
