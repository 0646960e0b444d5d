"""What an export is asked for, checked before the long work begins."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from edge_uq.backends.cuda_device import Gpu
from edge_uq.backends.tensorrt_plans import tensorrt
from edge_uq.bundle import check_replaceable
from edge_uq.calibration import agreement
from edge_uq.calibration.policy import make_policy
from edge_uq.engines import BackendName, Engine, installed_backends
from edge_uq.errors import BackendError, ExportError, MissingExtraError, UsageError
from edge_uq.export.calibrating import Images
from edge_uq.manifest import Precision
from edge_uq.methods import check_samples
from edge_uq.thresholds import Policy


@dataclass(frozen=True)
class Target:
    out: Path
    policy: Policy
    T: int
    precision: Precision
    backends: list[BackendName]
    """The first that works runs the calibration."""

    @classmethod
    def checked(
        cls,
        out: Path,
        classes: Sequence[str],
        critical: Sequence[str] | None,
        max_error: float,
        T: int,
        precision: str,
        engine: str,
        backend: str,
    ) -> "Target":
        check_samples(T)
        policy = make_policy(classes, critical, max_error)
        check_replaceable(out)
        return cls(
            out, policy, T, Precision.named(precision), _backends(Engine.named(engine), BackendName.named(backend))
        )

    def check_images(self, images: Images | None) -> None:
        if self.precision is Precision.FP32:
            return
        held, fewest = len(images.held) if images else 0, agreement.fewest_images(self.precision)
        if images is None or held < fewest:
            raise ExportError(
                f"{self.precision} is refused: too few images to tell whether it keeps FP32's answers, "
                f"{held} held-out images against the {fewest} that it takes; "
                "point --data at enough labelled images, or export with --precision fp32"
            )
        if self.precision is Precision.INT8 and not images.train:
            raise ExportError("INT8 takes its ranges from training images; give some with --training-data")


def _backends(engine: Engine, backend: BackendName) -> list[BackendName]:
    if engine is Engine.ONNX and backend is not BackendName.TENSORRT:
        if backend is BackendName.AUTO:
            return [name for name in installed_backends() if name is not BackendName.TENSORRT] or [BackendName.CPU]
        return [backend]
    if backend not in (BackendName.AUTO, BackendName.TENSORRT):
        raise UsageError(f"a TensorRT engine is calibrated by running it, not on {backend}; leave out --backend")
    try:
        tensorrt()
        Gpu.current()
    except (BackendError, MissingExtraError) as error:
        raise BackendError(
            f"a TensorRT engine is built on the GPU that will run it, and none can be built here: {error}. "
            "Or export with --engine onnx: on the device, `edge-uq infer --backend tensorrt` builds it from that bundle"
        ) from error
    return [BackendName.TENSORRT]
