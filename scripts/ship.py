"""Copy an exported run, and optionally its bundle, into models/reference/ without any trace of this machine."""

import argparse
import shutil
from pathlib import Path

from edge_uq.bundle.locations import shipped_run
from edge_uq.bundle.store import Bundle
from edge_uq.export.bundling.calibration_cache import CACHE_FILE
from edge_uq.storage import atomic_folder
from edge_uq.training.runs import WEIGHTS_FILE, Run

REFERENCE = Path(__file__).parents[1] / "models" / "reference"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("bundle", type=Path, nargs="?")
    arguments = parser.parse_args()
    record = Run.open(arguments.run).record
    with atomic_folder(REFERENCE / (shipped_run(record.recipe.loss == "bsm").name)) as draft:
        record.model_copy(update={"data": (), "name": "reference"}).write(draft)
        for name in (WEIGHTS_FILE, CACHE_FILE):
            shutil.copyfile(arguments.run / name, draft / name)
    if arguments.bundle:
        bundle = Bundle.open(arguments.bundle)
        with atomic_folder(REFERENCE / "bundle") as draft:
            bundle.copy_to(draft, "reference").with_calibration("cpu", *bundle.calibration("cpu")).seal(bundle.seen())


if __name__ == "__main__":
    main()
