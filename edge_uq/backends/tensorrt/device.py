"""The CUDA runtime, with its status codes turned into errors."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from edge_uq.errors import BackendError, DeviceMemoryError, MissingExtraError


def cuda_runtime() -> Any:
    try:
        from cuda.bindings import runtime
    except ModuleNotFoundError as error:
        raise MissingExtraError("cuda-bindings", "tensorrt") from error
    return runtime


def call(function: Any, *arguments: Any) -> Any:
    """Return what a CUDA function gives besides its status: nothing, one value, or a list."""
    status, *values = function(*arguments)
    if status:
        cuda_runtime().cudaGetLastError()  # Or the next library to ask would take this error for its own.
        kind = DeviceMemoryError if status.name == "cudaErrorMemoryAllocation" else BackendError
        raise kind(f"CUDA's {function.__name__} failed: {status.name}")
    return values[0] if len(values) == 1 else values


@dataclass(frozen=True)
class Gpu:
    number: int
    name: str
    """With its compute capability."""
    memory: int

    @classmethod
    def current(cls) -> "Gpu":
        cuda = cuda_runtime()
        try:
            number = call(cuda.cudaGetDevice)
            facts = call(cuda.cudaGetDeviceProperties, number)
        except (BackendError, RuntimeError, OSError) as error:  # The last two: no driver library at all.
            mend = "check its driver"
            if "InsufficientDriver" in str(error):
                mend += " (one for CUDA 12 needs 'cuda-bindings<13')"
            raise BackendError(f"no usable NVIDIA GPU ({error}); {mend}, or use --backend cpu") from error
        name = facts.name.split(b"\0")[0].decode()
        return cls(number, f"{name} sm{facts.major}{facts.minor}", facts.totalGlobalMem)


def versions() -> Iterator[str]:
    """Yield the bindings' version and then, if there is a GPU, the driver's and the GPU's name."""
    cuda = cuda_runtime()
    from cuda import bindings

    yield f"cuda-bindings {bindings.__version__}"
    gpu, driver = Gpu.current(), call(cuda.cudaDriverGetVersion)
    yield f"driver for CUDA {driver // 1000}.{driver % 1000 // 10}"
    yield f"{gpu.name} with {gpu.memory / 2**30:.1f} GiB"
