import shutil
from dataclasses import replace

import pytest
from drawn import write_set
from scipy import stats

from edge_uq import Predictor
from edge_uq.bundle.store import Bundle
from edge_uq.calibration.evaluation import gate, text
from edge_uq.calibration.evaluation.figures import evaluate
from edge_uq.calibration.evaluation.scoring import score
from edge_uq.data.fingerprints import fingerprint
from edge_uq.errors import DataError


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Of twelve images that are filed as melanomas, six are naevi."""
    folder = write_set(tmp_path_factory.mktemp("new"), {"mel": 6, "nv": 26}, 7000)
    for path in sorted((folder / "nv").iterdir())[:6]:
        path.rename(folder / "mel" / path.name)
    return folder


def having_met(predictor, paths, bundle_copy):
    """The same network, in a bundle that records these images as its training set."""
    other = Predictor(predictor.bundle, "cpu", warm_up=False)
    other.bundle = Bundle(bundle_copy, predictor.bundle.manifest)
    other.bundle = other.bundle.seal({"train": [fingerprint(path).hex() for path in paths]})
    return other


def test_the_cancers_that_only_one_bundle_clears_are_named(predictor, images):
    cautious = Predictor(predictor.bundle, "cpu", warm_up=False)
    calibration = predictor.decision_rule.calibration.model_copy(update={"new_camera": True})  # It refers everything.
    cautious.decision_rule = replace(predictor.decision_rule, calibration=calibration)
    missed = [
        f"mel/{path.name}" for path in sorted(images.glob("mel/nv*")) if predictor.predict(path).verdict == "accept"
    ]
    found = evaluate(score(predictor, images, against=cautious))
    assert [miss.name for miss in found.against.only_this_clears] == missed != []
    assert found.against.only_other_clears == ()
    assert found.against.difference["sensitivity"].value == pytest.approx(-len(missed) / 12)
    judged = {row[0]: row[-1] for row in text.tables(found)["against"].rows}
    assert [judged[name] for name in ("sensitivity", "cleared.mel", "specificity")] == ["worse", "worse", "better"]
    rules = ["difference.sensitivity:low>=-0.05", "difference.specificity:low>0"]
    requirements = [gate.parse_requirement(rule, predictor, against=cautious) for rule in rules]
    assert [outcome.passed for outcome in gate.check(requirements, found)] == [False, True]
    reverse = evaluate(score(cautious, images, against=predictor), resamples=20).against
    assert [miss.name for miss in reverse.only_other_clears] == missed


def test_the_interval_is_paired_but_agreeing_on_a_few_lesions_is_not_certainty(predictor, images):
    change = evaluate(score(predictor, images, against=predictor)).against.difference["sensitivity"]
    unseen = stats.binomtest(0, 12).proportion_ci(method="wilson").high
    assert (change.value, change.low, change.high) == pytest.approx((0, -unseen, unseen))


def test_lesions_that_the_other_bundle_has_met_are_left_out_or_declared(predictor, images, bundle_copy):
    other = having_met(predictor, sorted(images.glob("nv/*"))[:5], bundle_copy)
    scored = score(predictor, images, against=other)
    assert (len(scored.known.images), len(scored.rival.answers.images)) == (32, 27)
    assert "leaves out 5 images" in scored.notes[0]
    scored = score(predictor, images, against=other, split=["all"])
    assert len(scored.rival.answers.images) == 32
    assert "OVERLAP: the other bundle has met 5 train" in scored.notes[0]
    with pytest.raises(DataError, match="has met every one"):
        score(predictor, images, against=having_met(predictor, images.glob("*/*"), bundle_copy))


def test_a_cancer_that_only_the_other_bundle_knows_is_compared_too(predictor, reference, images, tmp_path):
    data = shutil.copytree(images, tmp_path / "set")
    (data / "BCC").mkdir()
    for path in data.glob("mel/nv*"):
        path.rename(data / "BCC" / path.name)
    cleared = sum(predictor.predict(path, method="single").verdict == "accept" for path in data.glob("BCC/*"))
    found = evaluate(score(predictor, data, method="single", against=reference), resamples=20)
    assert (found.images, found.against.images) == (26, 32)
    assert found.against.this["cleared.bcc"].value == cleared / 6 > 0
    assert found.unknown_cleared == cleared
    assert "This bundle lacks" in found.against.notes[0]
