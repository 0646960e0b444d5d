"""The fakes hold only names that the real bindings have, so the code that passes against them uses no others."""

import enum
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("cuda.bindings")

import fake_cuda
import fake_tensorrt

# The bindings import without TensorRT if libraries of its names define these.
STUB = "void getNvOnnxParserVersion(){} void getBuilderPluginRegistry(){} void getPluginRegistry(){}"
STUB += " void initLibNvInferPlugins(){}"
LOOK_UP = """
import functools, json, os, sys
sys.setdlopenflags(os.RTLD_LAZY)
import tensorrt_bindings as trt
missing = [n for n in sys.argv[1:] if functools.reduce(lambda o, a: getattr(o, a, None), n.split("."), trt) is None]
print(json.dumps([trt.__version__, missing]))
"""


def public_names(holder, prefix=""):
    members = holder.__members__ if isinstance(holder, enum.EnumMeta) else vars(holder)
    for name, value in members.items():
        foreign = holder is fake_tensorrt and getattr(value, "__module__", None) != fake_tensorrt.__name__
        if not (name.startswith("_") or foreign or name == "reset"):
            yield prefix + name
            if inspect.isclass(value):
                yield from public_names(value, f"{prefix}{name}.")


@pytest.mark.parametrize("major", [10, 11])
def test_every_tensorrt_name_is_in_the_real_bindings(major, tmp_path):
    if not os.environ.get("EDGE_UQ_TENSORRT_BINDINGS"):
        pytest.skip("needs TensorRT's bindings: set EDGE_UQ_TENSORRT_BINDINGS (see docs/development.md)")
    for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        compiler = ["cc", "-shared", "-xc", "-o", tmp_path / f"lib{library}.so.{major}", "-"]
        subprocess.run(compiler, input=STUB, text=True, check=True)
    names = list(public_names(fake_tensorrt))
    assert {"IExecutionContext.execute_async_v3", "ILogger.Severity.ERROR", "nptype"} < set(names)
    paths = {"LD_LIBRARY_PATH": tmp_path, "PYTHONPATH": Path(os.environ["EDGE_UQ_TENSORRT_BINDINGS"]) / str(major)}
    printed = subprocess.check_output([sys.executable, "-c", LOOK_UP, *names, "Builder.absent"], env=os.environ | paths)
    version, missing = json.loads(printed)
    assert (version.split(".")[0], missing) == (str(major), ["Builder.absent"])


def test_every_cuda_function_has_the_real_ones_parameters():
    functions = [name for name, value in vars(fake_cuda.FakeCuda).items() if name[:4] == "cuda" and callable(value)]
    assert "cudaMemcpyAsync" in functions
    for name in (name for name in functions if not inspect.isclass(getattr(fake_cuda.real, name))):
        ours, real = (inspect.signature(getattr(one, name)) for one in (fake_cuda.FakeCuda(), fake_cuda.real))
        assert list(ours.parameters) == list(real.parameters), name
