import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from drawn import blob
from PIL import Image

from edge_uq import Predictor, UsageError
from edge_uq.calibration.evaluation import robustness
from edge_uq.calibration.evaluation.corruptions import CORRUPTIONS, shrunk
from edge_uq.calibration.evaluation.figures import evaluate
from edge_uq.calibration.evaluation.report import render_report
from edge_uq.calibration.evaluation.scoring import Options, score
from edge_uq.data.datasets import read_labelled
from edge_uq.data.grouping import group_images
from edge_uq.decision.thresholds import Policy

BUNDLE = Path(__file__).parents[2] / "released/format-3/bundle"


def drawn(name, frame, strength, seed=0):
    corruption = CORRUPTIONS[name]
    return corruption.draw(frame, corruption.strengths[strength - 1], np.random.default_rng(seed))


def small(frame):
    return np.asarray(frame.resize((64, 64), Image.Resampling.BILINEAR), float)


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_a_change_grows_with_its_strength_is_seeded_and_leaves_its_frame_alone(name):
    # A smooth blob has no detail to lose.
    texture = np.random.default_rng(0).integers(0, 20, (48, 64, 1), np.uint8).repeat(4, 0).repeat(4, 1)
    frame = Image.fromarray(blob("mel", 1, size=256)[32:-32].clip(20) - texture)
    before = frame.copy()
    changed = [drawn(name, frame, strength) for strength in (1, 2, 3)]
    gaps = [np.abs(small(one) - small(frame)).mean() for one in changed]
    assert 0 < gaps[0] < gaps[1] < gaps[2]
    assert frame.tobytes() == before.tobytes()
    assert drawn(name, frame, 3).tobytes() == changed[2].tobytes()
    assert {(one.mode, one.format) for one in changed} == {("RGB", None)}
    for size in ((1, 1), (3, 200), (200, 3)):
        assert min(drawn(name, frame.resize(size), 3).size) >= 1


@pytest.mark.parametrize("name", ["defocus", "motion", "noise", "low-resolution", "pixelated", "round-field", "ruler"])
def test_a_strength_means_the_same_in_a_larger_frame(name):
    frames = [Image.fromarray(blob("mel", 1, size=size)) for size in (256, 640)]
    first, second = (np.abs(small(drawn(name, frame, 3)) - small(frame)).mean() for frame in frames)
    assert second == pytest.approx(first, rel=0.2)


def test_some_changes_by_hand():
    frame = Image.new("RGB", (8, 6), (200, 100, 50))
    expected = {"grey": (124,) * 3, "swapped": (50, 100, 200), "warm": (240, 100, 40), "posterised": (224, 96, 32)}
    assert {name: drawn(name, frame, 3).getpixel((4, 3)) for name in expected} == expected
    assert drawn("far-away", frame.resize((120, 90)), 3).size == (160, 90)
    assert [shrunk(frame.resize(size), 60).size for size in ((400, 300), (40, 30))] == [(80, 60), (40, 30)]


@pytest.fixture(scope="module")
def tiny():
    return Predictor(BUNDLE, "cpu", warm_up=False)


@pytest.fixture(scope="module")
def folder(misfiled_set):
    return misfiled_set({"mel": 3, "nv": 8}, 6000, misfiled=2)


def test_the_rows_are_the_runtimes_own_answers_to_changed_pixels(tiny, folder):
    images = group_images(read_labelled(folder))
    rows = {row.name: row.metrics for row in robustness.measure(tiny, images, ["swapped"], method="single")}
    assert list(rows) == ["none", "swapped-1", "swapped-2", "swapped-3"]
    critical = np.array([image.example.label == "mel" for image in images])
    for name, order in (("none", [0, 1, 2]), ("swapped-1", [0, 2, 1]), ("swapped-3", [2, 1, 0])):
        pixels = [np.asarray(Image.open(image.example.path))[..., order] for image in images]
        results = list(tiny.predict_many(pixels, method="single"))
        cleared = np.array([result.verdict == "accept" and result.label != "mel" for result in results])
        missed = cleared[critical].mean()
        expected = {"critical_cleared": missed, "cleared.mel": missed, "sensitivity": 1 - missed}
        expected["specificity"] = cleared[~critical].mean()
        expected["flagged"] = np.mean([result.ood or result.verdict == "retake" for result in results])
        assert {figure: one.value for figure, one in rows[name].items()} == pytest.approx(expected)
    assert rows["none"]["critical_cleared"].value > rows["swapped-3"]["critical_cleared"].value


