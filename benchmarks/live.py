"""The live stream on the shipped model's calibration split: cuts that go unnoticed, verdicts that last, and its speed.

The camera is simulated from still photographs.
"""

import argparse
import json
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
from filming import SURROUNDS, Surround, film, on_skin, plain_skin
from markdown_tables import table
from timers import in_rounds, report, timer

from edge_uq import LiveStream, Predictor, Verdict
from edge_uq.bundle import locations
from edge_uq.data.datasets import read_labelled
from edge_uq.live.change import Scene

SPANS = (0.3, 0.12)
HANDS = {
    "noise of 8 levels": {"noise": 8},
    "shake of 1%": {"shake": 0.01, "flicker": 0.01},
    "shake of 2%": {"shake": 0.02, "flicker": 0.02},
}
RATE = 30
SMALL, LARGE = "600x450", "1920x1080"


def calibration_lesions(data: Path) -> list[list[Path]]:
    """Return the photographs of each lesion that calibrated the shipped model."""
    names = json.loads((locations.shipped("run") / "run.json").read_text())["split"]["calibration"]
    chosen, lesions = {Path(name).name for name in names}, {}
    for example in read_labelled(data):
        if example.path.name in chosen:
            lesions.setdefault(example.lesion or example.name, []).append(example.path)
    return list(lesions.values())


def calibration_pictures(lesions: list[list[Path]], count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return one photograph each of `count` of the lesions, in RGB."""
    return [cv2.imread(lesions[number][-1], cv2.IMREAD_COLOR_RGB) for number in rng.permutation(len(lesions))[:count]]


def count(flags: list[bool]) -> str:
    return f"{sum(flags)} of {len(flags)}"


def unnoticed_cuts(pictures: list[np.ndarray], rng: np.random.Generator) -> str:
    """The hard cuts put both lesions, shrunk, at the same place on the very same skin."""
    pairs = {"whole photographs": list(pairwise(pictures))}
    for span in SPANS:
        pairs[f"same skin, {span:.0%} of the field"] = [
            [on_skin(lesion, plain_skin(pictures[number - 1]), span) for lesion in pair]
            for number, pair in enumerate(pairwise(pictures))
        ]

    def unnoticed(own: list, surround: Surround) -> str:
        return count([Scene(film(a, surround, rng)).shows_in(film(b, surround, rng), closely=True) for a, b in own])

    rows = [[name, *(unnoticed(own, surround) for own in pairs.values())] for name, surround in SURROUNDS.items()]
    return table(["cuts that leave an accept on show", *pairs], rows)


def lasting_verdicts(predictor: Predictor, pictures: list[np.ndarray], rng: np.random.Generator) -> str:
    """Count the clips of one second whose verdict comes after the default half second, and stays to the end."""

    def lasts(picture: np.ndarray, surround: Surround, hand: dict[str, float]) -> bool | None:
        with LiveStream(predictor, method="single") as stream:
            for number in range(RATE):
                stream.submit(film(picture, surround, rng, **hand), number / RATE)
                if number == RATE // 2:
                    early = stream.wait()
            last = stream.wait()
        # A picture that is sent back gets no verdict, however still it is.
        if early.result.verdict is Verdict.RETAKE:
            return None
        return early.final and last is early

    rows = []
    for name in ("none", "black ring, 90% of the height", "white ring, 70%"):
        found = ([lasts(picture, SURROUNDS[name], hand) for picture in pictures] for hand in HANDS.values())
        rows.append([name, *(count([one for one in own if one is not None]) for own in found)])
    return table(["verdicts that come and stay", *HANDS], rows)


def speed(predictor: Predictor, picture: np.ndarray, rounds: int) -> None:
    def answer(stream: LiveStream, frames: list[np.ndarray], _: int) -> None:
        """Each frame differs from the one before, which is the most work for `submit`."""
        frames.reverse()
        stream.submit(frames[0])
        stream.wait()

    def look(frame: np.ndarray, scene: Scene, _: int) -> None:
        scene.shows_in(frame.copy())

    timers, ratios = {}, []
    with ExitStack() as streams:
        for kind in "", " in a black ring":
            for name in SMALL, LARGE:
                width, height = map(int, name.split("x"))
                frame = cv2.resize(picture[..., ::-1], (width, height), interpolation=cv2.INTER_CUBIC)
                if kind:
                    frame *= cv2.circle(np.zeros_like(frame), (width // 2, height // 2), height * 9 // 20, (1,) * 3, -1)
                stream = streams.enter_context(LiveStream(predictor, channels="bgr", hold=1e9))
                timers[f"provisional, {name}{kind}"] = timer(partial(answer, stream, [frame, frame // 2]), 6)
            timers[f"copy and compare a still frame, {LARGE}{kind}"] = timer(partial(look, frame, Scene(frame)), 6)
            ratios.append((f"provisional, {LARGE}{kind}", f"provisional, {SMALL}{kind}", "at most 2"))
        report(in_rounds(timers, rounds), ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the shipped model's labelled images")
    parser.add_argument("--cuts", type=int, default=300)
    parser.add_argument("--clips", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=10)
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    pictures = calibration_pictures(calibration_lesions(arguments.data), max(arguments.cuts + 1, arguments.clips), rng)
    print(unnoticed_cuts(pictures[: arguments.cuts + 1], rng))
    with Predictor.reference() as predictor:
        print(lasting_verdicts(predictor, pictures[: arguments.clips], rng))
        speed(predictor, pictures[0], arguments.rounds)


if __name__ == "__main__":
    main()
