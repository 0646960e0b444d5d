from dataclasses import replace

import numpy as np
import pytest

from edge_uq import Method, Reason, Verdict
from edge_uq.decision.mahalanobis import Mahalanobis, TriangularWhitening
from edge_uq.decision.ood_scores import Distances
from edge_uq.decision.picture_check import PictureCheck
from edge_uq.decision.thresholds import Calibration, MethodCalibration, Policy
from edge_uq.decision.verdict import DecisionRule

UNIT = Mahalanobis(np.zeros(2), TriangularWhitening(np.eye(2, dtype=np.float32)), np.array([[1.0, 0.0]]))
PROCEDURE = MethodCalibration(
    slope=1,
    offsets=(0, -np.log(4), 0),
    conformal_thresholds=(0.1, 0.05, 0.3),
    accept_threshold=0.8,
    ood_thresholds={"entropy": 0.1},
    bins=(),
    ece=0,
    accepted=0,
    accepted_wrong=0,
)
CALIBRATION = Calibration(
    policy=Policy(critical=("mel",), max_error=0.05),
    class_counts=(50, 50, 50),
    calibrated_labels=False,
    distance_thresholds={"lesion": 1, "image": 1},
    by_method={Method.SINGLE: (PROCEDURE,)},
)


def judged(probabilities, features=(1, 0), statistics=(1, 0), calibration=CALIBRATION, **changes):
    calibration = calibration and calibration.model_copy(update=changes)
    decision_rule = DecisionRule(
        "model", "cpu", ("bkl", "mel", "nv"), calibration, calibration and Distances({"lesion": UNIT, "image": UNIT})
    )
    (distances,) = decision_rule.distance_scores(np.array([features]), np.array([statistics]))
    return decision_rule.result(Method.SINGLE, np.array([probabilities]), distances, np.array([-150, 0, 0, -5, 255]))


SURE = [0.02, 0.01, 0.97]


@pytest.mark.parametrize(
    ("result", "reasons"),
    [
        (judged(SURE), ()),
        (judged([0.15, 0.01, 0.84]), ()),
        (judged([0.01, 0.98, 0.01]), ()),
        (judged([0.01, 0.19, 0.80]), ("critical-class-possible",)),
        (judged([0.29, 0.01, 0.70]), ("uncertain",)),
        (judged(SURE, features=(0, 1)), ("unfamiliar-lesion",)),
        (judged(SURE, statistics=(3, 0)), ("unfamiliar-image",)),
        (judged(SURE, statistics=(np.nan, 0)), ("unfamiliar-image",)),
        (judged(SURE, ood_measure="entropy"), ("unfamiliar-spread",)),
        (judged(SURE, new_camera=True), ("new-camera",)),
        (judged(SURE, calibration=None), ("uncalibrated",)),
        (judged(SURE, by_method={}), ("uncalibrated",)),
        (
            judged(SURE, by_method={Method.SINGLE: (PROCEDURE.model_copy(update={"accept_threshold": None}),)}),
            ("uncertain",),
        ),
    ],
)
def test_each_condition_alone_stops_an_acceptance(result, reasons):
    assert result.reasons == reasons
    assert result.verdict == ("refer" if reasons else "accept")
    assert result.ood == any(reason.startswith("unfamiliar") for reason in reasons)


def test_a_stored_calibration_lowers_the_confidence_and_keeps_the_class():
    result = judged([0.0, 0.6, 0.4])
    assert (result.label, result.prediction_set) == ("mel", ("mel", "nv"))
    assert result.confidence == pytest.approx(0.15 / 0.55)
    assert (result.raw_probabilities["mel"], result.probabilities["mel"]) == (0.6, result.confidence)


def test_risk_is_the_calibrated_chance_of_a_critical_class_and_null_without_a_calibration():
    assert judged([0.0, 0.6, 0.4]).risk == pytest.approx(0.15 / 0.55)
    both = Policy(critical=("bkl", "mel"), max_error=0.05)
    assert judged([0.2, 0.4, 0.4], policy=both).risk == pytest.approx(0.3 / 0.7)
    assert judged(SURE, calibration=None).risk is None


@pytest.mark.parametrize(("threshold", "cleared"), [(0.003, True), (0.002, False), (0, False)])
def test_only_a_risk_under_its_threshold_is_cleared_and_a_critical_label_needs_none(threshold, cleared):
    promising = {Method.SINGLE: (PROCEDURE.model_copy(update={"risk_threshold": threshold}),)}
    # The risk is 0.0025 / 0.9925.
    assert judged(SURE, by_method=promising).reasons == (() if cleared else ("critical-class-possible",))
    assert judged([0.01, 0.98, 0.01], by_method=promising).verdict == "accept"


