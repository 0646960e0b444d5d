import csv
import io
import json
import os
import subprocess
import sys

import pytest
from drawn import blob, write_set
from PIL import Image

FIELDS = {
    *("raw_probabilities", "photographs_sha256"),
    *("path", "label", "confidence", "probabilities", "entropy", "variance", "bhattacharyya", "mutual_information"),
    *(
        "ood",
        "ood_scores",
        "prediction_set",
        "verdict",
        "reasons",
        "samples",
        "method",
        "model",
        "backend",
        "calibration",
        "risk",
        "seed",
        "bundle_sha256",
        "image_sha256",
    ),
}


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(blob("mel", 1001)).save("=a\x1b[31m.png")
    (tmp_path / "b.jpg").write_text("not a picture")
    Image.fromarray(blob("nv", 1001)).save("c.png")
    return "."


def test_the_whole_way_with_default_names(cli, small_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained = cli("train", small_data, "--recipe", "ge", "--arch", "test_resnet", "--size", 32, "--epochs", 1)
    exported = cli("export", "--method", "dropout", "--T", 3)
    answered = cli("infer", small_data / "nv" / "nv_0.png", "--T", 3, "--format", "jsonl")
    name = small_data.name
    assert (trained.out, exported.out) == (f"models/{name}\n", f"models/{name}-dropout\n")
    assert "nothing will be cleared" in exported.err
    result = json.loads(answered.out)
    assert (result["model"], result["calibration"], result["verdict"]) == (f"{name}-dropout", "measured", "refer")
    assert f"model {name}-dropout" in answered.err


def test_an_unreadable_image_costs_only_its_own_row(cli, bundle, images):
    finished = cli("infer", images, "gone.jpg", "--model", bundle.folder, "--T", 8, "--format", "jsonl")
    rows = [json.loads(line) for line in finished.out.splitlines()]
    assert finished.status == 1
    assert [set(row) for row in rows] == [FIELDS, {"path", "error"}, FIELDS, {"path", "error"}]
    alone = cli("infer", "c.png", "--model", bundle.folder, "--T", 8, "--format", "jsonl")
    assert (alone.status, json.loads(alone.out)) == (0, rows[2])


def test_file_names_stay_text(cli, bundle, images):
    rows = list(csv.DictReader(io.StringIO(cli("infer", images, "--model", bundle.folder, "--format", "csv").out)))
    assert [(row["path"][:3], row["label"], bool(row["error"])) for row in rows] == [
        ("'=a", "mel", False), ("b.j", "", True), ("c.p", "nv", False),
    ]  # fmt: skip
    table = cli("infer", images, "--model", bundle.folder).out
    assert "\x1b" not in table
    assert table.splitlines()[1].split()[:2] == ["=a\\x1b[31m.png", "mel"]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("infer c.png --T 0", 2, "T must be"),
        ("infer c.png --model gone", 2, "no such folder"),
        ("infer c.png --model .", 1, "not a bundle"),
        ("infer empty", 2, "no images"),
        ("export empty", 2, "not a run"),
        ("train gone", 2, "no such file"),
        ("train . --recipe x", 2, "choose from whole-frame"),
        ("train . --loss x", 2, "loss"),
        ("train . --out run", 1, "no labels"),
        ("evaluate . --json c.png", 2, "not a .json file"),
    ],
)
def test_a_wrong_call_gets_one_line(cli, images, tmp_path, arguments, status, cause):
    (tmp_path / "empty").mkdir()
    finished = cli(*arguments.split())
    assert (finished.status, finished.out, len(finished.err.splitlines())) == (status, "", 1)
    assert cause in finished.err


def test_inspect_shows_the_calibration(cli, bundle):
    shown = cli("inspect", bundle.folder, "--method", "tta", "--T", 5).out
    procedure = bundle.calibration("cpu")[0].by_method["tta"][4]
    for text in (
        "measured on 70 images",
        "tta at T=5",
        f"{procedure.conformal_thresholds[1]:.4f}",
        "0.9-1.0",
        "lesion",
    ):
        assert text in shown


