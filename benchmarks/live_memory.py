"""Resident memory over 10,000 camera frames, in a process that holds only the runtime. Linux only."""

import re
from pathlib import Path

import cv2

from edge_uq import LiveStream, Predictor

FRAMES, SETTLING, FRAMES_PER_SCENE = 10_000, 200, 20


def resident() -> float:
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def main() -> None:
    pictures = [cv2.imread(path) for path in sorted((Path(__file__).parents[1] / "examples" / "images").glob("*.jpg"))]
    verdicts = 0
    # Every frame is worked on, and the last of each scene gets a verdict.
    with Predictor.reference() as predictor, LiveStream(predictor, channels="bgr", hold=FRAMES_PER_SCENE - 1) as stream:
        for number in range(-SETTLING, FRAMES):
            if number == 0:
                before = resident()
            stream.submit(cv2.resize(pictures[number // FRAMES_PER_SCENE % len(pictures)], (640, 480)), number)
            verdicts += stream.wait().final
        growth = resident() / before - 1
    print(f"{before:.0f} MB after {SETTLING} frames; {growth:+.1%} after {FRAMES} more (< 5%); {verdicts} verdicts")


if __name__ == "__main__":
    main()
