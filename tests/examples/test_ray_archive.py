"""The Ray example, run as its user would."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from drawn import write_set

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)


def test_ray_scores_an_archive_and_calls_nobody(bundle, predictor, tmp_path):
    pytest.importorskip("ray.data")
    archive = write_set(tmp_path / "archive", {"mel": 40, "nv": 40}, first_seed=3000)
    (archive / "broken.jpg").write_text("not a picture")
    # Without this file, Ray asks the clouds' metadata services where it is, even with its usage reports off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with socket.create_server(("127.0.0.1", 0)) as trap:
        proxy = f"http://127.0.0.1:{trap.getsockname()[1]}"
        local = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        local |= {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "localhost,127.0.0.1"}
        local |= {"HOME": str(tmp_path), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        script = EXAMPLES / "ray_archive.py"
        finished = run(
            sys.executable, script, archive, tmp_path / "out", "--model", bundle.folder, env=local, cwd=tmp_path
        )
        assert finished.returncode == 0, finished.stderr
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()
    rows = [json.loads(line) for file in (tmp_path / "out").iterdir() for line in file.read_text().splitlines()]
    assert [Path(row["path"]).name for row in rows if row["error"]] == ["broken.jpg"]
    found = {row["path"]: (row["label"], row["verdict"]) for row in rows if not row["error"]}
    assert len(rows) == 81
    assert found == {r.path: (r.label, r.verdict) for r in predictor.predict_many(archive.glob("*/*.png"))}
