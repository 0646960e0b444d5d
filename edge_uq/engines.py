"""Choosing a back end for a bundle, and proving it before use."""

import logging
import sys
from contextlib import ExitStack
from importlib.util import find_spec

from edge_uq import golden
from edge_uq.backends.cpu import CpuBackend
from edge_uq.backends.sessions import CUDA, runtime
from edge_uq.bundle import Bundle
from edge_uq.errors import BackendError, MissingExtraError
from edge_uq.manifest import GOLDEN_FILE
from edge_uq.records import Word
from edge_uq.sampling import Sampler
from edge_uq.storage import staged_file
from edge_uq.workers import Workers

log = logging.getLogger(__name__)


class BackendName(Word):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"
    TENSORRT = "tensorrt"


class Engine(Word):
    ONNX = "onnx"
    TENSORRT = "tensorrt"


def installed_backends() -> list[BackendName]:
    """Those whose libraries are here, fastest first. Whether they work shows only when they are opened."""
    found = [BackendName.TENSORRT] if "tensorrt" in sys.modules or find_spec("tensorrt") else []
    if find_spec("onnxruntime") or not found:
        found += [BackendName.CUDA] * (CUDA in runtime().get_available_providers()) + [BackendName.CPU]
    return found


def candidates(backend: str) -> list[BackendName]:
    """What to try, in order, with its library imported. A named back end never falls back."""
    if (name := BackendName.named(backend)) is BackendName.AUTO:
        return installed_backends()
    if name is not BackendName.TENSORRT:
        runtime()
    return [name]


def open_sampler(bundle: Bundle, backend: str = "auto", workers: Workers | None = None) -> Sampler:
    return open_first(bundle, candidates(backend), workers)


def open_first(bundle: Bundle, backends: list[BackendName], workers: Workers | None = None) -> Sampler:
    """A sampler on the first back end that starts and passes its self-test."""
    for backend in backends[:-1]:
        try:
            return _open(bundle, backend, workers)
        except (BackendError, MissingExtraError) as error:
            log.warning("not using %s: %s", backend, error)
    return _open(bundle, backends[-1], workers)


def _open(bundle: Bundle, backend: BackendName, workers: Workers | None) -> Sampler:
    if backend is BackendName.TENSORRT:
        return _open_tensorrt(bundle)
    if backend is BackendName.CUDA:
        from edge_uq.backends.cuda import open_cuda

        return _tested(bundle, Sampler(bundle, "cuda", [open_cuda(bundle.folder, n) for n in bundle.manifest.networks]))
    return _tested(bundle, untested_cpu(bundle, workers))


def untested_cpu(bundle: Bundle, workers: Workers | None = None) -> Sampler:
    workers = workers or Workers()
    return Sampler(bundle, "cpu", [CpuBackend(bundle.folder, network, workers) for network in bundle.manifest.networks])


def _tested(bundle: Bundle, sampler: Sampler) -> Sampler:
    with ExitStack() as unless_passed:
        unless_passed.callback(sampler.close)
        if not (excess := golden.excess(sampler, bundle.tensors(GOLDEN_FILE))) <= 1:
            raise BackendError(
                f"{bundle.folder}: the {sampler.backend} back end fails its self-test, {excess:.3g} times as far from "
                "the golden outputs as is allowed; use another back end, or export again with these libraries"
            )
        unless_passed.pop_all()
    return sampler


def _open_tensorrt(bundle: Bundle) -> Sampler:
    """From cached plans or, where those are missing or fail, from new ones. Only a plan that passes is kept."""
    from edge_uq.backends import tensorrt_plans as plans
    from edge_uq.backends.cuda_device import Gpu
    from edge_uq.backends.one_batch import OneBatchBackend
    from edge_uq.backends.tensorrt_engine import LoadedPlan

    trt, gpu, manifest = plans.tensorrt(), Gpu.current(), bundle.manifest
    names = [plans.plan_name(trt, bundle.folder, network, gpu) for network in manifest.networks]
    paths = [plans.cache_folder() / f"{name}.plan" for name in names]

    def load(contents: list[bytes]) -> Sampler:
        with ExitStack() as unless_loaded:
            engines = []
            for plan in contents:
                engines.append(engine := LoadedPlan(trt, plan, gpu))
                unless_loaded.callback(engine.close)
            unless_loaded.pop_all()
        backends = [OneBatchBackend(engine, engine.capacity) for engine in engines]
        return _tested(bundle, Sampler(bundle, "tensorrt", backends, " ".join(names)))

    try:
        return load([path.read_bytes() for path in paths])
    except OSError:
        log.info("building a TensorRT engine for %s; this can take minutes, and is done once", gpu.name)
    except BackendError as error:
        log.warning("building the cached TensorRT engine again: %s", error)
    built = [plans.build_largest(trt, bundle.folder, network, manifest.size, gpu) for network in manifest.networks]
    sampler = load(built)
    try:
        for path, plan in zip(paths, built, strict=True):
            with staged_file(path) as draft:
                draft.write_bytes(plan)
    except OSError as error:
        log.warning("the engine is not cached (%s); set EDGE_UQ_CACHE to a folder that can be written", error)
    return sampler
