import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sk

from edge_uq.calibration import metrics
from edge_uq.calibration.evaluation import bootstrap
from edge_uq.calibration.evaluation.bootstrap import Bootstrap

RNG = np.random.default_rng(0)
PROBABILITIES = RNG.dirichlet([1, 2, 3], 300)
LABELS = np.array([RNG.choice(3, p=row) for row in PROBABILITIES])
RIGHT = PROBABILITIES.argmax(axis=1) == LABELS


def test_ece_by_hand_with_both_ends_and_empty_bins():
    confidence, right = np.array([0.0, 0.3, 0.35, 0.9, 1.0]), np.array([False, True, False, True, False])
    assert metrics.ece(confidence, right) == pytest.approx((0 + abs(0.65 - 1) + abs(1.9 - 1)) / 5)
    bins = metrics.reliability(confidence, right)
    assert [b.count for b in bins] == [1, 0, 0, 2, 0, 0, 0, 0, 0, 2]
    assert (bins[1].accuracy, bins[9].confidence, bins[9].accuracy) == (None, 0.95, 0.5)


@pytest.mark.parametrize(
    ("edge", "place"), list(zip([0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9], range(10), strict=True))
)
def test_a_bin_holds_its_lower_edge(edge, place):
    assert metrics.reliability(np.array([edge]), np.array([True]))[place].count == 1


def test_nll_and_brier_by_hand():
    probabilities, labels = np.array([[0.5, 0.25, 0.25], [0.0, 1.0, 0.0]]), np.array([1, 1])
    assert metrics.nll(probabilities, labels) == pytest.approx(np.log(4) / 2)
    assert metrics.brier(probabilities, labels) == pytest.approx((0.25 + 0.5625 + 0.0625) / 3 / 2)


def test_metrics_agree_with_scikit_learn_and_scipy():
    predicted = PROBABILITIES.argmax(axis=1)
    assert metrics.balanced_accuracy(RIGHT, LABELS) == pytest.approx(sk.balanced_accuracy_score(LABELS, predicted))
    assert metrics.nll(PROBABILITIES, LABELS) == pytest.approx(sk.log_loss(LABELS, PROBABILITIES))
    assert metrics.brier(PROBABILITIES, LABELS) == pytest.approx(
        sk.mean_squared_error(np.eye(3)[LABELS], PROBABILITIES)
    )
    assert metrics.roc_auc(PROBABILITIES, LABELS) == pytest.approx(
        sk.roc_auc_score(LABELS, PROBABILITIES, multi_class="ovr")
    )
    tied, other = PROBABILITIES[:, 0].round(1), PROBABILITIES[:, 1]
    assert metrics.auroc(tied, LABELS == 0) == pytest.approx(sk.roc_auc_score(LABELS == 0, tied))
    assert metrics.spearman(tied, other) == pytest.approx(stats.spearmanr(tied, other).statistic)
    nearest = sk.pairwise.cosine_similarity(PROBABILITIES, PROBABILITIES[:9] - 0.2).max(axis=1)
    assert metrics.nearest_similarity(PROBABILITIES, PROBABILITIES[:9] - 0.2) == pytest.approx(nearest)


def test_reliability_agrees_with_scikit_learn():
    from sklearn.calibration import calibration_curve

    accuracy, confidence = calibration_curve(RIGHT, PROBABILITIES.max(axis=1), n_bins=10)
    filled = [b for b in metrics.reliability(PROBABILITIES.max(axis=1), RIGHT) if b.count]
    expected = np.average(np.abs(accuracy - confidence), weights=[b.count for b in filled])
    assert metrics.ece(PROBABILITIES.max(axis=1), RIGHT) == pytest.approx(expected)


def test_referral_by_hand():
    given = np.array([0.4, 0.1, 0.3, 0.2]), np.array([False, True, False, True]), np.array([0, 0, 1, 0])
    by_share = metrics.referral_by_share(*given, np.array([0, 0.25, 0.5]))
    np.testing.assert_allclose(by_share, [[1 / 2, 1 / 3], [2 / 3, 1 / 2], [1, 1]])
    by_limit = metrics.referral_by_threshold(*given, np.array([0, 0.3]))
    np.testing.assert_allclose(by_limit, [[np.nan, np.nan, 1], [2 / 3, 1 / 2, 1 / 4]])


