"""Pinned buffers, one upload and one download for each run, and a CUDA graph for shapes that come again."""

import contextlib
import ctypes
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from edge_uq.arrays import Tensors
from edge_uq.backends.tensorrt.device import Gpu, call, cuda_runtime
from edge_uq.errors import BackendError

log = logging.getLogger(__name__)

# TensorRT wants its scratch memory on the GPU's texture alignment. cudaMalloc promises only half of that.
_ALIGNMENT = 512
_MAX_SHAPES = 16


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Job(Protocol):
    """The work between upload and download, for one set of input shapes."""

    outputs: dict[str, Spec]
    scratch_bytes: int

    def bind(self, addresses: dict[str, int], scratch: int) -> None:
        """Take the device addresses of every input and output, and of the scratch memory. They never change."""

    def launch(self, stream: int) -> None: ...


@dataclass
class _Prepared:
    job: Job
    staged: Tensors
    """Every input and output, as an array on the pinned memory."""
    input_bytes: int
    output_bytes: int
    runs: int = 0
    graph: Any = None


class CudaGraphRunner:
    """Runs jobs on a stream of its own. All shapes share one pinned block and one on the device, which only grow."""

    def __init__(self, gpu: Gpu, prepare: Callable[[dict[str, Spec]], Job]) -> None:
        self._cuda, self._gpu, self._prepare = cuda_runtime(), gpu, prepare
        self._stream = call(self._cuda.cudaStreamCreateWithFlags, self._cuda.cudaStreamNonBlocking)
        self._host = self._block = self._host_bytes = self._device_bytes = 0
        self._prepared: dict[tuple[Spec, ...], _Prepared] = {}

    @property
    def graphs(self) -> int:
        """How many sets of shapes are replayed as CUDA graphs."""
        return sum(prepared.graph is not None for prepared in self._prepared.values())

    @property
    def _device(self) -> int:
        return self._block + -self._block % _ALIGNMENT

    def run(self, feed: Tensors) -> Tensors:
        call(self._cuda.cudaSetDevice, self._gpu.number)  # Each thread has a current device of its own.
        specs = {name: Spec(array.shape, array.dtype) for name, array in feed.items()}
        key = tuple(specs.values())
        prepared = self._prepared.pop(key) if key in self._prepared else self._lay_out(specs)
        self._prepared[key] = prepared
        for name, array in feed.items():
            prepared.staged[name][...] = array
        # TensorRT finishes its own set-up in the first run, which therefore cannot be captured.
        if prepared.runs == 1:
            prepared.graph = self._capture(prepared)
        if prepared.graph is None:
            self._enqueue(prepared)
        else:
            call(self._cuda.cudaGraphLaunch, prepared.graph, self._stream)
        call(self._cuda.cudaStreamSynchronize, self._stream)
        prepared.runs += 1
        return {name: prepared.staged[name].copy() for name in prepared.job.outputs}

    def close(self) -> None:
        if self._stream is not None:
            self._release()
            call(self._cuda.cudaStreamDestroy, self._stream)
            self._stream = None

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # At the interpreter's end, CUDA may have gone first.
            self.close()

    def _lay_out(self, inputs: dict[str, Spec]) -> _Prepared:
        self._forget(keep=_MAX_SHAPES - 1)
        job = self._prepare(inputs)
        specs = inputs | job.outputs
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in specs.values()]
        starts = np.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes)]).tolist()
        self._reserve(starts[-1], starts[-1] + job.scratch_bytes)
        pinned = (ctypes.c_byte * self._host_bytes).from_address(self._host)
        offsets = dict(zip(specs, starts, strict=False))
        job.bind({name: self._device + offset for name, offset in offsets.items()}, self._device + starts[-1])
        staged: Tensors = {name: np.ndarray(*specs[name], memoryview(pinned), at) for name, at in offsets.items()}
        return _Prepared(job, staged, starts[len(inputs)], starts[-1] - starts[len(inputs)])

    def _reserve(self, host_bytes: int, device_bytes: int) -> None:
        if host_bytes <= self._host_bytes and device_bytes <= self._device_bytes:
            return
        host_bytes, device_bytes = max(host_bytes, self._host_bytes), max(device_bytes, self._device_bytes)
        self._release()
        self._host = int(call(self._cuda.cudaHostAlloc, host_bytes, self._cuda.cudaHostAllocDefault))
        self._block = int(call(self._cuda.cudaMalloc, device_bytes + _ALIGNMENT))
        self._host_bytes, self._device_bytes = host_bytes, device_bytes

    def _enqueue(self, prepared: _Prepared) -> None:
        copy, kind, split = self._cuda.cudaMemcpyAsync, self._cuda.cudaMemcpyKind, prepared.input_bytes
        call(copy, self._device, self._host, split, kind.cudaMemcpyHostToDevice, self._stream)
        prepared.job.launch(int(self._stream))
        host, device = self._host + split, self._device + split
        call(copy, host, device, prepared.output_bytes, kind.cudaMemcpyDeviceToHost, self._stream)

    def _capture(self, prepared: _Prepared) -> Any:
        """Return the CUDA graph, or None for work that cannot be captured; it is then enqueued for each run."""
        cuda, graph = self._cuda, None
        try:
            call(cuda.cudaStreamBeginCapture, self._stream, cuda.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)
            try:
                self._enqueue(prepared)
            finally:
                graph = call(cuda.cudaStreamEndCapture, self._stream)
            return call(cuda.cudaGraphInstantiate, graph, 0)
        except BackendError as error:
            log.debug("running without a CUDA graph: %s", error)
            return None
        finally:
            if graph is not None:
                call(cuda.cudaGraphDestroy, graph)

    def _forget(self, keep: int = 0) -> None:
        """Drop the shapes that have gone unused the longest."""
        while len(self._prepared) > keep:
            if (graph := self._prepared.pop(next(iter(self._prepared))).graph) is not None:
                call(self._cuda.cudaGraphExecDestroy, graph)

    def _release(self) -> None:
        call(self._cuda.cudaStreamSynchronize, self._stream)
        self._forget()  # Their graphs and bindings hold the old addresses.
        host, device = self._host, self._block
        self._host = self._block = self._host_bytes = self._device_bytes = 0
        for free, address in ((self._cuda.cudaFreeHost, host), (self._cuda.cudaFree, device)):
            if address:
                call(free, address)
