"""What a run keeps of its calibration, so that it can be exported where its images are not."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from numpy import frombuffer, uint8
from safetensors import SafetensorError

from edge_uq.arrays import Tensors
from edge_uq.bundle import locations
from edge_uq.bundle.store import read_tensors, write_tensors
from edge_uq.calibration.fitting.measurement import CalibrationOutputs
from edge_uq.calibration.samples import Samples
from edge_uq.decision.ood_scores import Distances
from edge_uq.errors import BundleError
from edge_uq.progress import format_names
from edge_uq.runtime import self_test
from edge_uq.runtime.sampler import Sampler
from edge_uq.runtime.self_test import GoldenOutputs
from edge_uq.sampling.methods import Method
from edge_uq.storage import atomic_file

log = logging.getLogger(__name__)

CACHE_FILE = "calibration.safetensors"


@dataclass(frozen=True)
class CalibrationCache:
    """Raw samples, not thresholds: a later export may choose other critical classes or another error limit."""

    held: CalibrationOutputs
    distances: Distances
    golden: GoldenOutputs

    def covers(self, methods: Sequence[Method], T: int, images: int) -> bool:
        """Return whether it holds all that a new measurement would."""
        stored = self.held.samples
        enough = all(m in stored and (stored[m].shape[1] >= T or not m.is_sampled) for m in methods)
        return enough and self.held.lesions is not None and len(self.held.labels) == images

    def inherit(self, sampler: Sampler, methods: Sequence[Method], T: int) -> "CalibrationCache | None":
        """Return what it holds of these methods up to T, if the sampler gives its golden outputs."""
        if not self_test.error_ratio(sampler, self.golden) <= 1:
            log.warning("the new graphs do not give the run's golden outputs, so its calibration does not apply")
            return None
        stored = self.held.samples
        if missing := format_names(method for method in methods if method not in stored):
            log.warning("the run was never calibrated for %s, which will refer every image; give --data", missing)
        samples: dict[Method, Samples] = {method: stored[method][:, :T] for method in methods if method in stored}
        return replace(self, held=replace(self.held, samples=samples))

    def write(self, run: Path) -> None:
        groups: dict[str, Tensors] = {
            "samples": {method.value: samples[:] for method, samples in self.held.samples.items()},
            "scores": self.held.distances,
            "distances": self.distances.tensors(),
            "golden": self.golden,
        }
        tensors = {f"{group}/{name}": array for group, arrays in groups.items() for name, array in arrays.items()}
        tensors["labels"] = self.held.labels
        optional = {
            "quality_limits": self.held.quality_thresholds,
            "lesions": self.held.lesions,
            "quality": self.held.quality,
        }
        tensors |= {name: array for name, array in optional.items() if array is not None}
        with atomic_file(run / CACHE_FILE) as draft:
            write_tensors(draft, tensors | {"sha256": frombuffer(_checksum(tensors), uint8)})

    @classmethod
    def read(cls, run: Path) -> "CalibrationCache | None":
        path = run / CACHE_FILE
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

        samples: dict[Method, Samples] = {Method(name): array for name, array in group("samples/").items()}
        held = CalibrationOutputs(
            samples,
            tensors["labels"],
            dict(sorted(group("scores/").items())),
            *map(tensors.get, ("quality_limits", "lesions", "quality")),
        )
        return cls(held, Distances.from_tensors(group("distances/")), group("golden/"))


def load_cache(run: Path, needed: bool) -> CalibrationCache | None:
    """Return the cache that an earlier export left in a run. Damage to it is an error only if it is `needed`."""
    try:
        return CalibrationCache.read(run)
    except BundleError:
        if needed:
            raise
        return None


def save_cache(run: Path, cache: CalibrationCache, existing: CalibrationCache | None) -> None:
    """Save the cache in the run. Skip it if the run is shipped or read-only, or `existing` has more samples."""
    if locations.is_shipped(run) or not os.access(run, os.W_OK):
        return
    new, old = cache.held.samples, existing.held.samples if existing else {}
    if all(method in new and new[method].shape[1] >= samples.shape[1] for method, samples in old.items()):
        cache.write(run)


def _checksum(tensors: Tensors) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.digest()
