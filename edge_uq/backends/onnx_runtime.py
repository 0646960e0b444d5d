"""ONNX Runtime sessions that stay quiet and on the provider that was asked for."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from edge_uq.errors import BackendError, importing_backend

# ONNX Runtime reads this when it is imported. Without it, it stores a device id and sends telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"


def runtime() -> Any:
    with importing_backend("ONNX Runtime", "onnxruntime", "cpu"):
        import onnxruntime
    # For a host that imported it before us.
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def webgpu_devices() -> list[Any]:
    """Return what the WebGPU plugin offers, which is nothing until it is registered."""
    return [device for device in runtime().get_ep_devices() if device.ep_name == WEBGPU]


def takes_files_in_memory() -> bool:
    """Return whether `open_session` takes `contents`. ONNX Runtime 1.23, the last for Python 3.10, does not."""
    return hasattr(runtime().SessionOptions, "add_external_initializers_from_files_in_memory")


def open_session(
    graph: Path | bytes,
    provider: str,
    threads: int = 1,
    *,
    overflow_guard: bool = False,
    contents: dict[str, bytes] | None = None,
    **provider_options: str,
) -> Any:
    """Return a session. `overflow_guard` is for an INT8 graph whose weights take all eight bits.

    `contents` holds the graph's file and that of its weights, by name. Nothing is then read from the disk.
    """
    ort = runtime()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Its errors reach us as exceptions, and would be printed too.
    # Idle threads would otherwise spin between calls, on cores that other sessions and the host need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Without VNNI, which came with Ice Lake, an x86 core's sums of such weights overflow. This takes an exact kernel.
    if overflow_guard and "AVX512_ICL" not in np.show_config(mode="dicts")["SIMD Extensions"].get("found", ()):
        options.add_session_config_entry("session.x64quantprecision", "1")
    name = graph if isinstance(graph, Path) else "the graph"
    if contents and isinstance(graph, Path):
        files = list(contents.values())
        options.add_external_initializers_from_files_in_memory(list(contents), files, list(map(len, files)))
        graph = contents[graph.name]
    try:
        if provider == WEBGPU:  # A plugin is chosen by its device, and not by its name.
            options.add_provider_for_devices(webgpu_devices()[:1], provider_options)
            session = ort.InferenceSession(graph, options, enable_fallback=0)
        else:
            session = ort.InferenceSession(graph, options, [(provider, provider_options)], enable_fallback=0)
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise BackendError(f"{name}: ONNX Runtime cannot open it on {provider}: {error}") from error
    # Asked for a GPU that is not there, ONNX Runtime gives a working CPU session.
    if session.get_providers()[0] != provider:
        raise BackendError(f"{provider} did not start; check the GPU's driver and libraries, or use --backend cpu")
    return session
