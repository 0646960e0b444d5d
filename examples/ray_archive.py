"""Score an archive of images on a Ray cluster, into JSON lines.

Every node needs edge-uq, and must see the archive, the bundle and the output folder at the same paths.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import pyarrow
import ray

from edge_uq import EdgeUQError, Predictor
from edge_uq.folders import find_images

COLUMNS = pyarrow.schema(
    {
        **dict.fromkeys(("path", "label", "verdict", "reasons", "calibration", "error"), pyarrow.string()),
        "confidence": pyarrow.float64(),
        "ood": pyarrow.bool_(),
    }
)


class Scorer:
    """One for each core of the cluster. Only the paths travel; each opens the bundle once and reads its own files."""

    def __init__(self, bundle: Path | None, T: int | None) -> None:
        self.predictor, self.T = Predictor(bundle, "cpu", 1) if bundle else Predictor.reference("cpu", 1), T

    def __call__(self, batch: dict[str, Any]) -> pyarrow.Table:
        paths, rows = batch["path"].tolist(), []
        for path, answer in zip(paths, self.predictor.predict_many(paths, self.T, return_errors=True), strict=True):
            if isinstance(answer, EdgeUQError):
                rows.append({"path": path, "error": str(answer)})
            else:
                rows.append(vars(answer) | {"reasons": " ".join(answer.reasons)})
        return pyarrow.Table.from_pylist(rows, COLUMNS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--model", type=Path, help="a bundle; by default the shipped one")
    parser.add_argument("--T", type=int)
    parser.add_argument("--address", default="local", help="of a cluster; by default one is started here")
    arguments = parser.parse_args()
    if arguments.out.exists():
        sys.exit(f"{arguments.out}: exists; choose another name")
    paths = [{"path": str(path)} for path in find_images(arguments.archive.resolve())]
    if not paths:
        sys.exit(f"{arguments.archive}: no images in this folder")
    ray.init(arguments.address, **({"include_dashboard": False} if arguments.address == "local" else {}))
    scorers = int(ray.cluster_resources()["CPU"])
    ray.data.from_items(paths, override_num_blocks=max(scorers, len(paths) // 256)).map_batches(
        Scorer,
        fn_constructor_args=(arguments.model and arguments.model.resolve(), arguments.T),
        batch_size=64,
        num_cpus=1,
        compute=ray.data.ActorPoolStrategy(size=scorers),
    ).write_json(str(arguments.out.resolve()), ray_remote_args={"num_cpus": 0})


if __name__ == "__main__":
    main()
