"""Building TensorRT plans from ONNX graphs, and where they are kept."""

import functools
import hashlib
import logging
import platform
import re
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from edge_uq.backends.protocol import Capacity
from edge_uq.backends.tensorrt.device import Gpu
from edge_uq.bundle.manifest import Network
from edge_uq.bundle.store import Bundle
from edge_uq.errors import BackendError, DeviceMemoryError, importing_backend
from edge_uq.imaging.input_spec import InputSpec
from edge_uq.sampling.methods import DEFAULT_T

log = logging.getLogger(__name__)

_PER_IMAGE = ("squares", "first_rows")
_PER_VIEW = ("affine", "colour", "square_of", "views")
_MAX_VIEWS = 512
# About what EfficientNet-B0's activations take for each pixel of a view, with room to spare.
_BYTES_PER_PIXEL = 400

_NO_MEMORY = re.compile("out ?of ?memory|insufficient (memory|workspace)|memory is insufficient", re.IGNORECASE)

_complaints: deque[str] = deque(maxlen=4)
# A build warns of each kernel that it has no memory for. Its error then says only that it found none.
_shortage: deque[str] = deque(maxlen=1)


def tensorrt() -> Any:
    with importing_backend("TensorRT", "tensorrt", "tensorrt"):
        import tensorrt
    if not hasattr(tensorrt.IExecutionContext, "set_device_memory"):
        raise BackendError(f"TensorRT {tensorrt.__version__} is too old; edge-uq needs 10.3 or later")
    return tensorrt


@functools.cache
def logger(trt: Any) -> Any:
    """The one logger of the process. TensorRT goes on using the first that it was given."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: Any, message: str) -> None:
            log.debug("TensorRT: %s", message)
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                _complaints.append(" ".join(message.split()))
            elif int(severity) == int(trt.ILogger.Severity.WARNING) and _NO_MEMORY.search(message):
                _shortage.append(" ".join(message.split()))

    return Logger()


def failure(what: str, warnings: Iterable[str] = ()) -> BackendError:
    """Return the error for a call that gave only False or None. Its cause has gone to the logger."""
    cause = "; ".join([*warnings, *_complaints]) or "it gave no cause"
    _complaints.clear()
    return (DeviceMemoryError if _NO_MEMORY.search(cause) else BackendError)(f"TensorRT cannot {what}: {cause}")


def build_plan(trt: Any, graph: Path, capacity: Capacity, workspace: int) -> bytes:
    """Return a plan for every batch up to `capacity`, in the graph's precision. A kernel may take `workspace` bytes."""
    _complaints.clear()
    _shortage.clear()
    builder = trt.Builder(logger(trt))
    # The flag's number differs between TensorRT 10 and 11.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger(trt))
    if not parser.parse_from_file(str(graph)):
        raise failure(f"read {graph}")
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        first, *rest = tensor.shape
        if first == -1:
            profile.set_shape(tensor.name, *((count, *rest) for count in _counts(tensor.name, capacity)))
    if config.add_optimization_profile(profile) < 0:
        raise failure(f"take the batch sizes for {graph}")
    if (plan := builder.build_serialized_network(network, config)) is None:
        raise failure(f"build {graph}", _shortage)
    return bytes(plan)


def most_views(spec: InputSpec, gpu: Gpu) -> int:
    """Return the views that a quarter of the GPU's memory holds. To make the usual T one batch, it may take half."""
    pixels = spec.height * spec.width
    in_a_half = gpu.memory // 2 // (_BYTES_PER_PIXEL * pixels)
    # TensorRT 10 takes no tensor of 2**31 values or more.
    return max(1, min(max(in_a_half // 2, min(in_a_half, DEFAULT_T)), _MAX_VIEWS, 2**25 // pixels))


def build_largest(trt: Any, folder: Path, network: Network, spec: InputSpec, gpu: Gpu) -> bytes:
    """Return the plan for `most_views`, halved until TensorRT has the memory to build it."""
    # By default a kernel may take all the memory. On a Jetson that is Linux's too, which would then kill the build.
    views, workspace = most_views(spec, gpu), gpu.memory // 4
    while True:
        try:
            return build_plan(trt, folder / network.sampler, Capacity.on_gpu(network, views), workspace)
        except DeviceMemoryError:
            if not (views := views // 2):
                raise
            log.info("too little GPU memory for that build; trying batches of %d views", views)


def plan_name(trt: Any, bundle: Bundle, network: Network, gpu: Gpu) -> str:
    """Return a plan's name. It holds for one graph, one version of TensorRT, one GPU and driver, and one platform."""
    checksums = [hashlib.sha256(bundle.read(name)).hexdigest() for name in (network.sampler, network.weights)]
    facts = [*checksums, *gpu.identity(), platform.system(), platform.machine()]
    return f"tensorrt-{trt.__version__}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}"


def _counts(name: str, capacity: Capacity) -> tuple[int, int, int]:
    """Return the smallest, usual and largest number of entries of an input."""
    if name in _PER_IMAGE:
        return 1, 1, capacity.images
    if name in _PER_VIEW or name.endswith(".per_view"):
        return 1, min(DEFAULT_T, capacity.views), capacity.views
    return 1, min(DEFAULT_T + 1, capacity.rows), capacity.rows
