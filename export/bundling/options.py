"""What an export is asked for, checked before the long work begins."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from edge_uq.bundle.manifest import Precision, check_version
from edge_uq.bundle.store import check_replaceable
from edge_uq.calibration.fitting.measurement import CalibrationImages
from edge_uq.calibration.fitting.policy import PolicyOptions
from edge_uq.calibration.fitting.support import report_support
from edge_uq.data.label_files import USUAL_COLUMNS, Columns
from edge_uq.decision.thresholds import Policy
from edge_uq.errors import ExportError, UsageError
from edge_uq.export.precision import agreement
from edge_uq.runtime.registry import BackendName, Engine, calibration_backends
from edge_uq.sampling.methods import DEFAULT_T, Method, check_samples


@dataclass(frozen=True)
class ExportOptions:
    """The options of every export, whatever its source. `edge_uq.export.export` describes them."""

    out: Path
    method: Method = Method.BOTH
    data: Path | None = None
    columns: Columns = USUAL_COLUMNS
    critical: Sequence[str] | None = None
    max_error: float | Literal["none"] | None = None
    sensitivity: float | None = None
    prevalence: float | None = None
    no_check: Sequence[str] = ()
    reject: Sequence[Path] = ()
    T: int = DEFAULT_T
    precision: Precision | None = None
    """None is FP32, except that the shipped run without images takes the shipped bundle's precision."""
    engine: Engine = Engine.ONNX
    backend: BackendName = BackendName.AUTO
    bundle_version: str | None = None

    def policy(self, classes: Sequence[str]) -> Policy:
        return PolicyOptions(self.critical, self.max_error, self.sensitivity, self.prevalence, self.no_check).policy(
            classes
        )

    def backends(self) -> list[BackendName]:
        """Return the back ends to try. The first that works runs the calibration."""
        return calibration_backends(self.engine, self.backend)

    @property
    def for_tensorrt(self) -> bool:
        return self.engine is Engine.TENSORRT or self.backend is BackendName.TENSORRT

    def check(self, classes: Sequence[str]) -> None:
        """Raise whatever error can be known before an image is read."""
        check_samples(self.T)
        check_version(self.bundle_version)
        self.policy(classes)
        check_replaceable(self.out)
        self.backends()

    def check_images(self, images: CalibrationImages | None, classes: Sequence[str]) -> None:
        """Say what these images can support, and refuse a lower precision that they cannot make or check."""
        if images:
            report_support(images, classes, self.policy(classes))
        elif self.reject:
            raise UsageError("--reject needs usable images to tell those pictures from; give --data")
        if self.precision is None or self.precision is Precision.FP32:
            return
        held, needed = len(images.held_out) if images else 0, agreement.min_images(self.precision)
        if images is None or held < needed:
            raise ExportError(
                f"{self.precision} is refused: too few images to tell whether it keeps FP32's answers, "
                f"{held} held-out images against the {needed} that it takes; "
                "point --data at enough labelled images, or export with --precision fp32"
            )
        if self.precision is Precision.INT8 and not images.train:
            raise ExportError("INT8 takes its ranges from training images; give some with --training-data")
