"""The time and memory that reading a large labelled set takes, beside another installation of edge-uq.

    python benchmarks/label_files.py --against FOLDER

FOLDER holds the other release's `edge_uq` package. Each reading is a new process, and its time includes the imports.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from markdown_tables import table

CLASSES = ["MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC"]
READ = """
import importlib, resource, sys, time
from pathlib import Path
start = time.perf_counter()
import edge_uq
moved = Path(edge_uq.__path__[0], "data").is_dir()
datasets = importlib.import_module("edge_uq.data.datasets" if moved else "edge_uq.datasets")
examples = datasets.read_labelled(Path(sys.argv[1]))
print(len(examples), time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


def write_sets(folder: Path, rows: int) -> dict[str, Path]:
    """Return a set in HAM10000's layout and one in ISIC 2019's. They share one folder of empty image files."""
    (folder / "images").mkdir()
    for row in range(rows):
        (folder / "images" / f"ISIC_{row:07}.jpg").touch()
    named = [
        f"HAM_{n // 2:07},ISIC_{n:07},{CLASSES[n // 2 % 8].lower()},histo,{n % 90}.0,male,back" for n in range(rows)
    ]
    one_hot = [f"ISIC_{n:07}," + ",".join(f"{k == n % 8:.1f}" for k in range(8)) for n in range(rows)]
    tables = {
        "label column": ["lesion_id,image_id,dx,dx_type,age,sex,localization", *named],
        "one-hot": [",".join(["image", *CLASSES]), *one_hot],
    }
    for name, lines in tables.items():
        (folder / name).mkdir()
        (folder / name / "images").symlink_to(folder / "images")
        (folder / name / "labels.csv").write_text("\n".join(lines))
    return {name: folder / name for name in tables}


def read(data: Path, rows: int, package: Path | None) -> tuple[float, float]:
    """Return the seconds and the peak megabytes of one reading."""
    environment = os.environ | ({"PYTHONPATH": str(package.resolve())} if package else {})
    done = subprocess.run(
        [sys.executable, "-c", READ, data], env=environment, cwd=data, stdout=subprocess.PIPE, check=True
    )
    found, seconds, megabytes = map(float, done.stdout.split())
    assert found == rows
    return seconds, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, data in write_sets(Path(scratch), arguments.rows).items():
            sides = (None, arguments.against)
            found = np.array([[read(data, arguments.rows, side) for side in sides] for _ in range(arguments.rounds)])
            ours, other = (f"{seconds:.2f} s, {megabytes:.0f} MB" for seconds, megabytes in np.median(found, axis=0))
            lines.append([name, ours, other, f"{np.median(found[:, 1, 0] / found[:, 0, 0]):.1f}"])
    print(f"{arguments.rows} rows and images; medians of {arguments.rounds} rounds.\n")
    print(table(["labels", "this tree", "the other", "times as fast"], lines))


if __name__ == "__main__":
    main()