def test_the_bootstrap_agrees_with_scipys_and_counts_a_lesion_once():
    values = PROBABILITIES[:, 0]
    expected = stats.bootstrap((values,), np.mean, method="percentile", rng=0).confidence_interval
    found = Bootstrap(range(300)).estimate(lambda rows: values[rows].mean())
    repeated = Bootstrap(np.repeat(range(300), 4)).estimate(lambda rows: np.repeat(values, 4)[rows].mean())
    assert (found.low, found.high) == pytest.approx(expected, abs=0.003)
    assert (repeated.low, repeated.high) == pytest.approx((found.low, found.high))


def test_twelve_of_twelve_is_not_certainty_and_none_of_none_is_undefined():
    boot, everyone = Bootstrap(range(12)), np.ones(12, bool)
    assert boot.share(everyone).low == pytest.approx(12 / (12 + 1.96**2), abs=1e-3)
    assert (boot.share(everyone, ~everyone).value, boot.share(everyone, ~everyone).n) == (None, 0)


def test_a_share_is_no_surer_than_wilsons_interval_on_its_lesions():
    found = Bootstrap(np.repeat(range(12), 4)).share(np.repeat(np.arange(12) > 0, 4))
    assert (found.n, found.lesions) == (48, 12)
    assert found.low == pytest.approx(stats.binomtest(11, 12).proportion_ci(method="wilson").low)


TIED, LIMITS = PROBABILITIES[:, 0].round(1), np.array([0, 0.2, 0.35, 1])
RARE = np.where(np.arange(300) == 7, 2, LABELS % 2)
"""Labels whose third class is missing from a third of the resamples."""


@pytest.mark.parametrize(
    ("measure", "arrays", "settings"),
    [
        (metrics.mean, (TIED,), ()),
        (metrics.ece, (PROBABILITIES.max(axis=1), RIGHT), ()),
        (metrics.balanced_accuracy, (RIGHT, RARE), ()),
        (metrics.nll, (PROBABILITIES, LABELS), ()),
        (metrics.brier, (PROBABILITIES, LABELS), ()),
        (metrics.auroc, (TIED, RIGHT), ()),
        (metrics.roc_auc, (PROBABILITIES, RARE), ()),
        (metrics.referral_by_share, (TIED, RIGHT, RARE), (LIMITS,)),
        (metrics.referral_by_threshold, (TIED, RIGHT, RARE), (LIMITS,)),
    ],
)
@pytest.mark.parametrize("max_weights", [2**23, 300 * 7], ids=["at once", "in blocks"])
def test_weights_give_what_repeating_the_rows_gives(measure, arrays, settings, max_weights, monkeypatch):
    monkeypatch.setattr(bootstrap, "_MAX_WEIGHTS", max_weights)
    boot = Bootstrap(np.arange(300) % 170, resamples=30)
    np.testing.assert_allclose(
        boot.weighted_bounds(lambda weights: measure(*arrays, *settings, weights)),
        boot.bounds(lambda rows: measure(*(array[rows] for array in arrays), *settings)),
    )


def test_the_roc_curve_agrees_with_scikit_learns():
    false, true, _ = sk.roc_curve(RIGHT, TIED, drop_intermediate=False)
    np.testing.assert_allclose(metrics.roc_curve(TIED, RIGHT), np.c_[false, true])


def test_npv_at_a_prevalence_by_hand():
    # Of 1,000 cases, 100 are positive and 10 of those are cleared; 450 of the 900 others are cleared.
    assert metrics.npv_at(0.1, sensitivity=0.9, specificity=0.5) == pytest.approx(450 / 460)
    assert np.isnan(metrics.npv_at(0.1, sensitivity=1, specificity=0))
