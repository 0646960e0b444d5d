"""Whether a picture is fit to be judged: exposure, glare and sharpness, measured on the working square."""

import cv2
import numpy as np

from edge_uq.arrays import Floats, Square
from edge_uq.result import Reason

FAULTS = (Reason.TOO_DARK, Reason.TOO_BRIGHT, Reason.GLARE, Reason.BLURRED)
CLIPPED, WHITE = 250, 245
# Twelve-bit data in a 16-bit file stays below level 16; resizing overshoots that a little.
DARKEST_USABLE = 24


def measure(square: Square) -> Floats:
    """A score for each of FAULTS, where higher is worse, and then the highest level."""
    levels = square.reshape(len(square), -1)
    highest = int(levels.max())
    clipped = np.count_nonzero(levels >= CLIPPED) if highest >= CLIPPED else 0
    white = cv2.countNonZero(cv2.inRange(square, np.full(3, WHITE), np.full(3, 255))) if highest >= WHITE else 0
    # Green at half size: sensor noise and JPEG blocks would pass for detail at full size.
    side = len(square) // 2
    whole = cv2.extractChannel(square, 1)[: 2 * side, : 2 * side].astype(np.float32)
    green = cv2.resize(whole, (side, side), interpolation=cv2.INTER_AREA)
    middle = 2 * green[1:-1, 1:-1]
    # Second differences across, down and along both diagonals. Motion blurs only one of them.
    pairs = (
        (green[1:-1, :-2], green[1:-1, 2:]),
        (green[:-2, 1:-1], green[2:, 1:-1]),
        (green[:-2, :-2], green[2:, 2:]),
        (green[:-2, 2:], green[2:, :-2]),
    )
    detail = min(cv2.norm(cv2.add(*pair), middle, cv2.NORM_L1) for pair in pairs) / middle.size
    mean = cv2.norm(levels, cv2.NORM_L1) / levels.size
    return np.array([-mean, clipped / levels.size, 3 * white / levels.size, -detail, highest])


def faults(scores: Floats, limits: dict[Reason, float]) -> list[Reason]:
    """A nearly black picture is too dark whatever the limits, and also where there are none."""
    found = {fault: fault in limits and score > limits[fault] for fault, score in zip(FAULTS, scores, strict=False)}
    found[Reason.TOO_DARK] |= scores[-1] < DARKEST_USABLE
    return [fault for fault in FAULTS if found[fault]]