def test_only_the_harmless_images_are_capped_and_a_row_does_not_depend_on_the_others(tiny, folder, monkeypatch):
    monkeypatch.setattr(robustness, "MAX_HARMLESS", 4)
    images, options = group_images(read_labelled(folder)), {"method": "single"}
    alone, together = (robustness.measure(tiny, images, names, **options) for names in (["noise"], ["ruler", "noise"]))
    assert alone[-3:] == together[-3:]
    assert [alone[0].metrics[name].n for name in ("critical_cleared", "specificity", "flagged")] == [5, 4, 9]
    with pytest.raises(UsageError, match="no change is called fog; choose from grey"):
        robustness.measure(tiny, images, ["fog"])


def test_a_bundle_without_critical_classes_shows_what_it_accepts(folder):
    predictor = Predictor(BUNDLE, "cpu", warm_up=False)
    calibration = predictor.decision_rule.calibration.model_copy(update={"policy": Policy(critical=(), max_error=0.05)})
    predictor.decision_rule = replace(predictor.decision_rule, calibration=calibration)
    scored = score(predictor, folder, Options(method="single"))
    rows = robustness.measure(predictor, scored.known.images, ["grey"], method="single")
    found = evaluate(scored, rows)
    assert rows[0].metrics["accepted_accuracy"] == found.metrics["accepted_accuracy"]
    assert '<th scope="col">right, of those' in render_report(found, scored)


def test_the_text_the_json_the_report_and_the_gate(cli, folder, tmp_path):
    rules = {
        "cleared.mel[corruption=*]<=0.1": False,
        "critical_cleared[corruption=*]<=1": True,
        "sensitivity[corruption=*]>=0.9": False,
        "critical_cleared[corruption=Swapped-3]<=0": True,
        "critical_cleared[corruption=swapped-3]:high<=0.1": False,
        "specificity[corruption=none]>0": True,
        "specificity[corruption=swapped]>0": False,
    }
    page, figures = tmp_path / "report.html", tmp_path / "figures.json"
    finished = cli(
        *("evaluate", folder, "--model", BUNDLE, "--method", "single", "--corruptions", "--report", page),
        *("--json", figures, *(part for rule in rules for part in ("--require", rule))),
    )
    found = json.loads(figures.read_text())
    assert (finished.status, [one["passed"] for one in found["gate"]]) == (1, list(rules.values()))
    assert len(found["corruptions"]) == 1 + 3 * len(CORRUPTIONS)
    worst = max(found["corruptions"][1:], key=lambda row: row["metrics"]["cleared.mel"]["value"])
    assert found["gate"][0]["found"].startswith(f"{worst['change']}-{worst['strength']}: ")
    for text in (finished.out, page.read_text()):
        assert [words in text for words in ("changed in 84 ways", "pixelated-3", "0 of 5: 0% (0% to")] == [True] * 3


@pytest.mark.parametrize(
    ("rule", "options", "cause"),
    [
        ("flagged[corruption=grey]>0", [], "needs --corruptions"),
        ("flagged[corruption=grey-4]>0", ["--corruptions"], "no such change"),
        ("npv[corruption=grey]>0", ["--corruptions"], "choose from critical_cleared"),
    ],
)
def test_a_mistyped_requirement_is_refused_before_any_work(cli, rule, options, cause):
    finished = cli("evaluate", "no-such-data", "--model", BUNDLE, "--require", rule, *options)
    assert (finished.status, cause in finished.err) == (2, True)
