import copy
import functools
import hashlib
import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from drawn import write_set
from hypothesis import settings

from edge_uq import Method, Predictor, Reason
from edge_uq.backends.protocol import Capacity
from edge_uq.backends.tensorrt import builder
from edge_uq.bundle import locations
from edge_uq.bundle.manifest import Precision
from edge_uq.cli.main import main
from edge_uq.data.datasets import read_labelled
from edge_uq.export import runs
from edge_uq.export.bundling.options import ExportOptions
from edge_uq.export.precision import agreement
from edge_uq.export.runs import export_runs
from edge_uq.training.pipeline import train
from edge_uq.training.recipes import FINETUNE

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("EDGE_UQ_DATA"):
        pytest.skip("needs real images: set EDGE_UQ_DATA (see docs/development.md)")
    return Path(os.environ["EDGE_UQ_DATA"]).resolve()


@pytest.fixture(scope="session")
def stopping_images(real_data):
    """The HAM10000 images of the shipped model's stopping split."""
    names = json.loads((locations.shipped("run") / "run.json").read_text())["split"]["stopping"]
    return [
        one
        for one in read_labelled(real_data / "dermoscopy" / "ham10000")
        if f"dermoscopy/ham10000/{one.name}" in names
    ]


@pytest.fixture(scope="session")
def tiny_recipe():
    """timm's smallest EfficientNet, whose dropout is functional like the real one's."""
    return FINETUNE.changed(arch="test_efficientnet", pretrained=False, size=32, epochs=8, learning_rate=5e-3)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("blobs"), {"bkl": 200, "mel": 200, "nv": 300})


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("few"), {"mel": 20, "nv": 30})


@pytest.fixture(scope="session")
def run(data, tiny_recipe, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("runs") / "tiny", tiny_recipe)


@pytest.fixture(scope="session")
def bundle(run, tmp_path_factory):
    """Its 20 calibration melanomas support a sensitivity of 0.88."""
    return export_runs(
        [run], ExportOptions(tmp_path_factory.mktemp("bundles") / "tiny-both", Method.BOTH, T=8, sensitivity=0.88)
    )


@pytest.fixture(scope="session")
def bundle_in(run, bundle, tmp_path_factory):
    """The tiny run in a precision. Its 70 held-out images are too few for the gate, whose limits are widened here."""

    @functools.cache
    def exported(precision):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(agreement, "min_images", lambda precision: 70)
            patch.setattr(agreement, "MAX_OOD_CHANGES", 0.1)
            return export_runs(
                [run],
                ExportOptions(
                    tmp_path_factory.mktemp("bundles") / precision,
                    T=8,
                    sensitivity=0.88,
                    precision=Precision(precision),
                ),
            )

    return lambda precision: bundle if precision == "fp32" else exported(precision)


@pytest.fixture(autouse=True, scope="session")
def trace_each_run_once():
    """Tracing is most of an export's time, and dozens of tests export the same few runs. Each gets a copy."""
    to_onnx, graphs = runs.to_onnx, {}

    def traced_once(masked):
        weights = hashlib.sha256(b"".join(value.numpy().tobytes() for value in masked.state_dict().values()))
        # The outputs' widths tell which stages are watched.
        widths = tuple(output.shape for output in masked(torch.zeros(2, *masked.input_spec.shape)))
        key = (weights.digest(), repr(masked), repr(masked.input_spec), masked.masks, widths)
        if key not in graphs:
            graphs[key] = to_onnx(masked)
        return copy.deepcopy(graphs[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs, "to_onnx", traced_once)
        yield


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    os.environ["EDGE_UQ_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def fake_gpu(monkeypatch, tmp_path):
    bindings = pytest.importorskip("cuda.bindings")
    import fake_cuda
    import fake_tensorrt

    fake_tensorrt.reset(fake_cuda.FakeCuda())
    fake_tensorrt.state.cache = tmp_path / "cache"
    monkeypatch.setattr(bindings, "runtime", fake_tensorrt.state.cuda)
    monkeypatch.setitem(sys.modules, "tensorrt", fake_tensorrt)
    monkeypatch.setenv("EDGE_UQ_CACHE", str(tmp_path / "cache"))
    return fake_tensorrt.state


@pytest.fixture
def build_plan():
    trt = pytest.importorskip("tensorrt_rtx")
    return lambda graph: builder.build_plan(trt, graph, Capacity(images=8, views=128, rows=129), 2**31)


@pytest.fixture
def bundle_copy(bundle, tmp_path):
    return shutil.copytree(bundle.folder, tmp_path / "copy")


@pytest.fixture(scope="session")
def predictor(bundle):
    return Predictor(bundle.folder, "cpu")


@pytest.fixture(scope="session")
def reference():
    return Predictor.reference("cpu")


@pytest.fixture(scope="session")
def reference_for_drawings(reference, tmp_path_factory):
    """The shipped model without its check of blur, which sends every drawn lesion back."""
    bundle = reference.bundle
    copy = bundle.copy_to(tmp_path_factory.mktemp("for-drawings"), "reference")
    for name in (None, *bundle.manifest.variants):
        calibration, distances = bundle.variant(name).calibration("cpu")
        policy = calibration.policy.model_copy(update={"disabled_checks": (Reason.BLURRED,)})
        lenient = calibration.model_copy(update={"policy": policy})
        copy = copy.with_variant(name, copy.variant(name).with_calibration("cpu", lenient, distances))
    return Predictor(copy.seal(bundle.seen()).folder, "cpu")


@dataclass
class Finished:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return Finished(ended.value.code, *capsys.readouterr())

    return call
