import numpy as np
import pytest
from scipy import spatial, special
from sklearn.covariance import LedoitWolf
from sklearn.preprocessing import normalize

from edge_uq import Method, UsageError
from edge_uq.calibration import conformal, samples
from edge_uq.calibration.fitting.fit import fit_calibration
from edge_uq.calibration.fitting.measurement import CalibrationOutputs
from edge_uq.calibration.fitting.ood import InDistributionFeatures, fit_mahalanobis
from edge_uq.calibration.fitting.parzen import parzen_threshold
from edge_uq.calibration.fitting.policy import make_policy
from edge_uq.calibration.fitting.scaling import fit_scaling
from edge_uq.calibration.fitting.screening import fit_screening
from edge_uq.calibration.outputs import DatasetOutputs
from edge_uq.decision import thresholds
from edge_uq.decision.mahalanobis import Mahalanobis
from edge_uq.decision.ood_scores import Distances
from edge_uq.decision.thresholds import Policy

PRIOR = np.array([0.2, 0.1, 0.7])


def balanced_model(count, seed):
    """Answers that would be calibrated, but for twice the sharpness and the belief that classes are equally common."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, count, p=PRIOR)
    return special.softmax(2 * 2 * (2 * np.eye(3)[labels] + rng.normal(size=(count, 3))), axis=1), labels


def test_scaling_recovers_the_sharpness_and_the_class_mix():
    slope, offsets = fit_scaling(*balanced_model(20000, 0))
    assert slope == pytest.approx(0.5, abs=0.02)
    assert special.softmax(offsets) == pytest.approx(PRIOR, abs=0.02)


def test_calls_of_a_rare_class_get_their_true_precision_as_confidence():
    scaling, (probabilities, labels) = fit_scaling(*balanced_model(3000, 0)), balanced_model(20000, 1)
    called = probabilities.argmax(axis=1) == 1
    precision = (labels[called] == 1).mean()
    assert probabilities[called, 1].mean() > precision + 0.2
    confidence = thresholds.rescale(probabilities, *scaling)[:, 1]
    assert confidence[called].mean() == pytest.approx(precision, abs=0.03)


def test_an_upper_limit_by_hand():
    assert [conformal.upper_threshold(np.arange(1.0, count + 1), 0.05) for count in (5, 19, 39, 100)] == [5, 19, 38, 96]


def test_none_of_a_handful_of_scores_counts_as_an_outlier():
    assert conformal.robust_threshold(np.array([0, 1, 1.1, 1.2, 9]), 0.01) == 9


def test_a_few_outliers_move_no_threshold():
    scores = np.arange(1.0, 100)
    assert conformal.robust_threshold(scores, 0.01) == 99
    assert conformal.robust_threshold(np.r_[scores, [900] * 20], 0.01) == 99
    held = CalibrationOutputs({}, np.zeros(99, int), np.arange(99), dict.fromkeys(("lesion", "image"), scores))
    assert fit_screening(held, Policy(critical=())).distance_thresholds == {"lesion": 97, "image": 99}


def test_conformal_sets_cover_every_class():
    floors = conformal.conformal_thresholds(*balanced_model(5000, 0), np.array([False, True, False]))
    probabilities, labels = balanced_model(20000, 1)
    sets = thresholds.prediction_sets(probabilities, probabilities.argmax(axis=1), floors)
    assert [sets[labels == label, label].mean() for label in range(3)] == pytest.approx([0.95] * 3, abs=0.02)


def test_a_scarce_class_shares_a_quantile_unless_it_is_critical():
    labels = np.repeat([0, 1, 2], [5, 18, 34])
    probabilities = np.tile(np.linspace(0.1, 0.66, 57)[:, None], 3)
    floors = conformal.conformal_thresholds(probabilities, labels, np.array([False, True, False]))
    assert floors == pytest.approx([0.11, 0, 0.33])


def test_the_error_limit_holds_on_new_images():
    probabilities, labels = balanced_model(2000, 0)
    held = CalibrationOutputs(
        {Method.SINGLE: probabilities[:, None]}, labels, np.arange(2000), {"image": np.zeros(2000)}
    )
    (fitted,) = fit_calibration(held, ["a", "b", "c"], Policy(critical=(), max_error=0.05)).by_method[Method.SINGLE]
    probabilities, labels = balanced_model(50000, 1)
    rescaled = thresholds.rescale(probabilities, fitted.slope, np.array(fitted.offsets))
    accepted = rescaled.max(axis=1) >= fitted.accept_threshold
    assert 0.03 < (rescaled.argmax(axis=1) != labels)[accepted].mean() < 0.05


def test_mahalanobis_agrees_with_scipy_after_storage():
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 2
    points = rng.normal(size=(200, 6)) @ rng.normal(size=(6, 6)) + 5 * labels[:, None]
    centres = np.array([points[labels == label].mean(axis=0) for label in (0, 1)])
    precision = LedoitWolf().fit(points - centres[labels]).precision_
    expected = spatial.distance.cdist(points, centres, "mahalanobis", VI=precision).min(axis=1)
    stored = Mahalanobis.from_tensors(fit_mahalanobis(points, labels).tensors("x"), "x")
    # The directions are stored in float16, which has three digits.
    assert stored(points) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize(("lowest", "power"), [(0, 2), (-0.1, 1)])
def test_the_lesion_distance_squares_features_that_have_no_sign_to_lose(lowest, power):
    features, new = np.random.default_rng(0).uniform(lowest, 1, (2, 200, 6))
    labels, outputs = np.arange(200) % 2, DatasetOutputs({}, features, features, np.ones(200))
    stored = Distances.from_tensors(InDistributionFeatures(outputs, outputs, labels, np.arange(200)).fit().tensors())
    by_hand = fit_mahalanobis(np.tile(normalize(features**power), (2, 1)), np.tile(labels, 2))
    found = stored.scores(new, new)
    assert found["lesion"] == pytest.approx(by_hand(normalize(new**power)), rel=1e-3)
    assert found["image"] == pytest.approx(fit_mahalanobis(np.tile(features, (2, 1)), np.zeros(400))(new), rel=1e-3)


def test_limits_from_held_out_scores_do_not_flag_new_images_wholesale():
    rng = np.random.default_rng(0)
    old, new = (rng.normal(size=(count, 120)) * np.geomspace(1, 0.05, 120) for count in (100, 1000))
    outputs = DatasetOutputs({}, old, old, np.ones(100))
    familiar = InDistributionFeatures(outputs, outputs, np.zeros(100, int), np.arange(100))
    distance = familiar.fit().fitted["image"]
    assert (distance(new) > conformal.upper_threshold(distance(old), 0.05)).mean() > 0.5
    assert (
        distance(new) > conformal.upper_threshold(familiar.held_out_scores(range(100))["image"], 0.05)
    ).mean() < 0.08


def test_the_parzen_threshold_is_where_the_densities_cross():
    rng = np.random.default_rng(0)
    familiar, field = rng.normal(size=3000), np.r_[rng.normal(size=2000), rng.normal(4, size=1000)]
    assert parzen_threshold(familiar, field) == pytest.approx(2, abs=0.25)
    assert parzen_threshold(familiar, familiar - 3) is None
    assert parzen_threshold(np.zeros(9), field) is None


def test_critical_classes_default_to_the_malignant_names():
    benign = ["nv", "melanocytic nevus", "non-malignant", "bkl", "Benign keratosis"]
    malignant = ["MEL", "Basal_Cell_Carcinoma", "actinic keratosis", "1-malignant", "non-melanoma skin cancer"]
    assert make_policy(benign + malignant, None, 0.05).critical == tuple(malignant)
    assert make_policy(benign, ["NV"], 0.05).critical == ("nv",)
    assert make_policy(benign, ["none"], 0.05).critical == ()
    for critical, max_error, cause in [
        (None, 0.05, "--critical none"),
        (["x"], 0.05, "no such class"),
        (["nv"], 5, "0.05"),
    ]:
        with pytest.raises(UsageError, match=cause):
            make_policy(benign, critical, max_error)


def test_scarce_critical_classes_share_a_quantile_once_they_are_enough_together():
    labels = np.repeat([0, 1, 2], [10, 10, 37])
    probabilities = np.tile(np.linspace(0.1, 0.66, 57)[:, None], 3)
    floors = conformal.conformal_thresholds(probabilities, labels, np.array([True, True, False]))
    assert floors == pytest.approx([0.1, 0.1, 0.3])


def test_samples_on_disk_give_the_calibration_of_samples_in_memory(monkeypatch):
    probabilities, labels = balanced_model(600, 0)
    jitter = np.random.default_rng(0).dirichlet(np.ones(3), (600, 9))
    drawn = (0.9 * probabilities[:, None] + 0.1 * jitter).astype(np.float32)
    on_disk = samples.SampleFile(drawn.shape)
    for number, own in enumerate(drawn):
        on_disk[number] = own

    def fitted(stored):
        held = CalibrationOutputs({Method.TTA: stored}, labels, np.arange(600), {})
        return fit_calibration(held, ["a", "b", "c"], make_policy(["a", "b", "c"], ["a"]))

    expected = fitted(drawn)
    monkeypatch.setattr(samples, "_BLOCK_VALUES", 1000)
    assert fitted(on_disk) == expected
    assert expected.adaptive[Method.TTA].accepted > 100
