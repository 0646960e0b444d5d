"""What `monitor` makes of each stored row, with the shipped model."""

import csv
import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from drawn import blob

from edge_uq import LiveStream
from edge_uq.bundle.store import Bundle
from edge_uq.cli.output.formats import Csv, JsonLines, Table
from edge_uq.monitoring.frames import Fault, frames_of
from edge_uq.monitoring.stored_results import Row, StoredResult, read_rows


@pytest.fixture(scope="module")
def results(reference):
    one = reference.predict(blob("mel", 1), method="single")
    return [replace(one, path=f"a,\n\udcff {number}.jpg", image_sha256=f"{number:064x}") for number in range(40)]


def written(writer, results):
    return (writer.header() + "".join(map(writer.row, results))).encode(errors="backslashreplace").decode()


def rows(*frames):
    """Each is a path and a picture, where `-` could not be read."""
    fields = dict(bundle_sha256="b", method="single", samples=1, backend="cpu", verdict="accept", reasons=[])  # noqa: C408
    fields |= {"label": "nv", "confidence": 1, "entropy": 0, "ood_scores": {}}
    return [
        Row(path or None, None if picture == "-" else StoredResult(image_sha256=picture, **fields))
        for path, picture in (frame.split(":") for frame in frames)
    ]


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ("1:a 2:a 3:a 4:a 5:b", "a repeated repeated b"),
        ("now:a now:b now:b now:b now:b", "a b repeated repeated"),
        (":a :b :a :b :a :b", "a b repeated repeated"),
        (":a :a :b :b", "a b"),
        ("1:a 2:- 1:a 2:- 3:b 1:a 2:- 3:b", "a unreadable b"),
        ("now:- now:a now:- now:-", "unreadable a unreadable unreadable"),
    ],
)
def test_a_frozen_camera_is_told_from_a_host_that_asks_again(stored, expected):
    frames = frames_of(rows(*stored.split()))
    assert [str(one) if isinstance(one, Fault) else one.image_sha256 for one in frames] == expected.split()


@pytest.mark.parametrize("fault", Fault)
@pytest.mark.parametrize("history", [0, 40])
def test_a_dead_camera_is_drift(cli, results, tmp_path, fault, history):
    writer, names = JsonLines(), [f"{number}.png" for number in range(60)]
    if fault is Fault.UNREADABLE:
        dead = "".join(writer.failure(name, "empty") for name in names)
    else:
        dead = written(writer, [replace(results[0], path=name) for name in names])
    (tmp_path / "rows").write_text(written(writer, results[:history]) + dead)
    finished = cli("monitor", tmp_path / "rows", "--last", 30, "--json")
    found = {one["name"]: one["field"] for one in json.loads(finished.out)["comparisons"] if one["drift"]}
    assert (finished.status, found) == (1, {f"{fault} frames": 1})


@pytest.mark.parametrize(
    ("level", "noise", "checks", "repeated"), [(0, 0, 30, 20), (128, 0, 30, 20), (0, 0, 5, 0), (8, 4, 30, 0)]
)
def test_a_streams_dead_camera_is_told_from_one_that_was_put_down(
    cli, reference, results, tmp_path, level, noise, checks, repeated
):
    """Every other frame is checked whole, and the rest have no hash. The first ten checks make a short pause."""
    rng, answers = np.random.default_rng(0), []
    with LiveStream(reference, hold=0, on_answer=answers.append) as stream:
        for number in range(2 * checks):
            stream.submit(rng.integers(level, level + noise + 1, (64, 64, 3), np.uint8), number / 4)
            stream.wait()
    (tmp_path / "rows").write_text(written(JsonLines(), results + [answer.result for answer in answers]))
    frames = frames_of(read_rows(tmp_path / "rows", reference.bundle))
    assert frames[len(results) :] == [Fault.REPEATED] * repeated
    report = json.loads(cli("monitor", tmp_path / "rows", "--json").out)
    assert [one["drift"] for one in report["comparisons"] if one["name"] == "repeated frames"] == [repeated > 0]


def resaved(text, separator, number=str):
    table = csv.writer(saved := io.StringIO(), delimiter=separator, quoting=csv.QUOTE_ALL)
    for place, cells in enumerate(csv.reader(io.StringIO(text))):
        table.writerow([cells[0], *map(number, cells[1:]), "two\nlines" if place else "Notes"])
    return saved.getvalue()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-16"),
        lambda text: f"Ward 3\n\n{text.upper()}".encode(),
        lambda text: text.replace("\n", "\n" + text.splitlines()[0] + "\n", 2).encode(),
        lambda text: resaved(text, ";", lambda cell: cell.replace(".", ",")).encode(),
        lambda text: resaved(text, "\t").encode("utf-8-sig"),
    ],
    ids=["utf-16", "title and capitals", "joined", "decimal commas", "tabs"],
)
def test_a_csv_that_was_saved_again_gives_the_same_results(reference, results, tmp_path, save):
    (tmp_path / "rows").write_bytes(save(written(Csv(reference.classes), results)))
    for row, result in zip(read_rows(tmp_path / "rows", reference.bundle), results, strict=True):
        scores = {name: result.ood_scores[name] for name in ("image", "lesion")}
        assert row.result == StoredResult.model_validate(result.as_json_dict() | {"ood_scores": scores})


@pytest.mark.parametrize("name", ["+ve", "a;=b", "tab\there"])
def test_a_class_name_comes_back_from_a_csv(reference, results, tmp_path, name):
    bundle = Bundle(reference.bundle.folder, reference.bundle.manifest.model_copy(update={"classes": (name, "nv")}))
    (tmp_path / "rows").write_text(written(Csv([name, "nv"]), [replace(results[0], label=name)]))
    assert [row.result.label for row in read_rows(tmp_path / "rows", bundle)] == [name]


def test_a_last_row_that_is_cut_short_is_named(cli, results, tmp_path):
    (tmp_path / "rows").write_text(written(JsonLines(), results)[:-50])
    finished = cli("monitor", tmp_path / "rows")
    assert "in 39 images" in finished.out and "line 40: the last row is cut short" in finished.err


@pytest.mark.parametrize("fault", ["long cell", "deep", "number", "binary", "table", "isic", "class", "name", "bundle"])
def test_what_cannot_be_read_never_has_the_status_of_drift(cli, reference, results, tmp_path, fault):
    file, model = tmp_path / "rows", reference.bundle.folder
    text, cause = {
        "long cell": (Csv(reference.classes).header() + "x" * 200_000 + "\n", "line 2"),
        "deep": ('{"a":' + "[" * 100_000 + "\n", "line 1"),
        "number": (written(JsonLines(), results) + "5\n", "line 41"),
        "binary": ("\0\x01\xff" * 99, "not results"),
        "table": (written(Table(["a"], reference.classes, {}), results), "--format jsonl or csv"),
        "isic": ("image,MEL,NV\na,0.5,0.5\n", "--format jsonl or csv"),
        "class": (written(JsonLines(), [replace(results[0], label="cat")]), "no class cat"),
        "name": ("", "too long"),
        "bundle": (written(JsonLines(), results), "damaged"),
    }[fault]
    file.write_text(text, encoding="utf-8")
    if fault == "name":
        file = tmp_path / ("n" * 300)
    if fault == "bundle":
        (model := shutil.copytree(model, tmp_path / "bundle")).joinpath("manifest.json").write_text("{")
    finished = cli("monitor", file, "--model", model)
    assert (finished.status, cause in finished.err) == (2, True)
