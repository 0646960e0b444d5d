import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from drawn import write_set
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from edge_uq.calibration.evaluation.figures import evaluate
from edge_uq.calibration.evaluation.scoring import score
from edge_uq.data.splits import Split

MARKUP = "<img src=x onerror=alert(1)> $\\frac$"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.sources, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def fresh(tmp_path):
    """New images, of which five nevi are filed as melanomas, and ten are of a class that the model lacks."""
    folder = write_set(tmp_path / "fresh", {"bkl": 10, "mel": 15, "nv": 25, "vasc": 10}, 4000)
    for path in sorted((folder / "nv").iterdir())[:5]:
        path.rename(folder / "mel" / f"{MARKUP}{path.name}")
    return folder


def test_the_figures_are_those_of_the_runtimes_own_answers(predictor, fresh):
    found = evaluate(score(predictor, fresh, T=8), resamples=50)
    results = {path: predictor.predict(path, T=8) for path in sorted(fresh.glob("*/*"))}
    known = [(path.parent.name, result) for path, result in results.items() if path.parent.name != "vasc"]
    expected = {
        "balanced_accuracy": balanced_accuracy_score([label for label, _ in known], [r.label for _, r in known]),
        "recall.mel": 15 / 20,
        "precision.nv": 20 / 25,
        "accepted": np.mean([result.verdict == "accept" for _, result in known]),
        "wrongly_accepted.mel": sum(label == "mel" != r.label and r.verdict == "accept" for label, r in known) / 20,
        "coverage.mel": sum(label == "mel" and "mel" in r.prediction_set for label, r in known) / 20,
        "ood.unknown": 1,
        "auroc.unknown.variance": roc_auc_score(
            [path.parent.name == "vasc" for path in results], [result.variance for result in results.values()]
        ),
    }
    assert {name: found.metrics[name].value for name in expected} == pytest.approx(expected)
    assert (found.images, found.overlap, found.confusion[1]) == (50, {}, [0, 15, 5])
    assert list(found.by_samples) == [1, 2, 4, 8]


def test_images_that_the_model_has_met_are_left_out_or_declared(predictor, run, data):
    default = score(predictor, data, method="single")
    assert {image.example.name for image in default.known.images} == set(run.record.split[Split.TEST])
    for left_out in ("448 of the model's train", "42 of the model's stopping", "70 of the model's calibration"):
        assert left_out in default.notes[0]
    everything = score(predictor, data, method="single", split=["all"])
    assert everything.overlap == {"train": 448, "stopping": 42, "calibration": 70}
    assert "OVERLAP" in everything.notes[0]
    assert (everything.similarity > 0.999999).sum() >= 448


def test_the_gate_and_the_report(cli, bundle, fresh, tmp_path):
    outside = write_set(tmp_path / MARKUP, {"nv": 5}, camera=(0.3, 1, 1))
    page, figures = tmp_path / "report.html", tmp_path / "figures.json"
    rules = ["recall.NV >= 0.9", "recall.mel>=0.8", "recall.nv:low>=0.9", "similarity_spearman<0", "ood.unknown>=1"]
    finished = cli(
        *("evaluate", fresh, "--model", bundle.folder, "--T", 4, "--ood", outside, "--report", page, "--json", figures),
        *(part for rule in rules for part in ("--require", rule)),
    )
    assert finished.status == 1
    assert [outcome["passed"] for outcome in json.loads(figures.read_text())["gate"]] == [
        True,
        False,
        False,
        False,
        True,
    ]
    assert "FAIL  recall.mel>=0.8" in finished.out
    parsed = Page(page.read_text())
    assert [source[:11] for source in parsed.sources] == ["data:image/"] * 18
    assert MARKUP in parsed.text
    assert parsed.text.index("Not met:") < parsed.text.index("Reliability")


def test_the_gate_passes_only_on_fresh_images(cli, bundle, run, data, fresh, tmp_path):
    for name in list(run.record.split[Split.TRAIN])[::20]:
        (tmp_path / "met" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(data / name, tmp_path / "met" / name)
    common = ("--model", bundle.folder, "--method", "single", "--require", "recall.nv>=0.9")
    assert cli("evaluate", fresh, *common, "--require", "ood.unknown>=1").status == 0
    met = cli("evaluate", tmp_path / "met", *common)
    assert (met.status, "OVERLAP" in met.out) == (1, True)


@pytest.mark.parametrize(("rule", "cause"), [("recall.cat>=0.8", "no such figure"), ("ece=0.05", "write it like")])
def test_a_mistyped_requirement_is_refused_before_any_work(cli, bundle, rule, cause):
    finished = cli("evaluate", "no-such-data", "--model", bundle.folder, "--require", rule)
    assert (finished.status, cause in finished.err) == (2, True)


def test_the_gate_fails_when_a_class_or_an_unreadable_image_is_left_out_of_its_figures(cli, bundle, fresh):
    command = ("evaluate", fresh, "--model", bundle.folder, "--method", "single", "--require", "recall.nv>=0.9")
    finished = cli(*command)
    assert (finished.status, "vasc left out" in finished.out) == (1, True)
    shutil.rmtree(fresh / "vasc")
    assert cli(*command).status == 0
    (fresh / "mel" / "cut.jpg").write_text("not a picture")
    finished = cli(*command)
    assert (finished.status, "1 cannot be read" in finished.out) == (1, True)
