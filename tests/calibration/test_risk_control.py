"""The two limits, by hand and by simulation of whole calibrations."""

import numpy as np
import pytest
from scipy import special, stats

from edge_uq.calibration import risk_control
from edge_uq.calibration.fitting.method_fit import MethodFitter
from edge_uq.calibration.fitting.policy import make_policy
from edge_uq.decision import thresholds
from edge_uq.decision.verdict import apply_accept_rule

CLASSES = ["bcc", "mel", "nv"]
POLICY = make_policy(CLASSES, ["bcc", "mel"], max_error=0.2)
PREVALENCE = np.array([0.1, 0.12, 0.78])


def test_the_errors_that_a_bound_allows_by_hand():
    # 0.95 ** 45 is the first power under 0.1. One error takes 77 lesions, and two take 105.
    assert risk_control.min_lesions(0.05) == 45
    counts = np.array([0, 44, 45, 76, 77, 104, 105])
    assert risk_control.allowed_errors(counts, 0.05).tolist() == [-1, -1, 0, 0, 1, 1, 2]
    assert risk_control.error_bound(2, 105) == pytest.approx(
        stats.binomtest(2, 105, alternative="less").proportion_ci(0.9).high
    )


def test_the_risk_threshold_counts_a_lesion_once_by_its_lowest_photograph():
    risk = np.array([0.01, 0.02, 0.30, 0.05, 0.20, np.inf, 0.001])
    lesions, members = np.array([7, 7, 3, 3, 5, 6, 9]), np.arange(7) < 6
    found = [risk_control.risk_threshold(risk, members, lesions, allowed) for allowed in (0, 1, 2, 3)]
    assert found == [0.01, 0.05, 0.2, 0.5]


def test_scarce_critical_classes_are_promised_together_or_not_at_all():
    classes = ["a", "b", "c", "nv"]

    def groups(counts, photographs=1):
        labels = np.repeat(np.arange(4), np.multiply(counts, photographs))
        policy = make_policy(classes, classes[:3])
        found = risk_control.promised_groups(labels, np.arange(len(labels)) // photographs, classes, policy)
        return [("".join(group.classes), group.lesions, group.max_cleared) for group in found]

    assert groups([80, 30, 20, 5]) == [("a", 80, 1), ("bc", 50, 0)]
    assert groups([80, 45, 20, 5], photographs=3) == [("a", 80, 1), ("b", 45, 0), ("c", 20, None)]
    assert groups([80, 45, 0, 5])[-1] == ("c", 0, None)


def test_a_higher_sensitivity_never_clears_more_by_pooling_a_hard_class_with_an_easy_one():
    # At 0.98, melanoma has its own threshold. At 0.99 it is pooled, and the pool may miss three lesions.
    classes = ["akiec", "bcc", "mel", "scc", "nv"]
    labels = np.repeat(np.arange(5), [200, 200, 120, 200, 600])
    logits = 8 * np.eye(5)[labels]
    logits[labels == 2, 4] = np.linspace(0, 16, 120)
    policy = make_policy(classes, classes[:4], max_error=0.2)
    fitter = MethodFitter(labels, np.arange(len(labels)), classes, policy)
    fitted = fitter.fit(special.softmax(logits, axis=1), {}, {})
    found = {point.sensitivity: point.risk_threshold for point in fitted.alternatives}
    assert 0 < found[0.99] <= found[0.98] < fitted.risk_threshold < found[0.9]


def test_the_sequence_of_tests_ends_at_its_first_failure():
    confidence = np.repeat([0.999, 0.9, 0.6], [100, 10, 200])

    def threshold(wrong):
        return risk_control.accept_threshold(confidence, ~np.isin(np.arange(310), wrong), 0.05)

    assert threshold([]) == 0.5
    # All 310 together would pass with five errors, but the 110 before them do not.
    assert 0.9 < threshold(range(100, 105)) < 0.91
    assert threshold(range(3)) is None
    assert risk_control.accept_threshold(confidence[:44], np.ones(44, bool), 0.05) is None
    assert risk_control.accept_threshold(confidence[:45], np.ones(45, bool), 0.05) == 0.5


def clinic(rng, lesions, photographs=1, prevalence=PREVALENCE):
    """An overconfident network. Melanomas look more like naevi than BCCs do, and a lesion's photographs err alike."""
    labels = rng.choice(3, lesions, p=prevalence).repeat(photographs)
    noise = 0.95 * rng.normal(size=(lesions, 3)).repeat(photographs, axis=0) + 0.31 * rng.normal(size=(len(labels), 3))
    logits = np.diag([3.2, 1.9, 1.9])[labels] + noise
    return special.softmax(3 * logits, axis=1), labels, np.arange(lesions).repeat(photographs)


def decided(fitted, probabilities, policy=POLICY):
    rescaled = thresholds.rescale(probabilities, fitted.slope, np.array(fitted.offsets))
    limits = np.array(fitted.conformal_thresholds), fitted.accept_threshold, fitted.risk_threshold
    return apply_accept_rule(rescaled, probabilities.argmax(axis=1), {}, policy.is_critical(CLASSES), *limits).accepted


def assert_broken_in_at_most_a_tenth(broken):
    assert stats.binomtest(sum(broken), len(broken), 0.1, "greater").pvalue > 0.05


@pytest.mark.parametrize("photographs", [1, 3])
def test_the_sensitivity_holds_in_nine_calibrations_of_ten_whatever_the_prevalence(photographs):
    rng, cleared_naevi, missed = np.random.default_rng(photographs), [], {1: [], 3: []}
    fields = {1: clinic(rng, 20_000, photographs), 3: clinic(rng, 8_000, photographs, [0.3, 0.36, 0.34])}
    for _ in range(200):
        probabilities, labels, lesions = clinic(rng, 1000, photographs)
        fitted = MethodFitter(labels, lesions, CLASSES, POLICY).fit(probabilities, {}, {})
        for times, (probabilities, labels, _) in fields.items():
            cleared = decided(fitted, probabilities) & (probabilities.argmax(axis=1) == 2)
            by_any_photograph = [cleared[labels == label].reshape(-1, photographs).any(axis=1) for label in (0, 1)]
            missed[times].append(max(lesions.mean() for lesions in by_any_photograph))
        cleared_naevi.append(cleared[labels == 2].mean())
    for shares in missed.values():
        assert_broken_in_at_most_a_tenth([share > 0.05 for share in shares])
    # The limit is what binds, and it is not kept by clearing nothing.
    assert np.mean(missed[1]) > 0.015
    assert np.mean(cleared_naevi) > 0.3


@pytest.mark.parametrize("photographs", [1, 3])
@pytest.mark.parametrize("critical", [["none"], ["bcc", "mel"]])
def test_the_error_limit_holds_in_nine_calibrations_of_ten(photographs, critical):
    rng, errors = np.random.default_rng(photographs), []
    policy = make_policy(CLASSES, critical, max_error=0.05 if critical == ["none"] else 0.02, sensitivity=0.8)
    field, truth, _ = clinic(rng, 15_000)
    for _ in range(200):
        probabilities, labels, lesions = clinic(rng, 1000, photographs)
        fitted = MethodFitter(labels, lesions, CLASSES, policy).fit(probabilities, {}, {})
        accepted = decided(fitted, field, policy)
        errors.append((field.argmax(axis=1) != truth)[accepted].sum() / max(accepted.sum(), 1))
    assert_broken_in_at_most_a_tenth([error > policy.max_error for error in errors])
    assert np.median(errors) > 0.4 * policy.max_error
