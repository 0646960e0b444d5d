"""Running a TensorRT plan."""

from typing import Any

import numpy as np

from edge_uq.arrays import Tensors
from edge_uq.backends.protocol import Capacity
from edge_uq.backends.tensorrt.builder import failure, logger
from edge_uq.backends.tensorrt.cuda_graphs import CudaGraphRunner, Spec
from edge_uq.backends.tensorrt.device import Gpu
from edge_uq.errors import BackendError


class LoadedPlan:
    def __init__(self, trt: Any, plan: bytes, gpu: Gpu) -> None:
        self._runtime = trt.Runtime(logger(trt))
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            raise failure("load the plan")
        names = [self._engine.get_tensor_name(number) for number in range(self._engine.num_io_tensors)]
        self.inputs = [name for name in names if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self._outputs = [name for name in names if name not in self.inputs]
        images, views, rows = (
            self._engine.get_tensor_profile_shape(name, 0)[2][0] if name in self.inputs else 1
            for name in ("squares", "affine", "view_of")
        )
        self.capacity = Capacity(images, views, rows)
        self._replayer = CudaGraphRunner(gpu, lambda specs: _Context(trt, self._engine, specs, self._outputs))

    def run(self, feed: Tensors) -> Tensors:
        return self._replayer.run(feed)

    def close(self) -> None:
        # In this order: an engine must outlive its contexts, and the runtime its engines.
        self._replayer.close()
        self._engine = None
        self._runtime = None


class _Context:
    """One for each set of shapes: a captured CUDA graph is void once its context changes. They share their scratch."""

    def __init__(self, trt: Any, engine: Any, inputs: dict[str, Spec], outputs: list[str]) -> None:
        self._context = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if self._context is None:
            raise failure("make an execution context")

        def dtype(name: str) -> np.dtype[Any]:
            return np.dtype(trt.nptype(engine.get_tensor_dtype(name)))

        for name, spec in inputs.items():
            if dtype(name) != spec.dtype:
                raise BackendError(f"the TensorRT engine takes {name} as {dtype(name)}, not {spec.dtype}")
            if not self._context.set_input_shape(name, spec.shape):
                raise failure(f"take {name} of shape {spec.shape}")
        self.outputs = {name: Spec(tuple(self._context.get_tensor_shape(name)), dtype(name)) for name in outputs}
        self.scratch_bytes: int = self._context.update_device_memory_size_for_shapes()

    def bind(self, addresses: dict[str, int], scratch: int) -> None:
        self._context.set_device_memory(scratch, self.scratch_bytes)
        for name, address in addresses.items():
            if not self._context.set_tensor_address(name, address):
                raise failure(f"take the address of {name}")

    def launch(self, stream: int) -> None:
        if not self._context.execute_async_v3(stream):
            raise failure("run the engine")