def without(modules, *arguments, **environment):
    """Run the program in a process that cannot import these modules, nor open a socket."""
    program = f"""
import sys
sys.modules.update(dict.fromkeys({modules!r}))
sys.addaudithook(lambda event, _: event.startswith("socket.") and sys.exit("network use"))
from edge_uq.cli.main import main
main()
"""
    inherited = {name: value for name, value in os.environ.items() if name not in ("CI", "ORT_DISABLE_TELEMETRY")}
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, env=inherited | environment, capture_output=True, text=True)


def test_infer_needs_no_torch_or_scipy_and_leaves_no_trace(bundle, images, tmp_path):
    (home := tmp_path / "home").mkdir()
    heavy = ["torch", "scipy", "sklearn", "onnx"]
    finished = without(heavy, "infer", "c.png", "--model", bundle.folder, HOME=str(home), XDG_CACHE_HOME=str(home))
    assert finished.returncode == 0, finished.stderr
    assert not list(home.iterdir())


def test_a_missing_extra_is_one_line_with_its_mend(bundle, images):
    for module, extra, arguments in [
        ("scipy", "train", ["export"]),
        ("scipy", "calibrate", ["evaluate", "."]),
        ("onnxruntime", "cpu", ["infer", "c.png", "--model", bundle.folder]),
    ]:
        message = f"error: {module} is not installed; in the edge-uq folder, run: pip install '.[{extra}]'\n"
        assert without([module], *arguments).stderr == message


def test_calibrate_needs_no_torch(bundle, tmp_path):
    site = write_set(tmp_path / "site", {"mel": 15, "nv": 15}, 2000)
    program = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules));"
    program += "from edge_uq.cli.main import main; main()"
    arguments = ["calibrate", site, "--model", bundle.folder, "--out", tmp_path / "out", "--T", "2"]
    finished = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert finished.stdout.split() == [str(tmp_path / "out"), "False"], finished.stderr


def test_named_columns_are_remembered_from_train_to_export(cli, tmp_path):
    data = write_set(tmp_path / "data" / "photos", {"mel": 20, "nv": 30}).parent
    rows = [f"{path.stem};{path.parent.name}\n" for path in data.rglob("*.png")]
    (data / "labels.csv").write_text("".join(["Foto;Befund\n", *rows]))
    tiny = ["--arch", "test_efficientnet", "--no-pretrained", "--size", 32, "--epochs", 1, "--out", tmp_path / "run"]
    assert "--image-column" in cli("train", data, *tiny).err
    assert cli("train", data, *tiny, "--image-column", "Foto", "--label-column", "Befund").status == 0
    assert "calibration measured" in cli("export", tmp_path / "run", "--T", 2, "--out", tmp_path / "bundle").err


@pytest.mark.parametrize("command", ["train", "export", "calibrate", "infer", "evaluate", "inspect", "benchmark"])
def test_help_gives_an_example(cli, command):
    assert f"Example: edge-uq {command}" in cli(command, "--help").out


def test_frame_reaches_the_standalone_writer_as_height_and_width(cli, reference, monkeypatch, tmp_path):
    asked = {}
    monkeypatch.setattr("edge_uq.export.standalone.writer.write_standalone", lambda *_, **named: asked.update(named))
    export = ["export", reference.bundle.folder, "--out", tmp_path / "one.onnx"]
    assert (cli(*export, "--standalone", "--frame", "1080X1920").status, asked) == (0, {"frame": (1080, 1920)})
    assert "give --standalone too" in cli(*export, "--frame", "1080x1920").err
    for wrong in ("1080", "0x10", "", "1080x1920x3"):
        assert "--frame takes the height and then the width" in cli(*export, "--standalone", "--frame", wrong).err
