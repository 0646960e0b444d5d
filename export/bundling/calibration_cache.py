"""What a run keeps of its calibration at each precision, so that it can be exported where its images are not."""

import lzma
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter

from edge_uq.arrays import Tensors
from edge_uq.bundle import locations
from edge_uq.bundle.manifest import Agreement, Precision
from edge_uq.bundle.store import tensor_bytes
from edge_uq.bundle.versions import upgraded_samples
from edge_uq.calibration.fitting.measurement import Measurement, under
from edge_uq.calibration.fitting.tensor_files import read_checked_tensors, write_checked_tensors
from edge_uq.errors import BundleError
from edge_uq.export.bundling.sample_packing import packed, unpacked
from edge_uq.export.precision.qdq import Ranges
from edge_uq.runtime.self_test import GoldenOutputs
from edge_uq.sampling.methods import Method

CACHE_FILES = {
    precision: "calibration.safetensors" if precision is Precision.FP32 else f"calibration-{precision}.safetensors"
    for precision in Precision
}
_AGREEMENTS = TypeAdapter(dict[Method, Agreement])
# Each byte is predicted from its place among four, as suits arrays of numbers.
_COMPRESSION = [{"id": lzma.FILTER_LZMA2, "lc": 0, "lp": 2}]


@dataclass(frozen=True)
class CalibrationCache:
    measurement: Measurement
    golden: GoldenOutputs
    stratified: bool
    """Which views and masks the samples had; see the manifest's field of this name."""
    agreement: dict[Method, Agreement] = field(default_factory=dict)
    """For a lower precision, the figures with which it passed its gate."""
    ranges: Ranges | None = None
    """For INT8."""
    knows_lesions: bool = True
    """Otherwise each image counts as a lesion of its own."""

    def write(self, path: Path) -> None:
        tensors, ranges = replace(self.measurement, features=None).tensors(), self.ranges or Ranges((), {}, {})
        groups: dict[str, Tensors] = {
            "golden": self.golden,
            "int8_limits": {name: np.array([limit]) for name, limit in ranges.limits.items()},
            "int8_means": ranges.means,
            "int8_layers": {name: np.ones(1, bool) for name in ranges.layers},
        }
        for method in self.measurement.outputs.samples:
            groups[f"packed/{method}"] = packed(tensors.pop(f"samples/{method}"))
        tensors |= {f"{group}/{name}": array for group, arrays in groups.items() for name, array in arrays.items()}
        tensors |= {"bits": np.array([ranges.weight_bits]), "stratified": np.array([self.stratified])}
        tensors["agreement"] = np.frombuffer(_AGREEMENTS.dump_json(self.agreement), np.uint8)
        compressed = lzma.compress(tensor_bytes(tensors), filters=_COMPRESSION)
        write_checked_tensors(path, {"xz": np.frombuffer(compressed, np.uint8)})

    @classmethod
    def read(cls, path: Path) -> "CalibrationCache":
        stored = read_checked_tensors(path)
        if "xz" in stored:
            tensors = safetensors.numpy.load(lzma.decompress(stored["xz"].tobytes()))
        else:
            tensors = upgraded_samples(stored)
        for method in Method:
            if parts := under(tensors, f"packed/{method}/"):
                tensors[f"samples/{method}"] = unpacked(parts)
        limits = {name: limit.item() for name, limit in under(tensors, "int8_limits/").items()}
        layers, means = set(under(tensors, "int8_layers/")), under(tensors, "int8_means/")
        return cls(
            Measurement.from_tensors(tensors),
            under(tensors, "golden/"),
            tensors["stratified"].item(),
            _AGREEMENTS.validate_json(bytes(tensors["agreement"])),
            Ranges(layers, limits, means, tensors["bits"].item()) if limits else None,
            knows_lesions="lesions_unknown" not in tensors,
        )


Caches = dict[Precision, CalibrationCache]


def load_caches(run: Path, needed: bool) -> Caches:
    """Return the caches that earlier exports left in a run. Damage to one is an error only if they are `needed`."""
    caches = {}
    for precision, name in CACHE_FILES.items():
        try:
            if (run / name).is_file():
                caches[precision] = CalibrationCache.read(run / name)
        except BundleError:
            if needed:
                raise
    return caches


def save_caches(run: Path, measured: Caches, existing: Caches) -> None:
    """Save each cache in the run. Skip it if the run is shipped or read-only, or `existing` has more samples."""
    if locations.is_shipped(run) or not os.access(run, os.W_OK):
        return
    for precision, cache in measured.items():
        new = cache.measurement.outputs.samples
        old = existing[precision].measurement.outputs.samples if precision in existing else {}
        if all(method in new and new[method].shape[1] >= samples.shape[1] for method, samples in old.items()):
            cache.write(run / CACHE_FILES[precision])
