"""Inside someone else's program: forks and containers."""

import math
import os
import subprocess
import sys

import pytest

from edge_uq.backends import cores

FORKING_HOST = """
import os, signal, sys, threading
import numpy as np
from PIL import Image
from edge_uq import Predictor, UsageError

bundle, image = sys.argv[1:]
large = np.array(Image.open(image).resize((1600, 1200)))
predictor = Predictor(bundle, threads=2)
expected = predictor.predict(large, T=2, channels="bgr")
begun = predictor.predict_many([image] * 200, T=2)
next(begun)
both_idle = threading.Barrier(2)
list(predictor.sampler.pool.map(lambda _: both_idle.wait(), range(2)))
if not (child := os.fork()):
    signal.alarm(40)
    for call in (predictor.predict, predictor.explain, lambda _: list(begun), lambda _: predictor.samples_within(5)):
        try:
            call(image)
        except UsageError as error:
            print("refused" if "fork" in str(error) else error)
    predictor.close()
    del predictor, begun
    with Predictor(bundle, threads=2) as own:
        print(own.predict(large, T=2, channels="bgr") == expected)
    sys.exit()
print(os.waitpid(child, 0)[1], len(list(begun)))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_refused_the_parents_predictor_opens_its_own_and_exits(bundle, data, tmp_path):
    command = [sys.executable, "-c", FORKING_HOST, bundle.folder, data / "nv" / "nv_0.png"]
    finished = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert finished.stdout.splitlines() == [*["refused"] * 4, "True", "0 199"], finished.stderr


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/pod/app", {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "400000 100000"}, 2),
        # Under version 1, a container sees its own group at the root, but under the host's name for it.
        (
            "3:cpu,cpuacct:/docker/1f\n2:cpuset:/",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        (None, {}, math.inf),
    ],
)
def test_the_cpu_quota_is_read_from_control_groups(tmp_path, groups, files, quota):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cores.cpu_quota(tmp_path) == quota


@pytest.mark.parametrize(("quota", "workers"), [(0.5, 1), (2.5, 3), (math.inf, 8)])
def test_workers_follow_the_quota_on_a_large_host(monkeypatch, quota, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(cores, "cpu_quota", lambda: quota)
    assert cores.usable_cores() == workers
