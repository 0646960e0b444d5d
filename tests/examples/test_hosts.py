"""The example hosts in other languages, each running a standalone file without any code of ours."""

import functools
import http.server
import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from drawn import blob
from PIL import ExifTags, Image

from edge_uq import Predictor
from edge_uq.export import write_standalone

EXAMPLES = Path(__file__).parents[2] / "examples"
SOFTWARE_WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
COUNT_DISPATCHES = """{
    window.dispatches = 0;
    const dispatch = GPUComputePassEncoder.prototype.dispatchWorkgroups;
    GPUComputePassEncoder.prototype.dispatchWorkgroups = function (...counts) {
        window.dispatches++;
        return dispatch.apply(this, counts);
    };
}"""
NODE_SCRIPT = """
import { readFileSync } from "node:fs";
import { openModel } from "./host.mjs";
const [model, ...frames] = process.argv.slice(2);
const judge = await openModel(readFileSync(model));
for (const frame of frames) {
  const [height, width] = frame.match(/\\d+/g).map(Number);
  console.log(JSON.stringify(await judge(readFileSync(frame), height, width)));
}
"""


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)


def folder_named_by(variable):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} (see docs/development.md)")
    return Path(os.environ[variable]).resolve()


@pytest.fixture(scope="module")
def model(reference_for_drawings, tmp_path_factory):
    return write_standalone(reference_for_drawings.bundle.folder, tmp_path_factory.mktemp("hosts") / "lesion.onnx", T=2)


@pytest.fixture(scope="module")
def fixed_model(reference_for_drawings, model):
    return write_standalone(reference_for_drawings.bundle.folder, model.with_name("fixed.onnx"), T=2, frame=(240, 365))


@pytest.fixture(scope="module")
def damaged_model(model):
    """It accepts what it should refer, and all its other outputs are right."""
    changed = onnx.load(model)
    (last,) = (node for node in changed.graph.node if node.output == ["verdict"])
    last.input[0] = "zero"
    changed.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(1, np.float32), "zero"))
    onnx.save(changed, path := model.with_name("damaged.onnx"))
    return path


