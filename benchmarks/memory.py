"""Peak memory of `edge-uq infer`, and how it grows with T and with the number of images. Linux only."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from markdown_tables import table

EXAMPLE = min((Path(__file__).parents[1] / "examples" / "images").glob("*.jpg"))


def peak_megabytes(images: int, samples: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        for number in range(images):
            shutil.copy(EXAMPLE, Path(folder) / f"{number}.jpg")
        command = [Path(sys.executable).with_name("edge-uq"), "infer", ".", "--T", str(samples), "--backend", "cpu"]
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("edge-uq infer failed")
    return usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    peaks = {job: peak_megabytes(*job) for job in ((5, 100), (5, 1000), (50, 100))}
    rows = [[*job, f"{peak:.0f}", f"{peak / peaks[5, 100]:.2f}"] for job, peak in peaks.items()]
    print(table(["images", "T", "peak MB", "against the first"], rows))


if __name__ == "__main__":
    main()
