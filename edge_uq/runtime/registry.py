"""The table of back ends, and choosing one for a bundle. A GPU's modules are imported only when it is opened."""

import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from edge_uq.backends.cpu import CpuBackend
from edge_uq.backends.onnx_runtime import CUDA, runtime
from edge_uq.backends.thread_pool import ThreadPool
from edge_uq.bundle.manifest import Precision
from edge_uq.bundle.store import Bundle
from edge_uq.errors import BackendError, MissingExtraError, UsageError
from edge_uq.runtime import self_test
from edge_uq.runtime.sampler import Sampler
from edge_uq.schema import StrEnum

log = logging.getLogger(__name__)


class BackendName(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"
    TENSORRT = "tensorrt"
    WEBGPU = "webgpu"


class Engine(StrEnum):
    ONNX = "onnx"
    TENSORRT = "tensorrt"


@dataclass(frozen=True)
class BackendEntry:
    is_installed: Callable[[], bool]
    """Whether its library is here. Whether it works shows only when it is opened."""
    load: Callable[[], object]
    """Imports its library, and raises an error that names what is missing."""
    open: Callable[[Bundle, ThreadPool | None], Sampler]
    """Returns a sampler that has passed the self-test, from the variant of a bundle that suits it."""
    versions: Callable[[], Iterator[str]]
    """Yields the versions of its libraries and the name of its device, for as long as those load."""
    extra: str
    on_gpu: bool
    """A GPU computes an FP16 graph in float16, which a CPU does not."""
    engine: Engine = Engine.ONNX
    has_hardware: Callable[[], bool] = lambda: True
    """False where it could at best be imitated in software. `auto` then passes over it without a word."""


def open_cpu_unchecked(bundle: Bundle, pool: ThreadPool | None = None) -> Sampler:
    """Return a sampler without the self-test, for recording the golden outputs."""
    pool, batched = pool or ThreadPool(), bundle.manifest.precision is Precision.INT8
    return Sampler(
        bundle,
        "cpu",
        [CpuBackend(bundle, network, pool, batched) for network in bundle.manifest.networks],
        pool=pool,
    )


def _open_cpu(bundle: Bundle, pool: ThreadPool | None) -> Sampler:
    return self_test.checked(bundle, open_cpu_unchecked(bundle, pool))


def _open_cuda(bundle: Bundle, _: ThreadPool | None) -> Sampler:
    from edge_uq.backends.cuda import open_cuda

    with bundle.on_disk(*bundle.manifest.gpu_files) as folder:
        backends = [open_cuda(folder, network) for network in bundle.manifest.networks]
    return self_test.checked(bundle, Sampler(bundle, "cuda", backends))


def _load_webgpu() -> None:
    from edge_uq.backends import webgpu

    webgpu.load()


def _open_webgpu(bundle: Bundle, _: ThreadPool | None) -> Sampler:
    from edge_uq.backends.webgpu import open_webgpu

    with bundle.on_disk(*bundle.manifest.gpu_files) as folder:
        backends = [open_webgpu(folder, network) for network in bundle.manifest.networks]
    return self_test.checked(bundle, Sampler(bundle, "webgpu", backends))


def _webgpu_versions() -> Iterator[str]:
    from edge_uq.backends import webgpu

    yield from _onnx_versions()
    yield from webgpu.versions()


def _webgpu_has_hardware() -> bool:
    from edge_uq.backends import webgpu

    return webgpu.has_hardware()


def _load_tensorrt() -> None:
    from edge_uq.backends.tensorrt import builder, device

    builder.tensorrt()
    device.Gpu.current()


def _open_tensorrt(bundle: Bundle, _: ThreadPool | None) -> Sampler:
    from edge_uq.runtime.plan_cache import open_tensorrt

    return open_tensorrt(bundle)


def _tensorrt_versions() -> Iterator[str]:
    from edge_uq.backends.tensorrt import builder, device

    yield f"TensorRT {builder.tensorrt().__version__}"
    yield from device.versions()


def _onnx_versions() -> Iterator[str]:
    yield f"ONNX Runtime {runtime().__version__}"


def _has(module: str) -> bool:
    return sys.modules.get(module) is not None or find_spec(module) is not None


def _has_cuda() -> bool:
    try:
        return _has("onnxruntime") and CUDA in runtime().get_available_providers()
    except BackendError:  # The CPU back end reports it, and TensorRT does not need it.
        return False


BACKENDS = {
    BackendName.TENSORRT: BackendEntry(
        lambda: _has("tensorrt"), _load_tensorrt, _open_tensorrt, _tensorrt_versions, "tensorrt", True, Engine.TENSORRT
    ),
    BackendName.CUDA: BackendEntry(_has_cuda, runtime, _open_cuda, _onnx_versions, "gpu", on_gpu=True),
    BackendName.WEBGPU: BackendEntry(
        lambda: _has("onnxruntime") and _has("onnxruntime_ep_webgpu"),
        _load_webgpu,
        _open_webgpu,
        _webgpu_versions,
        "webgpu",
        on_gpu=True,
        has_hardware=_webgpu_has_hardware,
    ),
    BackendName.CPU: BackendEntry(lambda: _has("onnxruntime"), runtime, _open_cpu, _onnx_versions, "cpu", on_gpu=False),
}
"""Fastest first."""


def installed_backends() -> list[BackendName]:
    """Return those that `auto` tries, fastest first. With none, the CPU's error will say what to install."""
    names = [name for name, entry in BACKENDS.items() if entry.is_installed() and entry.has_hardware()]
    return names or [BackendName.CPU]


def candidates(backend: str) -> list[BackendName]:
    """Return the back ends to try, in order. A named back end never falls back."""
    if (name := BackendName.named(backend)) is BackendName.AUTO:
        return installed_backends()
    BACKENDS[name].load()
    return [name]


def calibration_backends(engine: Engine, backend: BackendName) -> list[BackendName]:
    """Return the back ends that may calibrate an export for `engine`, in order."""
    engine = BACKENDS[backend].engine if engine is Engine.ONNX and backend in BACKENDS else engine
    if backend is not BackendName.AUTO and BACKENDS[backend].engine is not engine:
        raise UsageError(f"a TensorRT engine is calibrated by running it, not on {backend}; leave out --backend")
    names = [name for name, entry in BACKENDS.items() if entry.engine is engine and backend in (name, BackendName.AUTO)]
    if engine is not Engine.ONNX:
        try:
            BACKENDS[names[0]].load()
        except (BackendError, MissingExtraError) as error:
            raise BackendError(
                f"a TensorRT engine is built on the GPU that will run it, and none can be built here: {error}. Or "
                "export with --engine onnx: on the device, `edge-uq infer --backend tensorrt` builds it"
            ) from error
    return [name for name in installed_backends() if name in names] or names[-1:]


def open_sampler(bundle: Bundle, backend: str = "auto", pool: ThreadPool | None = None) -> Sampler:
    return open_first(bundle, candidates(backend), pool)


def open_first(bundle: Bundle, backends: list[BackendName], pool: ThreadPool | None = None) -> Sampler:
    """Return a sampler on the first back end that starts and passes its self-test."""
    for backend in backends[:-1]:
        try:
            return BACKENDS[backend].open(bundle.for_backend(backend), pool)
        except (BackendError, MissingExtraError) as error:
            log.warning("not using %s: %s", backend, error)
    return BACKENDS[backends[-1]].open(bundle.for_backend(backends[-1]), pool)
