"""Choosing a back end for a bundle, and proving it before use."""

import logging

from edge_uq import golden
from edge_uq.backends.cpu import CpuBackend
from edge_uq.backends.cuda import open_cuda
from edge_uq.backends.protocol import Backend
from edge_uq.backends.sessions import CUDA, runtime
from edge_uq.bundle import Bundle
from edge_uq.errors import BackendError, UsageError
from edge_uq.manifest import GOLDEN_FILE
from edge_uq.records import Word
from edge_uq.sampling import Sampler

log = logging.getLogger(__name__)


class BackendName(Word):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


def open_sampler(bundle: Bundle, backend: str = "auto", threads: int | None = None) -> Sampler:
    """A self-tested sampler. `auto` takes the GPU if it works; a named back end never falls back."""
    if backend not in list(BackendName):
        raise UsageError(f"no back end is called {backend}; choose from {', '.join(BackendName)}")
    if backend == BackendName.AUTO:
        if CUDA in runtime().get_available_providers():
            try:
                return open_sampler(bundle, BackendName.CUDA)
            except BackendError as error:
                log.warning("using the CPU: %s", error)
        backend = BackendName.CPU
    sampler = untested_sampler(bundle, BackendName(backend), threads)
    deviation = golden.deviation(sampler, bundle.tensors(GOLDEN_FILE))
    if not deviation <= golden.TOLERANCE:
        raise BackendError(
            f"{bundle.folder}: the {backend} back end fails its self-test, {deviation:.3g} from the golden outputs "
            f"(limit {golden.TOLERANCE}); use another back end, or export again with these libraries"
        )
    return sampler


def untested_sampler(bundle: Bundle, backend: BackendName, threads: int | None = None) -> Sampler:
    engines: list[Backend] = [
        open_cuda(bundle.folder, network)
        if backend is BackendName.CUDA
        else CpuBackend(bundle.folder, network, threads)
        for network in bundle.manifest.networks
    ]
    return Sampler(bundle, backend.value, engines)
