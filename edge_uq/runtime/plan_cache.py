"""Opening TensorRT through its cache of plans. Only a plan that passes the self-test is kept."""

import logging
from contextlib import ExitStack
from pathlib import Path

from edge_uq.backends.gpu_batch import GpuBatchBackend
from edge_uq.backends.tensorrt import builder
from edge_uq.backends.tensorrt.device import Gpu
from edge_uq.backends.tensorrt.engine import LoadedPlan
from edge_uq.bundle.locations import cache_folder
from edge_uq.bundle.signatures import PLAN_SUFFIX, verify
from edge_uq.bundle.store import Bundle
from edge_uq.errors import BackendError, BundleError
from edge_uq.runtime import self_test
from edge_uq.runtime.sampler import Sampler
from edge_uq.storage import atomic_file

log = logging.getLogger(__name__)


def open_tensorrt(bundle: Bundle) -> Sampler:
    """Return a sampler on cached plans or, where those are missing or fail, on new ones."""
    trt, gpu, manifest = builder.tensorrt(), Gpu.current(), bundle.manifest
    names = [builder.plan_name(trt, bundle, network, gpu) for network in manifest.networks]
    paths = [cache_folder() / f"{name}{PLAN_SUFFIX}" for name in names]

    def cached(path: Path) -> bytes:
        """A plan is code that the bundle's signature does not cover, so under trust it needs one of its own."""
        plan = path.read_bytes()
        if bundle.trusted:
            verify(path, plan, bundle.trusted)
        return plan

    def load(contents: list[bytes]) -> Sampler:
        with ExitStack() as unless_loaded:
            engines = []
            for plan in contents:
                engines.append(engine := LoadedPlan(trt, plan, gpu))
                unless_loaded.callback(engine.close)
            unless_loaded.pop_all()
        backends = [GpuBatchBackend(engine, engine.capacity) for engine in engines]
        return self_test.checked(bundle, Sampler(bundle, "tensorrt", backends, " ".join(names)))

    try:
        return load(list(map(cached, paths)))
    except OSError:
        log.info("building a TensorRT engine for %s; this can take minutes, and is done once", gpu.name)
    except (BackendError, BundleError) as error:
        log.warning("building the cached TensorRT engine again: %s", error)
    with bundle.on_disk(*manifest.gpu_files) as folder:
        built = [builder.build_largest(trt, folder, network, manifest.input, gpu) for network in manifest.networks]
    sampler = load(built)
    try:
        for path, plan in zip(paths, built, strict=True):
            with atomic_file(path) as draft:
                draft.write_bytes(plan)
    except OSError as error:
        log.warning("the engine is not cached (%s); set EDGE_UQ_CACHE to a folder that can be written", error)
    return sampler
