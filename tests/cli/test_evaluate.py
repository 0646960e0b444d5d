import base64
import csv
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from drawn import write_set
from sklearn.metrics import balanced_accuracy_score, confusion_matrix, precision_score, recall_score, roc_auc_score

from edge_uq.calibration.evaluation.figures import evaluate
from edge_uq.calibration.evaluation.scoring import Options, score
from edge_uq.names import Split

MARKUP = "<img src=x onerror=alert(1)> $\\frac$"
RELEASED = Path(__file__).parents[1] / "released/format-2/bundle"
OUTPUT_OPTIONS = ("--report", "--json", "--errors", "--save-samples")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.sources, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def chart_texts(self):
        """The text of each chart. Parsing shows that the user's text has not broken it."""
        charts = [base64.b64decode(source.split(",")[1]) for source in self.sources if "svg" in source[:20]]
        return ["".join(ElementTree.fromstring(chart).itertext()) for chart in charts]


@pytest.fixture
def fresh(tmp_path):
    """New images, of which five nevi are filed as melanomas, and ten are of a class that the model lacks."""
    folder = write_set(tmp_path / "fresh", {"bkl": 10, "mel": 15, "nv": 25, "vasc": 10}, 4000)
    for path in sorted((folder / "nv").iterdir())[:5]:
        path.rename(folder / "mel" / f"{MARKUP}{path.name}")
    return folder


def test_the_figures_are_those_of_the_runtimes_own_answers(predictor, fresh):
    found = evaluate(score(predictor, fresh, Options(T=8)))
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
    default = score(predictor, data, Options(method="single"))
    assert {image.example.name for image in default.known.images} == set(run.record.split[Split.TEST])
    for left_out in ("448 of the model's train", "42 of the model's stopping", "70 of the model's calibration"):
        assert left_out in default.scope.notes[0]
    everything = score(predictor, data, Options(method="single", split=["all"], keep_samples=True))
    assert everything.scope.overlap == {"train": 448, "stopping": 42, "calibration": 70}
    assert "OVERLAP" in everything.scope.notes[0]
    assert (everything.similarity > 0.999999).sum() >= 448


def test_the_gate_and_the_report(cli, bundle, fresh, tmp_path):
    outside = write_set(tmp_path / MARKUP, {"nv": 5}, camera=(0.3, 1, 1))
    page, figures = tmp_path / "report.html", tmp_path / "figures.json"
    rules = ["recall.NV >= 0.9", "recall.mel>=0.8", "recall.nv:low>=0.9", "similarity_spearman<0", "ood.unknown>=1"]
    finished = cli(
        *("evaluate", fresh, "--model", bundle.folder, "--T", 4, "--ood", outside, "--report", page, "--json", figures),
        "--thumbnails",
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
    assert {source.split(";")[0] for source in parsed.sources} == {"data:image/svg+xml", "data:image/jpeg"}
    assert any(MARKUP[:24] in text for text in parsed.chart_texts())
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


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("recall.cat>=0.8", "no such figure"),
        ("ece=0.05", "write it like"),
        ("sensitivity[sex=female]>=0.9", "needs --by sex"),
        ("difference.sensitivity>=0", "needs --against"),
        ("npv[prevalence=0.07]>=0.9", "npv[prevalence=0.05]"),
        ("specificity[sensitivity=0.7]>=0.5", "0.88, 0.9, 0.95"),
    ],
)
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


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """A set with columns to group by. Eight naevi are filed as melanomas and three as keratoses, all in women."""
    folder = write_set(tmp_path_factory.mktemp("sets") / "Jane-Doe", {"mel": 64, "nv": 50}, 5000)
    rows = []
    for label in ("mel", "nv"):
        for number, path in enumerate(sorted((folder / label).iterdir())):
            filed = "mel" if label == "mel" or number < 8 else "bkl" if number < 11 else "nv"
            name = path.rename(path.with_name(f"=Patient-{path.name}")).name
            sex = "Female" if number < 16 else "male"
            rows.append([name, f"{label}-{number // 2 if 16 <= number < 24 else path.stem}", filed, sex, 20 + number])
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["image", "lesion_id", "dx", "sex", "age"], *rows])
    return folder


