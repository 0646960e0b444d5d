"""Kills, full disks, closed pipes and Ctrl-C."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from drawn import write_set

from edge_uq import Predictor, storage
from edge_uq.training.runs import Run

resource = pytest.importorskip("resource")

PROGRAM = Path(sys.executable).with_name("edge-uq")
TINY = ["--arch", "test_efficientnet", "--no-pretrained", "--size", 32, "--epochs", 2]
watchers = []
sys.addaudithook(lambda event, arguments: watchers and watchers[0](event, arguments))


@contextlib.contextmanager
def kill_points(folder, copies):
    """Copies the folder before each change to it: all that a kill can leave, since no clean-up has run."""
    left = []

    def watch(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        changes = writes or event in ("os.rename", "os.remove", "os.mkdir", "shutil.rmtree")
        if changes and str(arguments[0]).startswith(str(folder)):
            watchers.clear()
            left.append(shutil.copytree(folder, copies / str(len(left))))
            begun = left[-1] / Path(arguments[0]).relative_to(folder)
            # A folder is opened for writing to make a file without a name, which a kill does not leave behind.
            if writes and begun.parent.exists() and not begun.is_dir():
                begun.write_bytes(b"half of it")
            watchers.append(watch)

    watchers.append(watch)
    try:
        yield left
    finally:
        watchers.clear()


@contextlib.contextmanager
def disk_full_at(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def commands(run, bundle, tmp_path):
    """Both replace the bundle in `work`."""
    shutil.copytree(bundle.folder, out := tmp_path / "work" / "bundle")
    site = write_set(tmp_path / "site", {"mel": 12, "nv": 12}, first_seed=7000)
    return {
        "export": ["export", run.folder, "--method", "single", "--out", out],
        "calibrate": ["calibrate", site, "--model", out, "--out", out, "--T", 2],
    }


@pytest.mark.parametrize("name", ["export", "calibrate"])
def test_a_kill_at_any_point_leaves_the_old_bundle_or_the_new(cli, commands, bundle, tmp_path, name):
    with kill_points(tmp_path / "work", tmp_path / "killed") as left:
        assert cli(*commands[name]).status == 0
    old, new = bundle.manifest.sha256, Predictor(tmp_path / "work" / "bundle").bundle.manifest.sha256
    assert {Predictor(folder / "bundle", warm_up=False).bundle.manifest.sha256 for folder in left} == {old, new}
    littered = next(folder for folder in left if list(folder.glob("*.partial")))
    with storage.only_writer(littered / "bundle"), storage.atomic_folder(littered / "bundle"):
        pass
    assert [path.name for path in littered.iterdir()] == ["bundle"]


def test_the_draft_of_a_running_command_is_left_alone(tmp_path):
    with storage.atomic_folder(tmp_path / "out") as running:
        with storage.atomic_folder(tmp_path / "out"):
            pass
        (running / "file").touch()
    assert (tmp_path / "out" / "file").exists()


@pytest.mark.parametrize("name", ["export", "calibrate"])
def test_a_full_disk_is_one_line_and_leaves_the_old_bundle(cli, commands, bundle, tmp_path, name):
    with disk_full_at(100_000):
        finished = cli(*commands[name])
    assert (finished.status, finished.err.splitlines()[-1].endswith("File too large")) == (1, True)
    assert [Predictor(folder).bundle.manifest for folder in (tmp_path / "work").iterdir()] == [bundle.manifest]


def test_training_resumes_from_a_kill_at_any_point_and_from_a_full_disk(cli, small_data, tmp_path):
    (work := tmp_path / "work").mkdir()
    with kill_points(work, tmp_path / "killed") as left:
        assert cli("train", small_data, *TINY, "--out", work / "run").status == 0
    with disk_full_at(100_000):
        finished = cli("train", small_data, *TINY, "--out", tmp_path / "full" / "run")
    assert (finished.status, finished.err.splitlines()[-1].endswith("File too large")) == (1, True)
    assert len(left) > 10
    for folder in (*left, tmp_path / "full"):
        assert cli("train", small_data, *TINY, "--out", folder / "run").status == 0
        assert Run.open(folder / "run").record.weights_sha256 == Run.open(work / "run").record.weights_sha256


def test_a_disk_that_fills_up_within_a_checkpoint_is_one_line(cli, small_data, tmp_path):
    with disk_full_at(1_000_000):
        finished = cli("train", small_data, *TINY, "--out", tmp_path / "run")
    assert (finished.status, finished.err.splitlines()[-1].endswith("File too large")) == (1, True)
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["run.json"]


@pytest.fixture
def job(bundle, tmp_path):
    images = write_set(tmp_path / "images", {"mel": 3, "nv": 3}, first_seed=7000)
    (images / "mel" / "broken.jpg").write_text("not a picture")
    shutil.copy(images / "nv" / "nv_7000.png", images / 'odd, "name";=1\n\udcff.png')
    return ["infer", images, "--model", bundle.folder]


@pytest.mark.parametrize(("name", "options"), [("out.csv", []), ("out.jsonl", []), ("out", ["--format", "isic"])])
def test_rows_cut_at_any_byte_resume_to_the_same_file(cli, job, tmp_path, name, options):
    command = [*job, *options, "--out", out := tmp_path / name]
    assert (cli(*command).status, cli(*command).status) == (1, 2)
    whole = out.read_bytes()
    for cut in [0, 3, *range(40, len(whole), len(whole) // 11), len(whole) - 1, len(whole)]:
        out.write_bytes(whole[:cut])
        assert cli(*command, "--resume").status == 1
        assert out.read_bytes() == whole


def test_a_full_disk_keeps_the_finished_rows(cli, job, tmp_path):
    command = [*job, "--out", out := tmp_path / "out.jsonl"]
    with disk_full_at(2700):
        assert "kept for --resume" in cli(*command).err
    assert "3 of 8 images have their rows already" in cli(*command, "--resume").err
    assert len([json.loads(line) for line in out.read_text().splitlines()]) == 8


@pytest.mark.parametrize(
    "other", [["--seed", 1], ["--T", 3], ["--method", "tta"], ["--format", "csv"], b"notes", b"a\nb\n"]
)
def test_a_file_from_other_settings_or_from_elsewhere_is_not_resumed(cli, job, tmp_path, other):
    command = [*job, "--out", out := tmp_path / "out.jsonl"]
    cli(*command)
    out.write_bytes(before := other if isinstance(other, bytes) else out.read_bytes()[:-20])
    assert cli(*command, "--resume", *([] if isinstance(other, bytes) else other)).status == 2
    assert out.read_bytes() == before


@pytest.mark.parametrize("ending", ["closed pipe", "ctrl-c"])
def test_a_closed_pipe_or_ctrl_c_gives_no_traceback(bundle, data, ending):
    command = [PROGRAM, "infer", data, "--model", bundle.folder, "--format", "jsonl", "--T", "100"]
    interruptible = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **interruptible
    ) as process:
        assert json.loads(process.stdout.readline())["label"] == "bkl"
        if ending == "ctrl-c":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.stderr.read().splitlines() == ["model tiny-both, method both, T=100, back end cpu"]
        assert process.wait() == (130 if ending == "ctrl-c" else 1)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("command", ["inspect", "infer"])
def test_a_full_standard_output_is_one_line(bundle, data, command):
    arguments = [bundle.folder] if command == "inspect" else [data / "nv" / "nv_0.png", "--model", bundle.folder]
    with Path("/dev/full").open("w") as full:
        finished = subprocess.run([PROGRAM, command, *arguments], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (
        finished.returncode,
        finished.stderr.count("standard output: No space left"),
        "Traceback" in finished.stderr,
    ) == (
        1,
        1,
        False,
    )
