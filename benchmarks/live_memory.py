"""What a live stream remembers, and what that costs.

Given the shipped model's labelled images: how often a referred lesion is forgotten, and how often another is taken for
it. No network runs. Given `--frames`: resident memory over 10,000 camera frames, on Linux only.
"""

import argparse
import re
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from filming import SURROUNDS, film, placed_again
from markdown_tables import table

from edge_uq import LiveStream, Predictor
from edge_uq.folders import find_images
from edge_uq.live.change import Scene
from edge_uq.live.memory import MAX_LESIONS
from edge_uq.live.recognition import Appearance

FRAMES, SCENES, FRAMES_PER_SCENE = 10_000, 40, 20
SETTLING = SCENES * FRAMES_PER_SCENE  # By then the stream remembers as many referred lesions as it ever will.
LESIONS = 43 * len(SURROUNDS)
LIGHT, FRAMING = {"gain": 1.25, "cast": 0.1}, {"turn": True, "shift": 0.15, "zoom": 1.25}
CHANGES = {
    "light: a gain of 1.25 and a cast of 10%": (LIGHT, 3),
    "sensor noise of 12 levels": ({}, 12),
    "framing: any turn or flip, a shift of 15% and a zoom of 1.25": (FRAMING, 3),
    "that light and framing, with noise of 8 levels": (LIGHT | FRAMING, 8),
    "the same, with a shift of 30% and a zoom of 1.6": (LIGHT | FRAMING | {"shift": 0.3, "zoom": 1.6}, 8),
}
"""Each has the arguments of `placed_again`, and the noise."""


def appearance(frame: np.ndarray) -> Appearance:
    return Appearance(frame[Scene(frame).field])


def rates(data: Path, count: int) -> str:
    # Imported here, so that the resident memory is that of the runtime alone.
    from live import calibration_lesions, calibration_pictures

    from edge_uq.calibration.evaluation.bootstrap import wilson

    rng, lesions, surrounds = np.random.default_rng(0), calibration_lesions(data), list(SURROUNDS.values())
    # The lesions are dealt out to the surrounds. Each is compared with others under its own, as on one camera.
    pictures = calibration_pictures(lesions, count, rng)
    filmed = [(picture, surrounds[number % len(surrounds)]) for number, picture in enumerate(pictures)]
    firsts = [appearance(film(picture, surround, rng)) for picture, surround in filmed]
    slips = {}
    for name, (change, noise) in CHANGES.items():
        frames = (
            film(placed_again(picture, rng, **change), surround, rng, noise=noise) for picture, surround in filmed
        )
        slips[f"forgotten after {name}"] = [
            not appearance(frame).resembles(first) for frame, first in zip(frames, firsts, strict=True)
        ]
    # Elsewhere a lesion id may stand for a patient.
    pairs = [paths[:2] for paths in lesions if len(paths) > 1 and "ham10000" in paths[0].parts]
    slips["forgotten in another HAM10000 photograph of it"] = [
        not appearance(cv2.imread(second)).resembles(appearance(cv2.imread(first))) for first, second in pairs
    ]
    slips[f"taken for one of {MAX_LESIONS} other lesions"] = [
        any(first.resembles(firsts[number - back * len(surrounds)]) for back in range(1, MAX_LESIONS + 1))
        for number, first in enumerate(firsts)
    ]
    rows = []
    for name, flags in slips.items():
        low, high = wilson(sum(flags) / len(flags), len(flags))
        rows.append([name, f"{sum(flags)} of {len(flags)}", f"{low:.1%} to {high:.1%}"])
    return table(["a lesion is", "lesions", "95% interval"], rows)


def resident() -> float:
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def resident_growth(folder: Path) -> str:
    pictures = [cv2.imread(path) for path in islice(find_images(folder), SCENES)]
    verdicts = 0
    # Every frame is worked on, and the last of each scene gets a verdict.
    with Predictor.reference() as predictor, LiveStream(predictor, channels="bgr", hold=FRAMES_PER_SCENE - 1) as stream:
        for number in range(-SETTLING, FRAMES):
            if number == 0:
                before = resident()
            stream.submit(cv2.resize(pictures[number // FRAMES_PER_SCENE % len(pictures)], (640, 480)), number)
            verdicts += stream.wait().final
        growth = resident() / before - 1
    return f"{before:.0f} MB after {SETTLING} frames; {growth:+.1%} after {FRAMES} more (< 5%); {verdicts} verdicts"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("data", type=Path, nargs="?", help="the shipped model's labelled images")
    given.add_argument("--frames", type=Path, help="a folder of real images; drawn ones get no verdict")
    arguments = parser.parse_args()
    print(rates(arguments.data, LESIONS) if arguments.data else resident_growth(arguments.frames))


if __name__ == "__main__":
    main()
