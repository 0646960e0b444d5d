"""What a run keeps of its calibration, so that it can be exported where its images are not."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from numpy import frombuffer, uint8
from safetensors import SafetensorError

from edge_uq.arrays import Tensors
from edge_uq.bundle import read_tensors, write_tensors
from edge_uq.calibration.fitting import HeldOut
from edge_uq.distances import Distances
from edge_uq.errors import BundleError
from edge_uq.golden import Golden
from edge_uq.methods import Method
from edge_uq.storage import staged_file

BEQUEST_FILE = "calibration.safetensors"


@dataclass(frozen=True)
class Bequest:
    """Raw samples, not thresholds: an heir may choose other critical classes or another error limit."""

    held: HeldOut
    distances: Distances
    golden: Golden

    def covers(self, methods: Sequence[Method], T: int, images: int) -> bool:
        """Whether it holds all that a new measurement would."""
        stored = self.held.samples
        enough = all(m in stored and (stored[m].shape[1] >= T or not m.is_sampled) for m in methods)
        return enough and len(self.held.labels) == images

    def write(self, run: Path) -> None:
        groups: dict[str, Tensors] = {
            "samples": {method.value: samples for method, samples in self.held.samples.items()},
            "scores": self.held.distances,
            "distances": self.distances.tensors(),
            "golden": self.golden,
        }
        tensors = {f"{group}/{name}": array for group, arrays in groups.items() for name, array in arrays.items()}
        tensors["labels"] = self.held.labels
        if self.held.quality_limits is not None:
            tensors["quality_limits"] = self.held.quality_limits
        with staged_file(run / BEQUEST_FILE) as draft:
            write_tensors(draft, tensors | {"sha256": frombuffer(_checksum(tensors), uint8)})

    @classmethod
    def read(cls, run: Path) -> "Bequest | None":
        path = run / BEQUEST_FILE
        if not path.is_file():
            return None
        damaged = BundleError(f"{path}: damaged; copy the run again, or export with --data to measure it afresh")
        try:
            tensors = read_tensors(path)
        except SafetensorError as error:
            raise damaged from error
        if bytes(tensors.pop("sha256", b"")) != _checksum(tensors):
            raise damaged

        def group(prefix: str) -> Tensors:
            return {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}

        samples = {Method(name): array for name, array in group("samples/").items()}
        held = HeldOut(
            samples, tensors["labels"], dict(sorted(group("scores/").items())), tensors.get("quality_limits")
        )
        return cls(held, Distances.from_tensors(group("distances/")), group("golden/"))


def _checksum(tensors: Tensors) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.digest()
