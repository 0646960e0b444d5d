"""ONNX Runtime sessions that stay quiet and on the provider that was asked for."""

import os
from pathlib import Path
from typing import Any

from edge_uq.errors import BackendError, MissingExtraError

# ONNX Runtime reads this when it is imported. Without it, it stores a device id and sends telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"


def runtime() -> Any:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise MissingExtraError("onnxruntime", "cpu") from error
    # For a host that imported it before us.
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def open_session(graph: Path, provider: str, threads: int = 1, **provider_options: str) -> Any:
    ort = runtime()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Idle threads would otherwise spin between calls, on cores that other sessions and the host need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        session = ort.InferenceSession(str(graph), options, [(provider, provider_options)], enable_fallback=0)
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise BackendError(f"{graph}: ONNX Runtime cannot open it on {provider}: {error}") from error
    # Asked for a GPU that is not there, ONNX Runtime gives a working CPU session.
    if session.get_providers()[0] != provider:
        raise BackendError(f"{provider} did not start; check the GPU's driver, CUDA and cuDNN, or use --backend cpu")
    return session
