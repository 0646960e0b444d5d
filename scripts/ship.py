"""Copy an exported run and its bundle into models/reference/, without any trace of this machine."""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from edge_uq.bundle.manifest import Precision
from edge_uq.bundle.store import Bundle
from edge_uq.decision.ood_scores import Distances
from edge_uq.export.bundling.calibration_cache import CACHE_FILES, CalibrationCache
from edge_uq.storage import atomic_folder
from edge_uq.training.runs import WEIGHTS_FILE, Run

REFERENCE = Path(__file__).parents[1] / "models" / "reference"


def compact(cache: CalibrationCache) -> CalibrationCache:
    """Return the cache with its largest matrices in float16, which keeps the working tree under 45 MB."""
    fitted = cache.distances.fitted
    halved = {name: replace(one, whitening=one.whitening.astype(np.float16)) for name, one in fitted.items()}
    return replace(cache, distances=Distances(halved))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("bundle", type=Path)
    arguments = parser.parse_args()
    record, bundle = Run.open(arguments.run).record, Bundle.open(arguments.bundle)
    with atomic_folder(REFERENCE / "run") as draft:
        record.model_copy(update={"data": (), "name": "reference"}).write(draft)
        shutil.copyfile(arguments.run / WEIGHTS_FILE, draft / WEIGHTS_FILE)
        for name in {CACHE_FILES[Precision.FP32], CACHE_FILES[bundle.manifest.precision]}:
            compact(CalibrationCache.read(arguments.run / name)).write(draft / name)
    with atomic_folder(REFERENCE / "bundle") as draft:
        bundle.copy_to(draft, "reference").with_calibration("cpu", *bundle.calibration("cpu")).seal(bundle.seen())


if __name__ == "__main__":
    main()