@pytest.fixture(scope="module")
def frames():
    lesion = np.asarray(Image.open(EXAMPLES / "images" / "drawn-pale-tan.jpg").resize((300, 240)))
    return [np.pad(lesion, ((0, 0), (40, 25), (0, 0))), blob("odd", 1, 200), lesion[::3, ::3] // 8]


def assert_as_the_runtime(answers, results):
    assert len({result.verdict for result in results}) > 1
    for (verdict, label, confidence, reasons), result in zip(answers, results, strict=True):
        assert (verdict, label, set(reasons)) == (result.verdict, result.label, set(result.reasons))
        assert float(confidence) == pytest.approx(result.confidence, abs=0.03)


def test_the_cpp_host_reads_image_files_and_gives_the_runtimes_answers(
    reference_for_drawings, model, fixed_model, damaged_model, frames, tmp_path
):
    prefix, host = folder_named_by("EDGE_UQ_ONNXRUNTIME_CPP"), tmp_path / "host"
    headers = ("include", "include/onnxruntime/core/session", "include/glib-2.0", "lib/glib-2.0/include")
    flags = [*(f"-I{prefix / folder}" for folder in headers), f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    flags += [f"-l{name}" for name in ("onnxruntime", "vips-cpp", "vips", "gobject-2.0", "glib-2.0")]
    built = run("c++", "-std=c++17", EXAMPLES / "cpp_host" / "host.cpp", "-o", host, *flags)
    assert built.returncode == 0, built.stderr

    files = [tmp_path / name for name in ("0.png", "1.png", "2.png", "turned.jpg", "compressed.jpg", "clear.png")]
    pictures, sideways = [Image.fromarray(frame) for frame in frames], Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    for picture, file in zip(pictures, files, strict=False):
        picture.save(file)
    pictures[0].transpose(Image.Transpose.ROTATE_90).save(files[3], quality=95, exif=sideways)
    pictures[0].save(files[4], quality=5)
    Image.fromarray(np.dstack([frames[0], 255 * frames[0].any(axis=2).astype(np.uint8)])).save(files[5])
    finished, results = run(host, model, *files), list(reference_for_drawings.predict_many(files, T=2))
    assert (finished.returncode, finished.stderr) == (0, "self-test passed\n")
    assert_as_the_runtime([(*words[:3], words[3:]) for words in map(str.split, finished.stdout.splitlines())], results)
    assert results[4].verdict == "retake"

    finished = run(host, fixed_model, files[0], files[1])
    assert (finished.returncode, len(finished.stdout.splitlines())) == (1, 1)
    assert finished.stderr.startswith(f"self-test passed\nerror: {files[1]}: Got invalid dimensions")

    files[3].write_bytes(files[3].read_bytes()[:-2000])
    for arguments, cause in [((model, files[3]), "turned.jpg: "), ((damaged_model, files[0]), "`verdict` is out of")]:
        finished = run(host, *arguments)
        assert (finished.returncode, finished.stdout, cause in finished.stderr) == (1, "", True), finished.stderr


def test_onnxruntime_web_gives_the_runtimes_answers(reference_for_drawings, model, damaged_model, frames, tmp_path):
    (tmp_path / "node_modules").symlink_to(folder_named_by("EDGE_UQ_NODE_MODULES"))
    shutil.copy(EXAMPLES / "web_host" / "host.mjs", tmp_path)
    (tmp_path / "main.mjs").write_text(NODE_SCRIPT)
    names = ["{}x{}.rgb".format(*frame.shape) for frame in frames]
    for frame, name in zip(frames, names, strict=True):
        frame.tofile(tmp_path / name)
    # The baseline compiler alone: optimising all of the WebAssembly takes longer than these few frames do.
    node = ["node", "--liftoff-only", "main.mjs"]
    finished = run(*node, model, *names, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr[-2000:]
    answers = [json.loads(line) for line in finished.stdout.splitlines()]
    assert {answer["bundle"] for answer in answers} == {reference_for_drawings.bundle.sha256}
    found = [[answer[name] for name in ("verdict", "label", "confidence", "reasons")] for answer in answers]
    assert_as_the_runtime(found, list(reference_for_drawings.predict_many(frames, T=2)))

    finished = run(*node, damaged_model, *names, cwd=tmp_path)
    assert (finished.returncode, finished.stdout, "`verdict` is out of bounds" in finished.stderr) == (1, "", True)


@pytest.fixture(scope="module")
def example_page(tmp_path_factory):
    """The example's page in Chromium, served from this machine."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    site = shutil.copytree(EXAMPLES / "web_host", tmp_path_factory.mktemp("web") / "site")
    (site / "node_modules").symlink_to(folder_named_by("EDGE_UQ_NODE_MODULES"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, playwright.sync_playwright() as driver:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        arguments = ["--disable-background-networking", "--js-flags=--liftoff-only", *SOFTWARE_WEBGPU]
        page = driver.chromium.launch(executable_path=program, args=arguments).new_page()
        page.set_default_timeout(240_000)
        page.add_init_script(COUNT_DISPATCHES)
        yield page, f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def answers_in_the_browser(example_page, engine, model, frames, folder):
    """Return the page's line for each frame, and how often it gave the GPU work."""
    page, address = example_page
    page.goto(address)
    page.get_by_label("Engine").select_option(engine)
    page.get_by_label("Model").set_input_files(model)
    lines = page.get_by_role("listitem")
    assert lines.first.inner_text() == "self-test passed"
    files = [folder / f"{number}.png" for number in range(len(frames))]
    for frame, file in zip(frames, files, strict=True):
        Image.fromarray(frame).save(file)
    page.get_by_label("Pictures").set_input_files(files)
    lines.nth(len(files)).wait_for()
    return lines.all_inner_texts()[1:], page.evaluate("dispatches")


def parsed(lines):
    return [(*words[1:4], words[4:]) for words in map(str.split, lines)]


def test_a_browser_runs_the_shipped_models_fixed_file_on_webassembly(
    example_page, reference_for_drawings, fixed_model, frames, tmp_path
):
    fitting = [frames[0], frames[0] // 12]
    lines, dispatches = answers_in_the_browser(example_page, "wasm", fixed_model, [*fitting, frames[1]], tmp_path)
    assert (lines.pop(), dispatches) == ("error: 2.png: the frame is 200x200, and this file takes only 240x365", 0)
    in_float = Predictor(reference_for_drawings.bundle.for_backend("webgpu"), "cpu")
    assert_as_the_runtime(parsed(lines), list(in_float.predict_many(fitting, T=2)))


def test_a_browser_runs_a_tiny_network_on_webgpu(example_page, bundle, tmp_path):
    frames = [np.pad(blob(name, 5, 48), ((0, 0), (9, 3), (0, 0))) for name in ("nv", "mel")]
    frames.append(frames[0] // 12)
    model = write_standalone(bundle.folder, tmp_path / "tiny.onnx", T=2, frame=(48, 60))
    lines, dispatches = answers_in_the_browser(example_page, "webgpu", model, frames, tmp_path)
    assert dispatches > 100
    assert_as_the_runtime(parsed(lines), list(Predictor(bundle.folder, "cpu").predict_many(frames, T=2)))
