from dataclasses import replace

import numpy as np
import pytest
from drawn import write_set
from scipy import stats

from edge_uq import Predictor
from edge_uq.calibration.evaluation import clinical, gate, summary
from edge_uq.calibration.evaluation.figures import CLINICAL, evaluate
from edge_uq.calibration.evaluation.report import render_report
from edge_uq.calibration.evaluation.scoring import Options, score
from edge_uq.decision.thresholds import OperatingPoint, Policy

# Class, lesion, label, whether it was accepted, and risk.
ROWS = [
    ("mel", "a", "mel", True, 0.95),
    ("mel", "a", "nv", True, 0.15),
    ("mel", "b", "nv", False, 0.45),
    ("bcc", "c", "mel", True, 0.85),
    ("nv", "d", "nv", True, 0.05),
    ("nv", "e", "bkl", True, 0.15),
    ("nv", "f", "mel", True, 0.75),
    ("nv", "g", "nv", False, 0.25),
    ("nv", "h", "nv", True, 0.05),
]


def figures_of(rows):
    truth, lesion, label, accepted, risk = map(np.array, zip(*rows, strict=True))
    critical = ("mel", "bcc")
    arrays = (truth, lesion, truth == label, accepted, np.isin(label, critical), risk, np.zeros_like(accepted))
    return clinical.overall_figures(clinical.Answers(critical, *arrays))


def test_the_figures_by_hand():
    assert {name: estimate.value for name, estimate in figures_of(ROWS).items()} == pytest.approx(
        {
            "sensitivity": 3 / 4,
            "lesion_sensitivity": 2 / 3,
            "specificity": 3 / 5,
            "npv": 3 / 4,
            "cleared.mel": 1 / 3,
            "cleared.bcc": 0,
            "risk_auc": (5 + 2.5 + 4 + 5) / 20,
            "risk_ece": (0.1 + 0.7 + 0.25 + 0.55 + 0.75 + 0.15 + 0.05) / 9,
            "accepted": 7 / 9,
            "accepted_accuracy": 3 / 7,
            "accuracy": 4 / 9,
        }
    )


def test_a_perfect_ranking_of_a_few_lesions_is_not_certainty():
    found = figures_of([row for row in ROWS if row[4] != 0.15 and row[1] != "f"])["risk_auc"]
    assert (found.value, found.low) == pytest.approx((1, stats.binomtest(3, 3).proportion_ci(method="wilson").low))


def test_without_critical_images_there_is_no_sensitivity_or_npv():
    found = figures_of(ROWS[4:])
    assert [found[name].value for name in ("sensitivity", "lesion_sensitivity", "npv", "risk_auc")] == [None] * 4
    assert clinical.npv_by_prevalence(found["sensitivity"], found["specificity"]) == {}


def test_only_all_is_shown_as_100_percent():
    assert [summary.percent(share) for share in (0, 0.0001, 0.25, 0.9999, 1)] == [
        "0%",
        "0.1%",
        "25.0%",
        "99.9%",
        "100%",
    ]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("new"), {"bkl": 10, "mel": 5, "nv": 20}, 6000)


def with_calibration(predictor, calibration):
    changed = Predictor(predictor.bundle, "cpu", warm_up=False)
    changed.decision_rule = replace(predictor.decision_rule, calibration=calibration)
    return changed


def test_another_sensitivity_gives_what_a_bundle_with_its_thresholds_does(predictor, images):
    calibration, benign = predictor.decision_rule.calibration, [*images.glob("bkl/*"), *images.glob("nv/*")]

    def with_fit(**changes):
        fit = calibration.adaptive["both"].model_copy(update=changes)
        return with_calibration(predictor, calibration.model_copy(update={"adaptive": {"both": fit}}))

    risk = float(np.median([result.risk for result in predictor.predict_many(benign)]))
    stricter = with_fit(risk_threshold=risk, accept_threshold=0.5)
    expected = np.mean([result.verdict == "accept" for result in stricter.predict_many(benign)])
    point = OperatingPoint(sensitivity=0.97, risk_threshold=risk, accept_threshold=0.5)
    found = evaluate(score(with_fit(alternatives=(point,)), images, Options()))
    assert list(found.by_sensitivity) == ["0.88", "0.97"]
    assert 0 < found.by_sensitivity["0.97"]["specificity"].value == expected < found.metrics["specificity"].value
    assert found.by_sensitivity["0.88"]["specificity"] == found.metrics["specificity"]


@pytest.mark.parametrize("lacks", ["no calibration", "None of its classes is critical"])
def test_a_model_that_screens_for_nothing_has_no_clinical_figures(predictor, images, lacks):
    harmless = predictor.decision_rule.calibration.model_copy(update={"policy": Policy(critical=(), max_error=0.05)})
    changed = with_calibration(predictor, None if lacks == "no calibration" else harmless)
    found = evaluate(scored := score(changed, images, Options(method="single")))
    assert [found.metrics[name].value for name in CLINICAL] == [None] * 6
    assert not gate.check([gate.parse_requirement("npv>=0", changed)], found)[0].passed
    page = render_report(found, scored)
    assert (lacks in page, "ROC curve" in page) == (True, False)


def test_referring_every_image_meets_no_requirement_that_it_makes_perfect(predictor, images):
    calibration = predictor.decision_rule.calibration
    idle = with_calibration(predictor, calibration.model_copy(update={"new_camera": True}))
    rules = ["sensitivity>=0.1", "lesion_sensitivity:low>0", "cleared.mel<=0.9", "wrongly_accepted.mel<=0.9"]

    def outcomes(judged, rules, **changes):
        found = evaluate(score(judged, images, Options(against=predictor)))
        found = found.model_copy(update={"metrics": found.metrics | changes})
        return gate.check([gate.parse_requirement(rule, judged, against=predictor) for rule in rules], found)

    assert [outcome.passed for outcome in outcomes(predictor, rules)] == [True] * 4
    *refused, accuracy = outcomes(idle, [*rules, "difference.sensitivity>=0", "accuracy>=0.1"])
    assert [(one.passed, "no image is accepted" in one.found) for one in refused] == [(False, True)] * 5
    assert accuracy.passed
    # A bundle that accepts every image as a melanoma.
    alarmist = figures_of([(truth, lesion, "mel", True, risk) for truth, lesion, _, _, risk in ROWS])
    [outcome] = outcomes(predictor, ["sensitivity>=0.9"], **alarmist)
    assert (outcome.passed, "no harmless lesion is cleared" in outcome.found) == (False, True)
