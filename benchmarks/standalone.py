"""A standalone file against the runtime, on real frames of mixed shapes or of one: the verdicts, and the time."""

import argparse
import itertools
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from held_back import held_back
from markdown_tables import table
from PIL import Image, ImageOps
from timers import Timer, in_rounds, report, timer

from edge_uq import Predictor, Verdict
from edge_uq.backends.cores import usable_cores
from edge_uq.backends.onnx_runtime import CPU, open_session
from edge_uq.bundle import locations
from edge_uq.bundle.store import Bundle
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


def one_size_frames(sources: list[list[Path]], count: int, seed: int, size: tuple[int, int]) -> list[np.ndarray]:
    """Return the mixed frames as a camera of one (height, width) would give them: stretched, or between black bars."""
    frames = []
    for number, frame in enumerate(mixed_frames(sources, count, seed)):
        picture = Image.fromarray(frame)
        frames.append(np.asarray(ImageOps.pad(picture, size[::-1]) if number % 2 else picture.resize(size[::-1])))
    return frames


def time_per_frame(answer: Callable[[np.ndarray], object], frames: list[np.ndarray]) -> Timer:
    turns = itertools.cycle(frames)
    return timer(lambda _: answer(next(turns)), len(frames))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the model's own data, of which the test split is used")
    parser.add_argument("others", type=Path, nargs="*", help="folders of images that the model has not met")
    parser.add_argument("--model", type=Path, default=locations.shipped("bundle"))
    parser.add_argument("--frames", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--T", type=int, default=16)
    parser.add_argument("--frame", type=lambda text: tuple(map(int, text.split("x"))), help="HxW, for a fixed size")
    parser.add_argument("--precision")
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()
    T, fixed, threads = arguments.T, arguments.frame, arguments.threads
    predictor = Predictor(arguments.model, "cpu", threads)
    with tempfile.TemporaryDirectory() as folder:
        path = write_standalone(arguments.model, Path(folder) / "one.onnx", None, T, arguments.precision, frame=fixed)
        session, megabytes = open_session(path, CPU, threads), path.stat().st_size / 1e6
    precision = session.get_modelmeta().custom_metadata_map["precision"]
    own = [Path(image.example.path) for image in held_back(arguments.data, predictor)]
    sources = [own, *(list(find_images(folder)) for folder in arguments.others)]
    if fixed:
        frames = one_size_frames(sources, arguments.frames, arguments.seed, fixed)
    else:
        frames = mixed_frames(sources, arguments.frames, arguments.seed)

    def from_the_file(frame: np.ndarray) -> tuple[Verdict, str]:
        (verdict,), (label,) = session.run(["verdict", "label"], {"image": frame})
        return list(Verdict)[verdict], predictor.classes[label]

    def from_a_runtime(runtime: Predictor, frame: np.ndarray) -> tuple[Verdict, str]:
        result = runtime.predict(frame, T)
        return result.verdict, result.label

    runtimes = {"runtime": partial(from_a_runtime, predictor)}
    if precision != predictor.bundle.manifest.precision:
        in_float = Predictor(Bundle.open(arguments.model).for_backend("cuda"), "cpu", threads)
        runtimes[f"runtime in {precision}"] = partial(from_a_runtime, in_float)

    found, rows = list(map(from_the_file, frames)), []
    for name, answer in runtimes.items():
        pairs = list(zip(found, map(answer, frames), strict=True))
        rows.append([name, sum(one[0] is other[0] for one, other in pairs), sum(one == other for one, other in pairs)])
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(one[0] for one in found).items())
    print(f"{threads} threads, T={T}, a file of {megabytes:.1f} MB in {precision}.")
    print(f"{len(frames)} frames of {len({frame.shape for frame in frames})} shapes: {verdicts}.\n")
    print(table(["compared with", "the same verdict", "and the same label"], rows))

    picture = load_picture(own[0])
    works = {"a fifth of the frames": frames[::5]}
    for size in [fixed[::-1]] if fixed else TIMED_SIZES:
        works[f"{size[0]}x{size[1]} without a surround"] = [np.asarray(ImageOps.fit(picture, size))] * 5
    timers = {
        f"{name}, {work}": time_per_frame(answer, some)
        for work, some in works.items()
        for name, answer in {"file": from_the_file, **runtimes}.items()
    }
    target = "≤ 1" if fixed else "≤ 1.5"
    report(in_rounds(timers, ROUNDS), [(f"file, {w}", f"{name}, {w}", target) for w in works for name in runtimes])


if __name__ == "__main__":
    main()
