"""Time and peak memory of whole commands as the job grows tenfold, and for input beyond the limits. Linux only."""

import io
import os
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

from markdown_tables import table
from PIL import Image

EXAMPLE = min((Path(__file__).parents[1] / "examples" / "images").glob("*.jpg"))
PROGRAM = Path(sys.executable).with_name("edge-uq")
READ_LABELS = "import sys, pathlib, edge_uq.data.datasets as d; d.read_labelled(pathlib.Path(sys.argv[1]))"


def measured(*command: object, refused: bool = False) -> tuple[float, float]:
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if bool(status) != refused:
        sys.exit(f"{command} ended with status {status}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def labelled_set(folder: Path, images: int) -> Path:
    """Links to one picture, and a label file like HAM10000's."""
    (folder := folder / str(images)).mkdir(exist_ok=True)
    with (folder / "labels.csv").open("w") as labels:
        labels.write("lesion_id,image_id,dx,dx_type,age,sex,localization\n")
        for number in range(images):
            labels.write(f"HAM_{number:07},ISIC_{number:07},nv,histo,55.0,female,lower extremity\n")
            if not (link := folder / f"ISIC_{number:07}.jpg").is_symlink():
                link.symlink_to(EXAMPLE)
    return folder


def beyond_the_limits(folder: Path) -> dict[str, list[object]]:
    Image.new("RGB", (1, 1)).save(png := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", 30_000, 30_000) + png.getvalue()[24:29]
    (folder / "vast.png").write_bytes(
        png.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + png.getvalue()[33:]
    )
    for name in ("vast.tif", "vast.csv"):
        (folder / name).touch()
        os.truncate(folder / name, 4 * 10**9)
    return {
        "refused: 900 megapixels": ["infer", folder / "vast.png"],
        "refused: an image file of 4 GB": ["infer", folder / "vast.tif"],
        "refused: a label file of 4 GB": ["evaluate", folder / "vast.csv"],
        "refused: T of a million": ["infer", EXAMPLE, "--T", 10**6],
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, infer = Path(scratch), [PROGRAM, "infer", "--backend", "cpu"]
        tenfold = {
            "both, 5 images, T={}": (100, lambda T: measured(*infer, labelled_set(folder, 5), "--T", T)),
            "single, {} images": (1000, lambda n: measured(*infer, labelled_set(folder, n), "--method", "single")),
            "reading {} labelled rows": (
                10_000,
                lambda n: measured(sys.executable, "-c", READ_LABELS, labelled_set(folder, n)),
            ),
        }
        rows = []
        for name, (usual, job) in tenfold.items():
            (seconds, peak), (more_seconds, more_peak) = job(usual), job(10 * usual)
            rows.append([name.format(usual), f"{seconds:.1f}", f"{peak:.0f}"])
            growth = (
                f"{more_seconds:.1f} ({more_seconds / seconds:.1f} times)",
                f"{more_peak:.0f} ({more_peak / peak:.2f} times)",
            )
            rows.append([name.format(10 * usual), *growth])
        for name, arguments in beyond_the_limits(folder).items():
            seconds, peak = measured(PROGRAM, *arguments, refused=True)
            rows.append([name, f"{seconds:.1f}", f"{peak:.0f}"])
    print(table(["job", "seconds", "peak MB"], rows))


if __name__ == "__main__":
    main()
