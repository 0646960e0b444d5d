"""A standalone file against the runtime, on real frames of mixed shapes: the verdicts, and the time at the same T."""

import argparse
import itertools
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from held_back import held_back
from markdown_tables import table
from PIL import Image, ImageOps
from timers import in_rounds, report, timer

from edge_uq import Predictor, Verdict
from edge_uq.backends.cores import usable_cores
from edge_uq.backends.onnx_runtime import CPU, open_session
from edge_uq.bundle import locations
from edge_uq.export import write_standalone
from edge_uq.folders import find_images
from edge_uq.imaging.artefacts import round_field
from edge_uq.imaging.loading import load_picture

ROUNDS = 5
SIZES = [None, (600, 450), None, (640, 480), (300, 400), None, (512, 512), (1280, 720), None, (1024, 768), (200, 150)]
"""(width, height), where None leaves a picture as it is."""
SURROUNDS = ["", "", "round field", "", "bars", "", "round field and bars"]
TIMED_SIZES = [(600, 450), (1920, 1080)]


def reshaped(picture: Image.Image, size: tuple[int, int] | None, surround: str, rng: np.random.Generator) -> np.ndarray:
    frame = np.asarray(ImageOps.fit(picture, size) if size else picture)
    if "round field" in surround:
        frame = round_field(frame, rng)
    if "bars" in surround:
        bars, axis = [(0, 0)] * 3, rng.integers(2)
        bars[axis] = rng.integers(1, frame.shape[axis] // 4, 2)
        frame = np.pad(frame, bars, constant_values=255 if rng.random() < 0.2 and "round" not in surround else 0)
    return frame


def mixed_frames(sources: list[list[Path]], count: int, seed: int) -> list[np.ndarray]:
    """Return frames from each source in turn, for as long as it lasts, in every pairing of a size and a surround."""
    rng = np.random.default_rng(seed)
    turns = itertools.zip_longest(*([paths[place] for place in rng.permutation(len(paths))] for paths in sources))
    paths = itertools.islice(filter(None, itertools.chain(*turns)), count)
    shapes = zip(paths, itertools.cycle(SIZES), itertools.cycle(SURROUNDS))
    return [reshaped(load_picture(path), size, surround, rng) for path, size, surround in shapes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the model's own data, of which the test split is used")
    parser.add_argument("others", type=Path, nargs="*", help="folders of images that the model has not met")
    parser.add_argument("--model", type=Path, default=locations.shipped("bundle"))
    parser.add_argument("--frames", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--T", type=int, default=16)
    arguments = parser.parse_args()
    predictor, T = Predictor(arguments.model, "cpu", usable_cores()), arguments.T
    with tempfile.TemporaryDirectory() as folder:
        session = open_session(write_standalone(arguments.model, Path(folder) / "one.onnx", T=T), CPU, usable_cores())
    own = [Path(image.example.path) for image in held_back(arguments.data, predictor)]
    sources = [own, *(list(find_images(folder)) for folder in arguments.others)]
    frames = mixed_frames(sources, arguments.frames, arguments.seed)

    def from_the_file(frame: np.ndarray) -> tuple[Verdict, str]:
        (verdict,), (label,) = session.run(["verdict", "label"], {"image": frame})
        return list(Verdict)[verdict], predictor.classes[label]

    def from_the_runtime(frame: np.ndarray) -> tuple[Verdict, str]:
        result = predictor.predict(frame, T)
        return result.verdict, result.label

    found, expected = (list(map(answer, frames)) for answer in (from_the_file, from_the_runtime))
    pairs = list(zip(found, expected, strict=True))
    shares = [
        ["the runtime's verdict", sum(one[0] is other[0] for one, other in pairs), "≥ 0.99"],
        ["its verdict and label", sum(one == other for one, other in pairs), ""],
    ]
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(one[0] for one in expected).items())
    shapes = len({frame.shape for frame in frames})
    print(f"{usable_cores()} cores, T={T}, {len(frames)} frames of {shapes} shapes: {verdicts}.\n")
    rows = [[name, count, f"{count / len(frames):.3f}", target] for name, count, target in shares]
    print(table(["the file gives", "frames", "share", "target"], rows))

    timers, picture = {}, load_picture(own[0])
    for name, answer in (("file", from_the_file), ("runtime", from_the_runtime)):
        timers[f"{name}, a fifth of the frames"] = timer(lambda turn, f=answer: list(map(f, frames[turn % 5 :: 5])))
        for size in TIMED_SIZES:
            frame = np.asarray(ImageOps.fit(picture, size))
            timers[f"{name}, {size[0]}x{size[1]}"] = timer(lambda _, f=answer, frame=frame: f(frame), 5)
    ratios = [(name, name.replace("file", "runtime"), "≤ 1.5" * ("fifth" in name)) for name in timers if "file" in name]
    report(in_rounds(timers, ROUNDS), ratios)


if __name__ == "__main__":
    main()