def answered(predictor, clinic):
    """Each row of the label file, with the runtime's own result for its image."""
    with (clinic / "labels.csv").open() as file:
        return [(row, predictor.predict(next(clinic.glob(f"*/{row['image']}")))) for row in csv.DictReader(file)]


def is_cleared(result):
    return result.verdict == "accept" and result.label != "mel"


def test_the_clinicians_figures_groups_and_errors_are_those_of_the_runtime(cli, bundle, predictor, clinic, tmp_path):
    figures, errors = tmp_path / "figures.json", tmp_path / "errors.csv"
    command = ("evaluate", clinic, "--model", bundle.folder, "--json", figures, "--errors", errors)
    finished = cli(*command, "--by", "sex", "--by", "age")
    assert finished.status == 0, finished.err
    found, pairs = json.loads(figures.read_text()), answered(predictor, clinic)
    critical, cleared = np.array([(row["dx"] == "mel", is_cleared(result)) for row, result in pairs]).T
    women = np.array([row["sex"] == "Female" for row, _ in pairs])
    assert 0 < (critical & cleared).sum() <= 8
    expected = {
        "sensitivity": recall_score(critical, ~cleared),
        "specificity": recall_score(~critical, cleared),
        "npv": precision_score(~critical, cleared),
        "risk_auc": roc_auc_score(critical, [result.risk for _, result in pairs]),
        "cleared.mel": cleared[critical].mean(),
        "samples": np.mean([result.samples for _, result in pairs]),
    }
    assert {name: found["metrics"][name]["value"] for name in expected} == pytest.approx(expected)
    assert list(found["clearance"].values()) == confusion_matrix(~critical, ~cleared).ravel().tolist()
    assert (found["images"], found["lesions"]) == (114, 106)
    by_sex = found["by_group"]["sex"]
    assert by_sex["Female"]["metrics"]["sensitivity"]["value"] == pytest.approx(1 - cleared[critical & women].mean())
    assert ["sensitivity" in group["too_small"] for group in by_sex.values()] == [True, False]
    ages = {band: group["images"] for band, group in found["by_group"]["age"].items()}
    assert ages == {"0-29": 20, "30-49": 40, "50-69": 40, "70+": 14}
    assert "Female (too small)" in finished.out

    with errors.open() as file:
        listed = [(Path(row["path"]).name, row["error"]) for row in csv.DictReader(file)]
    wrong = [(row, result) for row, result in pairs if result.verdict == "accept" and result.label != row["dx"]]
    wrong.sort(key=lambda pair: (pair[0]["dx"] != "mel", -pair[1].confidence))
    assert listed == [(r["image"], "critical-cleared" if r["dx"] == "mel" else "other-misnamed") for r, _ in wrong]
    assert listed[-1][1] == "other-misnamed"
    assert cli(*command, "--method", "single").status == 0, "an earlier list of errors may be replaced"


def test_keeping_the_samples_changes_no_figure(predictor, fresh):
    lean, full = (evaluate(score(predictor, fresh, Options(keep_samples=keep))) for keep in (False, True))
    assert {name: one.value for name, one in lean.metrics.items()} == pytest.approx(
        {name: one.value for name, one in full.metrics.items()}, abs=1e-4
    )
    assert (list(lean.by_method), list(full.by_method)) == (["both"], ["both", "dropout", "tta", "single"])


def test_groups_thresholds_and_prevalences_can_be_gated(cli, bundle, clinic, tmp_path):
    rules = {
        "sensitivity[sex=*]>=0.3": [False, True],  # The women's is higher too, but rests on 24 lesions.
        "sensitivity[Sex=female]:low>=0.3": [True],
        "sensitivity[sex=female]:high>=0.3": [False],
        "cleared.mel[sex=male]<=0": [True],
        "specificity[sensitivity=0.990]>0": [False],  # 20 melanomas cannot promise that, so nothing is cleared.
        "npv[prevalence=0.01]>=0.99": [True],
        "npv[prevalence=0.5]>=0.99": [False],
        "risk_ece<=0.5": [True],
    }
    command = ("evaluate", clinic, "--model", bundle.folder, "--by", "sex", "--json", figures := tmp_path / "f.json")
    assert cli(*command, *(part for rule in rules for part in ("--require", rule))).status == 1
    outcomes = json.loads(figures.read_text())["gate"]
    assert [outcome["passed"] for outcome in outcomes] == [passed for own in rules.values() for passed in own]
    assert "only 24 lesions" in outcomes[0]["found"]


