"""Each example, run as its user would."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from drawn import blob, centre_square, write_set

from edge_uq.export import write_standalone

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)


def test_the_viewer_draws_one_verdict_for_each_still_scene(bundle, tmp_path):
    noise = np.random.default_rng(0).integers(60, 240, (48, 48, 3), np.uint8)
    scenes = [blob("mel", 1001), blob("nv", 1001) // 8, noise]
    video = cv2.VideoWriter(tmp_path / "in.avi", cv2.VideoWriter.fourcc(*"FFV1"), 10, (192, 192))
    for scene in np.repeat(scenes, 10, axis=0):
        video.write(cv2.resize(scene[..., ::-1], (192, 192), interpolation=cv2.INTER_LANCZOS4))
    video.release()
    options = ["--model", bundle.folder, "--save", tmp_path / "out.avi", "--every-frame"]
    finished = run(sys.executable, EXAMPLES / "viewer.py", tmp_path / "in.avi", *options)
    assert [line.split()[:3] for line in finished.stdout.splitlines()] == [
        ["frame", "5:", "ACCEPT:"],
        ["frame", "25:", "REFER:"],
    ], finished.stderr
    drawn = cv2.VideoCapture(tmp_path / "out.avi")
    banners = np.array([drawn.read()[1][1, 100] for _ in range(30)])
    grey, green, red, amber = (90, 90, 90), (60, 140, 30), (40, 40, 190), (0, 120, 220)
    np.testing.assert_allclose(banners, [grey] * 5 + [green] * 5 + [red] * 10 + [grey] * 5 + [amber] * 5, atol=25)


def test_the_cpp_host_reproduces_the_golden_outputs_and_the_runtimes_verdicts(bundle, predictor, tmp_path):
    if not os.environ.get("EDGE_UQ_ONNXRUNTIME_CPP"):
        pytest.skip("needs ONNX Runtime for C++: set EDGE_UQ_ONNXRUNTIME_CPP (see docs/development.md)")
    prefix, host = Path(os.environ["EDGE_UQ_ONNXRUNTIME_CPP"]), tmp_path / "host"
    flags = [f"-I{prefix}/include/onnxruntime/core/session", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    built = run("c++", "-std=c++17", EXAMPLES / "cpp_host" / "host.cpp", "-o", host, *flags, "-lonnxruntime")
    assert built.returncode == 0, built.stderr
    model = write_standalone(bundle.folder, tmp_path / "model.onnx", T=8)
    squares = [centre_square(image, 32) for image in (blob("mel", 1001), blob("odd", 1), blob("nv", 1) // 8)]
    for number, square in enumerate(squares):
        square.tofile(tmp_path / f"{number}.rgb")
    finished = run(host, model, *sorted(tmp_path.glob("*.rgb")))
    assert "golden outputs reproduced" in finished.stderr
    expected = list(predictor.predict_many(squares, T=8))
    assert [result.verdict for result in expected] == ["accept", "refer", "retake"]
    for line, result in zip(finished.stdout.splitlines(), expected, strict=True):
        verdict, label, confidence, *reasons = line.split()
        assert (verdict, label, set(reasons)) == (result.verdict, result.label, set(result.reasons))
        assert float(confidence) == pytest.approx(result.confidence, abs=1e-3)

    changed = onnx.load(model)
    weights = max(
        (tensor for tensor in changed.graph.initializer if "network0" in tensor.name), key=lambda t: t.ByteSize()
    )
    weights.raw_data = bytes(len(weights.raw_data))
    onnx.save(changed, model)
    finished = run(host, model, tmp_path / "0.rgb")
    assert (finished.returncode, finished.stdout, "does not reproduce" in finished.stderr) == (1, "", True)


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
