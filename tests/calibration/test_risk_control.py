"""The two limits, by hand and by simulation of whole calibrations."""

import numpy as np
import pytest
from scipy import special, stats

from edge_uq import Method
from edge_uq.calibration import risk_control
from edge_uq.calibration.fitting import fit
from edge_uq.calibration.fitting.measurement import CalibrationOutputs
from edge_uq.calibration.fitting.method_fit import MethodFitter
from edge_uq.calibration.fitting.policy import make_policy
from edge_uq.calibration.fitting.promises import Promises
from edge_uq.calibration.fitting.screening import Screening
from edge_uq.decision import thresholds
from edge_uq.decision.verdict import AcceptRule

CLASSES = ["bcc", "mel", "nv"]
POLICY = make_policy(CLASSES, ["bcc", "mel"])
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
    risk = np.array([0.01, 0.02, 0.30, 0.05, 0.20, np.inf])
    assert risk_control.lowest_of_each(risk, np.array([7, 7, 3, 3, 5, 6])).tolist() == [0.01, 0.05, 0.2, np.inf]


def test_scarce_critical_classes_are_promised_together_or_not_at_all():
    classes = ["a", "b", "c", "nv"]

    def groups(counts, photographs=1):
        labels = np.repeat(np.arange(4), np.multiply(counts, photographs))
        found = risk_control.promised_groups(labels, np.arange(len(labels)) // photographs, classes, classes[:3], 0.95)
        return [("".join(group.classes), group.lesions, group.max_cleared) for group in found]

    assert groups([80, 30, 20, 5]) == [("a", 80, 1), ("bc", 50, 0)]
    assert groups([80, 45, 20, 5], photographs=3) == [("a", 80, 1), ("b", 45, 0), ("c", 20, None)]
    assert groups([80, 45, 0, 5])[-1] == ("c", 0, None)
    # The bound would let two of these 120 be cleared, and both could be of one class.
    assert groups([40, 40, 40, 5]) == [("abc", 120, 0)]
    # A class of which nothing is known cannot lean on the others.
    assert groups([40, 40, 0, 5]) == [("c", 0, None)]
    assert groups([10, 10, 0, 5]) == [("abc", 20, None)]


def test_a_hard_class_does_not_hide_in_a_pool_of_easy_ones():
    classes = ["akiec", "bcc", "mel", "scc", "nv"]
    labels = np.repeat(np.arange(5), [40, 40, 20, 40, 200])
    risk = np.where(labels == 4, 0.001, 0.9)
    risk[labels == 2] = np.linspace(0.01, 0.39, 20)
    probabilities = np.c_[np.tile(risk[:, None] / 4, 4), 1 - risk]
    promises = Promises(labels, np.arange(len(labels)), classes, make_policy(classes, classes[:4]))
    # The pool's bound alone gives 0.07, which clears three of the 20 melanomas.
    assert promises.risk_thresholds(probabilities)[0.95] == pytest.approx(0.01)


def test_a_higher_sensitivity_never_clears_more_by_pooling_a_hard_class_with_an_easy_one():
    # At 0.98, melanoma has its own threshold. At 0.99 it is pooled, and the pool may miss three lesions.
    classes = ["akiec", "bcc", "mel", "scc", "nv"]
    labels = np.repeat(np.arange(5), [200, 200, 120, 200, 600])
    logits = 8 * np.eye(5)[labels]
    logits[labels == 2, 4] = np.linspace(0, 16, 120)
    policy = make_policy(classes, classes[:4], max_error=0.2)
    fitter = MethodFitter(Promises(labels, np.arange(len(labels)), classes, policy))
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
    limits = np.array(fitted.conformal_thresholds), fitted.risk_threshold, fitted.accept_threshold
    return AcceptRule(policy.is_critical(CLASSES), *limits, policy.rules_out).apply(rescaled, {})


def error_rate(decisions, truth):
    return (decisions.labels != truth)[decisions.accepted].sum() / max(decisions.accepted.sum(), 1)


def assert_broken_in_at_most_a_tenth(broken):
    assert stats.binomtest(sum(broken), len(broken), 0.1, "greater").pvalue > 0.05


@pytest.mark.parametrize("photographs", [1, 3])
def test_the_sensitivity_holds_in_nine_calibrations_of_ten_whatever_the_prevalence(photographs):
    rng, cleared_naevi, missed = np.random.default_rng(photographs), [], {1: [], 3: []}
    fields = {1: clinic(rng, 20_000, photographs), 3: clinic(rng, 8_000, photographs, [0.3, 0.36, 0.34])}
    for _ in range(200):
        probabilities, labels, lesions = clinic(rng, 1000, photographs)
        fitted = MethodFitter(Promises(labels, lesions, CLASSES, POLICY)).fit(probabilities, {}, {})
        for times, (probabilities, labels, _) in fields.items():
            cleared = decided(fitted, probabilities).accepted
            by_any_photograph = [cleared[labels == label].reshape(-1, photographs).any(axis=1) for label in (0, 1)]
            missed[times].append(max(lesions.mean() for lesions in by_any_photograph))
        cleared_naevi.append(cleared[labels == 2].mean())
    for shares in missed.values():
        assert_broken_in_at_most_a_tenth([share > 0.05 for share in shares])
    # The limit is what binds, and it is not kept by clearing nothing.
    assert np.mean(missed[1]) > 0.02
    assert np.mean(cleared_naevi) > 0.3


@pytest.mark.parametrize("photographs", [1, 3])
@pytest.mark.parametrize("critical", [["none"], ["bcc", "mel"]])
def test_the_error_limit_holds_in_nine_calibrations_of_ten(photographs, critical):
    rng, errors = np.random.default_rng(photographs), []
    policy = make_policy(CLASSES, critical, max_error=0.05 if critical == ["none"] else 0.02, sensitivity=0.8)
    field, truth, _ = clinic(rng, 15_000)
    for _ in range(200):
        probabilities, labels, lesions = clinic(rng, 1000, photographs)
        fitted = MethodFitter(Promises(labels, lesions, CLASSES, policy)).fit(probabilities, {}, {})
        errors.append(error_rate(decided(fitted, field, policy), truth))
    assert_broken_in_at_most_a_tenth([error > policy.max_error for error in errors])
    assert np.median(errors) > 0.4 * policy.max_error


def test_the_error_limit_holds_where_each_patients_first_file_is_of_the_easiest_class():
    rng, errors, policy = np.random.default_rng(0), [], make_policy(CLASSES, ["none"])
    field, truth, _ = clinic(rng, 15_000, prevalence=[0.3, 0.3, 0.4])
    for _ in range(100):
        probabilities, labels, _ = clinic(rng, 1500, prevalence=[0.3, 0.3, 0.4])
        by_folder, patients = np.argsort(labels, kind="stable"), np.arange(1500) // 4
        fitter = MethodFitter(Promises(labels[by_folder], patients[by_folder], CLASSES, policy))
        errors.append(error_rate(decided(fitter.fit(probabilities[by_folder], {}, {}), field, policy), truth))
    assert_broken_in_at_most_a_tenth([error > 0.05 for error in errors])
    assert np.median(errors) > 0.015


def test_a_prevalence_makes_the_risk_true_for_a_clinic_with_few_cancers_and_keeps_the_promise():
    rng = np.random.default_rng(0)
    (probabilities, labels, lesions), (field, truth, _) = (
        clinic(rng, count, prevalence=shares)
        for count, shares in ((4000, [0.2, 0.2, 0.6]), (40_000, [0.015, 0.015, 0.97]))
    )
    plain, shifted = (
        decided(MethodFitter(Promises(labels, lesions, CLASSES, policy)).fit(probabilities, {}, {}), field)
        for policy in (POLICY, make_policy(CLASSES, ["bcc", "mel"], prevalence=0.03))
    )
    assert plain.risk.mean() > 0.1
    assert shifted.risk.mean() == pytest.approx(0.03, abs=0.005)
    assert (shifted.accepted == plain.accepted).mean() > 0.99
    assert shifted.accepted[truth == 1].mean() < 0.06


def patients(rng, count):
    """One to four lesions each, of any classes, that err alike; 32 noisy samples of each, and an OOD score."""
    patient = np.arange(count).repeat(rng.integers(1, 5, count))
    labels = rng.choice(3, len(patient), p=PREVALENCE)
    noise = 0.6 * rng.normal(size=(count, 3))[patient] + 0.8 * rng.normal(size=(len(patient), 3))
    logits = (np.diag([3.2, 1.9, 1.9])[labels] + noise)[:, None] + 0.4 * rng.normal(size=(len(patient), 32, 3))
    order = np.argsort(labels, kind="stable")
    samples, distances = special.softmax(3 * logits[order], axis=-1), {"lesion": np.linalg.norm(noise[order], axis=1)}
    return CalibrationOutputs({Method.TTA: samples}, labels[order], patient[order], distances)


@pytest.mark.parametrize("max_error", [None, 0.03])
def test_the_whole_procedure_keeps_its_promises_with_adaptive_sampling_screening_and_patients(max_error, monkeypatch):
    # Only the adaptive calibration is judged. Each smaller T would be fitted in the same way, at 32 times the cost.
    monkeypatch.setattr(fit, "nested_counts", lambda method, samples: range(32, 33))
    monkeypatch.setattr(fit, "at_last_checkpoint", lambda fitted, rule: fitted[-1])
    rng, policy = np.random.default_rng(0), make_policy(CLASSES, ["bcc", "mel"], max_error)
    broken, samples, cleared = [], [], []
    field = patients(rng, 4000)
    means = np.cumsum(field.samples[Method.TTA], axis=1) / np.arange(1, 33)[:, None]
    for _ in range(60):
        calibration = fit.fit_calibration(patients(rng, 400), CLASSES, policy)
        fitted, counts = calibration.adaptive[Method.TTA], calibration.stopping.counts(field.samples[Method.TTA])
        rescaled = thresholds.rescale(means[np.arange(len(counts)), counts - 1], fitted.slope, np.array(fitted.offsets))
        decisions = AcceptRule.of(calibration, fitted, CLASSES).apply(
            rescaled, Screening.of(calibration).reasons(field)
        )
        sent_home = decisions.accepted & (decisions.labels == 2)
        missed = max(sent_home[field.labels == label].mean() for label in (0, 1))
        broken.append((missed > 0.05, error_rate(decisions, field.labels) > (max_error or 1)))
        samples.append(counts.mean())
        cleared.append(sent_home[field.labels == 2].mean())
    for promise in zip(*broken, strict=True):
        assert_broken_in_at_most_a_tenth(promise)
    assert np.mean(cleared) > 0.3
    assert np.mean(samples) < (16 if max_error else 10)
