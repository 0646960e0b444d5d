from dataclasses import replace

import numpy as np
import pytest

from edge_uq import Method, Reason, Verdict
from edge_uq.decision.lesions import lesion_result
from edge_uq.decision.mahalanobis import Mahalanobis
from edge_uq.decision.ood_scores import Distances
from edge_uq.decision.thresholds import Calibration, MethodCalibration, Policy
from edge_uq.decision.verdict import DecisionRule

UNIT = Mahalanobis(np.zeros(2), np.eye(2, dtype=np.float32), np.array([[1.0, 0.0]]))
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


def test_calibration_lowers_the_confidence_and_keeps_the_class():
    result = judged([0.0, 0.6, 0.4])
    assert (result.label, result.prediction_set) == ("mel", ("mel", "nv"))
    assert result.confidence == pytest.approx(0.15 / 0.55)
    assert result.probabilities["mel"] == 0.6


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


def test_a_lesion_is_accepted_only_if_every_usable_photograph_is():
    clear, other, doubtful = judged(SURE), judged([0.15, 0.02, 0.83]), judged([0.01, 0.19, 0.80])
    blurred, blurred_and_doubtful = (
        replace(one, verdict=Verdict.RETAKE, reasons=(Reason.BLURRED, *one.reasons)) for one in (clear, doubtful)
    )
    for photographs, verdict, reasons in [
        ([clear, other], "accept", ()),
        ([clear] * 9 + [doubtful], "refer", ("critical-class-possible",)),
        ([clear, judged([0.01, 0.98, 0.01])], "refer", ("photographs-disagree",)),
        ([clear, judged(SURE, statistics=(3, 0))], "refer", ("unfamiliar-image",)),
        ([clear, blurred], "accept", ()),
        ([blurred], "retake", ("blurred",)),
        ([clear, blurred_and_doubtful], "retake", ("blurred", "critical-class-possible")),
        ([doubtful, blurred_and_doubtful], "refer", ("critical-class-possible",)),
    ]:
        for order in (photographs, photographs[::-1]):
            result = lesion_result(order, ["mel"])
            assert (result.verdict, result.reasons) == (verdict, reasons)
    assert lesion_result([clear, other], ["mel"]).risk == other.risk > clear.risk
