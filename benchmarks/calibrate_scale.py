"""Time and peak memory of `calibrate` with 100 classes, as the images grow tenfold. Linux only.

The pictures are drawn and the network is tiny, with 1,280 features, so that what is measured is not the network.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from markdown_tables import table
from memory import PROGRAM, measured
from PIL import Image

CLASSES, SIDE = 100, 16
# In a process of its own: a child's peak memory starts at its parent's.
EXPORT = f"""
import sys
from torch import nn
from edge_uq.export import export
layers = nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(128, 1280), nn.ReLU(), nn.Dropout(0.2)
network, classes = nn.Sequential(*layers, nn.Linear(1280, {CLASSES})), [f"c{{n}}" for n in range({CLASSES})]
export(network, sys.argv[1], classes=classes, critical=classes[:4], size={SIDE}, method=sys.argv[2])
"""


def write_set(folder: Path, count: int) -> Path:
    rng = np.random.default_rng(0)
    for number in range(count):
        (own := folder / f"c{number % CLASSES}").mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(40, 200, 3) + rng.integers(-40, 40, (SIDE, SIDE, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(own / f"{number}.bmp")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=50_000)
    parser.add_argument("--method", default="both")
    parser.add_argument("--T", type=int, default=100)
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        model, critical = Path(scratch, "model"), [word for n in range(4) for word in ("--critical", f"c{n}")]
        subprocess.run([sys.executable, "-c", EXPORT, model, arguments.method], check=True, cwd=scratch)
        for count in (arguments.images // 10, arguments.images):
            data, options = write_set(Path(scratch, str(count)), count), ["--T", arguments.T, *critical]
            seconds, peak = measured(
                PROGRAM, "calibrate", data, "--model", model, "--out", Path(scratch, "out"), *options
            )
            rows.append([count, f"{seconds:.0f}", f"{peak:.0f}"])
    print(table([f"images, {arguments.method} at T={arguments.T}", "seconds", "peak MB"], rows))


if __name__ == "__main__":
    main()
