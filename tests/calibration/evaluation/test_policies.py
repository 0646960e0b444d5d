"""The figures and the words under each policy, with labels that calibration has moved off the raw mean's."""

import html
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from drawn import blob, write_set
from PIL import Image
from sklearn.metrics import balanced_accuracy_score, confusion_matrix

from edge_uq import Predictor
from edge_uq.calibration.evaluation import summary, text
from edge_uq.calibration.evaluation.figures import evaluate
from edge_uq.calibration.evaluation.report import render_report
from edge_uq.calibration.evaluation.scoring import Options, score
from edge_uq.decision.thresholds import Policy, PromisedGroup


@pytest.fixture(scope="module")
def selective():
    return Predictor(Path(__file__).parents[2] / "released/format-3/bundle", "cpu", warm_up=False)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("new"), {"bkl": 5, "mel": 4, "nv": 8}, 6000)


def ruling_out(predictor, fit=None, **changes):
    calibration = predictor.decision_rule.calibration
    fitted = calibration.by_method["single"][0].model_copy(update={"accept_threshold": None} | (fit or {}))
    policy = Policy(critical=("mel",), sensitivity=0.88)
    changes = {"policy": policy, "calibrated_labels": True, "by_method": {"single": (fitted,)}} | changes
    changed = Predictor(predictor.bundle, "cpu", warm_up=False)
    changed.decision_rule = replace(predictor.decision_rule, calibration=calibration.model_copy(update=changes))
    return changed


def evaluated(predictor, images, **options):
    return evaluate(score(predictor, images, Options(method="single", **options)))


def test_labels_balanced_decisions_and_raw_means_each_have_their_own_figures(selective, images):
    # Naevi are so common that every label is `nv`. Taking their share out again leaves `mel` for every image.
    skewed = ruling_out(selective, {"slope": 0.01, "offsets": (0, 1, 3)}, class_counts=(9, 9, 999))
    found, paths = evaluated(skewed, images), sorted(images.glob("*/*"))
    truth, results = [path.parent.name for path in paths], list(skewed.predict_many(paths, method="single"))
    raw = np.array([list(result.raw_probabilities.values()) for result in results])
    raw_labels = np.array(skewed.classes)[raw.argmax(axis=1)]
    assert set(raw_labels) == {"bkl", "mel", "nv"}
    assert found.confusion == confusion_matrix(truth, ["nv"] * 17).tolist()
    expected = {"accuracy": 8 / 17, "balanced_accuracy": 1 / 3, "precision.nv": 8 / 17, "recall.mel": 0}
    expected["confidence_raw.nv"] = raw[:, 2].mean()
    assert {name: found.metrics[name].value for name in expected} == pytest.approx(expected)
    right = {name: sum(one.count * (one.accuracy or 0) for one in bins) for name, bins in found.reliability.items()}
    assert (right["raw"], right["calibrated"]) == pytest.approx(((raw_labels == truth).sum(), 8))
    assert found.referral_by_entropy_limit[-1].accuracy.value == pytest.approx((raw_labels == truth).mean())

    # With the classes' shares as the only skew, the balanced decisions are the raw ones again.
    common = ruling_out(selective, {"slope": 0.01, "offsets": (0, 0, np.log(100))}, class_counts=(9, 9, 999))
    figures = evaluated(common, images).metrics
    assert figures["accuracy"].value == 8 / 17
    assert figures["balanced_accuracy"].value == pytest.approx(balanced_accuracy_score(truth, raw_labels))


def test_the_summary_says_what_accept_means_and_what_is_promised(selective, images):
    ruled = evaluated(ruling_out(selective), images, against=selective)
    words, stored = (" ".join(summary.paragraphs(one)) for one in (ruled, evaluated(selective, images)))
    assert "must not be missed: Melanoma (mel)." in words
    assert "its label is only advice" in words
    assert "at most 12% of each critical class's lesions are cleared, with 90% confidence." in words
    assert "accepted labels" not in words
    assert "that label can be a critical class" in stored
    assert "of accepted labels are wrong, with 90% confidence for each and 80% for both together" in stored
    assert summary.alert(ruled) is None
    tables = text.tables(ruled)
    assert [row[0] for row in tables["true"].rows] == [
        "Benign keratosis (bkl)",
        "Melanoma (mel), critical",
        "Naevus (nv)",
    ]
    judged = {row[0]: row[-1] for row in tables["against"].rows}
    assert (judged["accepted"], judged["sensitivity"]) == ("-", "inconclusive")


def test_a_bundle_that_accepts_nothing_says_so_first(selective, images):
    scarce = (PromisedGroup(classes=("mel",), lesions=7, max_cleared=None),)
    scored = score(ruling_out(selective, {"risk_threshold": 0}, promised=scarce), images, Options(method="single"))
    page = render_report(evaluate(scored), scored)
    assert re.search(r"</h1>\s*<p[^>]*><b>This bundle accepts nothing[^<]*7 lesions of mel are too few", page)


def test_an_unfit_picture_has_its_reason_and_no_diagnosis(selective, tmp_path):
    folder = write_set(tmp_path, {"mel": 1, "nv": 1}, 6000)
    Image.fromarray(blob("nv", 1) // 12).save(folder / "nv" / "dark.png")
    scored = score(selective, folder, Options(method="single"))
    page = html.unescape(render_report(evaluate(scored), scored, thumbnails=True))
    captions = dict(re.findall(r"<figcaption><i>([^<]*png)</i>(.*?)</figcaption>", page))
    assert "too dark" in captions["nv/dark.png"]
    assert [word for word in ("risk", "label") if word in captions["nv/dark.png"]] == []
    assert "The model's label: Melanoma<br>Verdict: accept, as critical and not cleared" in captions["mel/mel_6000.png"]