def ruling_out(probabilities, threshold=0.05, critical=("mel",)):
    fitted = PROCEDURE.model_copy(update={"risk_threshold": threshold, "accept_threshold": None, "offsets": (0, 0, 0)})
    changes = {"policy": Policy(critical=critical, sensitivity=0.95), "by_method": {Method.SINGLE: (fitted,)}}
    return judged(probabilities, calibrated_labels=True, **changes)


@pytest.mark.parametrize(
    ("result", "reasons"),
    [
        (ruling_out([0.48, 0.04, 0.48]), ()),
        (ruling_out([0.01, 0.06, 0.93]), ("critical-class-possible",)),
        (ruling_out([0.01, 0.98, 0.01]), ("critical-class-likely",)),
        (ruling_out([0.3, 0.4, 0.3], threshold=0.5), ("critical-class-likely",)),
        (ruling_out([0.3, 0.3, 0.4], critical=("bkl", "mel")), ("critical-class-likely",)),
        (ruling_out(SURE, threshold=0), ("critical-class-possible",)),
    ],
)
def test_ruling_out_accepts_a_low_risk_whatever_the_label_and_never_a_critical_class(result, reasons):
    assert (result.reasons, result.verdict) == (reasons, "refer" if reasons else "accept")


def test_a_new_calibration_takes_everything_from_one_distribution():
    result = judged([0.0, 0.6, 0.4], calibrated_labels=True)
    assert result.probabilities == pytest.approx({"bkl": 0, "mel": 0.15 / 0.55, "nv": 0.4 / 0.55}, abs=1e-9)
    assert (result.label, result.prediction_set) == ("nv", ("nv", "mel"))
    assert (result.confidence, result.risk) == (result.probabilities["nv"], result.probabilities["mel"])


@pytest.mark.parametrize(("prevalence", "odds"), [(None, 9), (0.01, 99 * 0.9)])
def test_balanced_probabilities_take_the_classes_shares_out(prevalence, odds):
    policy = CALIBRATION.policy.model_copy(update={"prevalence": prevalence})
    calibration = CALIBRATION.model_copy(
        update={"calibrated_labels": True, "class_counts": (9, 9, 89), "policy": policy}
    )
    result = replace(judged(SURE), probabilities={"bkl": 0, "mel": 0.5, "nv": 0.5})
    _, mel, nv = DecisionRule("", "", ("bkl", "mel", "nv"), calibration, None).balanced_probabilities(result)
    assert mel / nv == pytest.approx(odds)


def test_a_makers_rejects_and_the_spoilt_kinds_never_hide_each_other():
    check = PictureCheck(np.eye(3), np.full(3, -1.0), (Reason.HAZY, Reason.SMALL_LESION, Reason.UNSUITABLE))
    scores = check.scores(np.array([[2.0, 3, 9], [9, 3, 2]]))
    assert {name: score.tolist() for name, score in scores.items()} == {
        "check/hazy": [-np.inf, 8],
        "check/small-lesion": [2, -np.inf],
        "check/unsuitable-picture": [8, 1],
    }


def test_the_learnt_check_gives_its_leading_reason_unless_that_is_turned_off():
    check = PictureCheck(np.eye(2), np.array([-1.0, -1.0]), (Reason.HAZY, Reason.WRONG_COLOURS))

    def reasons(statistics, disabled=()):
        policy = CALIBRATION.policy.model_copy(update={"disabled_checks": disabled})
        calibration = CALIBRATION.model_copy(update={"policy": policy, "distance_thresholds": {}})
        stored = Distances.from_tensors(Distances({}, check).tensors())
        rule = DecisionRule("", "", ("bkl", "mel", "nv"), calibration, stored)
        (scores,) = rule.distance_scores(np.zeros((1, 2)), np.array([statistics]))
        result = rule.result(Method.SINGLE, np.array([SURE]), scores, np.array([255]))
        assert (list(result.ood_scores), result.verdict) == (
            ["entropy"],
            Verdict.RETAKE if result.reasons else "accept",
        )
        return result.reasons

    assert [reasons(one) for one in ([0.9, 0.9], [3, 2], [2, 3])] == [(), ("hazy",), ("wrong-colours",)]
    assert [reasons(one, (Reason.WRONG_COLOURS,)) for one in ([3, 2], [2, 3])] == [("hazy",), ()]
