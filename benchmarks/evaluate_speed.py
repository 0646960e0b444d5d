"""`edge-uq evaluate --by source --report` against `edge-uq infer`, as whole commands on the same images."""

import argparse
import csv
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from timers import in_rounds, report, timer

from edge_uq.backends.cores import usable_cores
from edge_uq.bundle import locations
from edge_uq.data.datasets import read_labelled
from edge_uq.data.label_files import Columns


def copy_sample(data: Path, folder: Path, count: int) -> None:
    """Copy `count` of the set's images, chosen at random, and write their labels.csv."""
    examples = read_labelled(data, Columns(attributes=("source",)))
    if len(examples) < count:
        raise SystemExit(f"{data} has {len(examples)} images; give --images {len(examples)} or fewer")
    (folder / "images").mkdir(parents=True)
    with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["image_id", "lesion_id", "dx", "source"])
        for number, example in enumerate(random.Random(0).sample(examples, count)):
            shutil.copyfile(example.path, folder / "images" / f"{number}{example.path.suffix}")
            table.writerow([number, example.lesion, example.label, *example.attributes])


def edge_uq(*arguments: object) -> None:
    command = [Path(sys.executable).with_name("edge-uq"), *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        raise SystemExit(finished.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a labelled set whose label files have a `source` column")
    parser.add_argument("--model", type=Path, default=locations.shipped("bundle"))
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=2, help="after one that warms up")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work, model = Path(name), ("--model", arguments.model)
        copy_sample(arguments.data, data := work / "set", arguments.images)
        options = ("--split", "all", "--by", "source", "--report", work / "report.html")
        timers = {
            "infer": timer(lambda n: edge_uq("infer", data, *model, "--out", work / f"results-{n}.jsonl")),
            "evaluate": timer(lambda _: edge_uq("evaluate", data, *model, *options)),
        }
        print(f"{arguments.images} images, {usable_cores()} cores.")
        report(in_rounds(timers, arguments.rounds), [("evaluate", "infer", "≤ 1.3")])


if __name__ == "__main__":
    main()