def test_the_default_page_names_no_file_or_folder_and_shows_no_patient(cli, bundle, clinic, tmp_path):
    data = shutil.copytree(clinic, tmp_path / "Jane-Doe")
    write_set(data, {"John-Roe": 2})
    with (data / "labels.csv").open("a") as file:
        file.write("John-Roe_0,,John-Roe,,\nJohn-Roe_1,,John-Roe,,\n")
    (data / "labels.csv").write_text((data / "labels.csv").read_text().replace("Female", MARKUP))
    outside = write_set(tmp_path / "Mary-Major", {"nv": 3}, camera=(0.3, 1, 1))
    command = ("evaluate", data, "--model", bundle.folder, "--ood", outside, "--report", page := tmp_path / "page.html")
    finished = cli(*command, "--by", "sex", "--against", RELEASED, "--require", "ood.mary-major:low>=0.1")
    assert "john-roe left out" in finished.out
    parsed = Page(page.read_text())
    everything = " ".join([page.read_text(), *parsed.chart_texts()]).lower()
    assert [
        name for name in ("jane-doe", "john-roe", "mary-major", "patient-", "image/jpeg") if name in everything
    ] == []
    assert "Met: ood.set-1:low>=0.1" in parsed.text
    assert MARKUP in parsed.text
    assert "x" not in parsed.sources
    order = ["it cleared", "Cleared against critical", "Release gate", "ROC curve", "By sex", "Confusion matrix"]
    assert sorted(order, key=parsed.text.index) == order


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--by", "skin_tone"], "--by skin_tone: no image has"),
        (["--by", "collection"], "one labelled set"),
        (["--by", "image"], "114 different values"),
        (["--by", "sex", "--require", "npv[sex=woman]>0"], "choose from Female, male"),
        (["--thumbnails"], "give --report"),
        (["--errors", "labels.csv"], "not a list of errors"),
        (["--errors", "out", "--json", "out"], "named for two outputs"),
        *(([option, "labels.csv/out"], "labels.csv/out: cannot be") for option in OUTPUT_OPTIONS),
    ],
)
def test_a_wrong_call_is_refused_before_any_image_is_read(cli, bundle, clinic, monkeypatch, options, cause):
    monkeypatch.chdir(clinic)
    before = (clinic / "labels.csv").read_bytes()
    finished = cli("evaluate", ".", "--model", bundle.folder, *options)
    assert (finished.status, cause in finished.err, "Reading images" in finished.err) == (2, True, False), finished.err
    assert (clinic / "labels.csv").read_bytes() == before


def test_a_folder_of_sets_is_grouped_by_collection(predictor, tmp_path):
    for name, count in (("north", 2), ("south", 3)):
        folder = write_set(tmp_path / name, {"mel": count, "nv": count}, 1000 * count)
        rows = "".join(f"{path.name},{path.parent.name}\n" for path in folder.glob("*/*"))
        (folder / "labels.csv").write_text("image,dx\n" + rows)
    found = evaluate(score(predictor, tmp_path, Options(by=["collection"])))
    assert {name: group.images for name, group in found.by_group["collection"].items()} == {"north": 4, "south": 6}


def test_saved_samples_and_the_similarity_to_training_images_elsewhere(cli, bundle, data, fresh, tmp_path):
    outputs = ("--save-samples", tmp_path / "samples.npz", "--json", tmp_path / "figures.json")
    assert cli("evaluate", fresh, "--model", bundle.folder, "--T", 3, "--training-data", data, *outputs).status == 0
    with np.load(tmp_path / "samples.npz") as saved:
        assert (saved["known/both"].shape, saved["outside/unknown/single"].shape) == ((50, 3, 3), (10, 1, 3))
        assert (saved["known/both"].mean(axis=1).argmax(axis=1) == saved["labels"]).sum() == 45
    assert json.loads((tmp_path / "figures.json").read_text())["metrics"]["similarity_spearman"]["n"] == 50
