"""ONNX Runtime's CUDA provider, with its inputs and outputs bound to memory on the GPU."""

import contextlib
import io
import logging
from pathlib import Path
from typing import Any

import numpy as np

from edge_uq.arrays import Tensors
from edge_uq.backends.gpu_batch import GpuBatchBackend
from edge_uq.backends.onnx_runtime import CUDA, open_session, runtime
from edge_uq.backends.protocol import OUTPUTS, Capacity
from edge_uq.bundle.manifest import Network
from edge_uq.errors import BackendError, DeviceMemoryError

log = logging.getLogger(__name__)

_MAX_VIEWS = 128
_MAX_BINDINGS = 16


class BoundSession:
    """A session that keeps one set of device buffers for each set of input shapes."""

    def __init__(self, session: Any, device: str) -> None:
        self.inputs = [value.name for value in session.get_inputs()]
        self._session, self._device = session, device
        self._value = runtime().OrtValue
        self._bindings: dict[tuple[Any, ...], tuple[Any, dict[str, Any]]] = {}

    def run(self, feed: Tensors) -> Tensors:
        shapes = tuple(array.shape for array in feed.values())
        try:
            binding, buffers = self._bindings.pop(shapes) if shapes in self._bindings else self._bind(feed)
            for name, array in feed.items():
                buffers[name].update_inplace(np.ascontiguousarray(array))
            self._session.run_with_iobinding(binding)
            outputs = {name: np.array(x) for name, x in zip(OUTPUTS, binding.copy_outputs_to_cpu(), strict=True)}
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            no_memory = any(words in str(error).lower() for words in ("failed to allocate", "out of memory"))
            raise (DeviceMemoryError if no_memory else BackendError)(f"ONNX Runtime failed: {error}") from error
        self._bindings[shapes] = binding, buffers
        if len(self._bindings) > _MAX_BINDINGS:
            del self._bindings[next(iter(self._bindings))]
        return outputs

    def close(self) -> None:
        self._bindings.clear()
        self._session = None

    def _bind(self, feed: Tensors) -> tuple[Any, dict[str, Any]]:
        binding, buffers = self._session.io_binding(), {}
        for name, array in feed.items():
            buffers[name] = self._value.ortvalue_from_shape_and_type(array.shape, array.dtype.type, self._device)
            binding.bind_ortvalue_input(name, buffers[name])
        for name in OUTPUTS:
            binding.bind_output(name, self._device)
        return binding, buffers


def open_cuda(folder: Path, network: Network) -> GpuBatchBackend:
    ort = runtime()
    if CUDA not in ort.get_available_providers():
        raise BackendError(
            "this ONNX Runtime has no CUDA provider; run `pip uninstall onnxruntime && pip install '.[gpu]'` "
            "in the edge-uq folder, or use --backend cpu"
        )
    with contextlib.redirect_stdout(io.StringIO()) as complaints:
        ort.preload_dlls()
    log.debug("%s", complaints.getvalue())
    # TF32 would make this a lower precision than the one that was calibrated. The default search for the fastest
    # convolution would run again for each new batch size.
    session = open_session(folder / network.sampler, CUDA, use_tf32="0", cudnn_conv_algo_search="HEURISTIC")
    return GpuBatchBackend(BoundSession(session, "cuda"), Capacity.on_gpu(network, _MAX_VIEWS))
