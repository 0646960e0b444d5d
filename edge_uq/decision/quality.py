"""Whether a picture is fit to be judged: exposure, glare and sharpness, measured on the input image."""

import cv2
import numpy as np

from edge_uq.arrays import Flags, Floats, Pixels
from edge_uq.result import Reason

FAULTS = (Reason.TOO_DARK, Reason.TOO_BRIGHT, Reason.GLARE, Reason.BLURRED)
CLIPPED, WHITE = 250, 245
# Twelve-bit data in a 16-bit file stays below level 16; resizing overshoots that a little.
DARKEST_USABLE = 24


def measure(pixels: Pixels) -> Floats:
    """Return (5,): a score for each of FAULTS, where higher is worse, and then the highest level."""
    levels = pixels.reshape(len(pixels), -1)
    highest = int(levels.max())
    clipped = np.count_nonzero(levels >= CLIPPED) if highest >= CLIPPED else 0
    white = cv2.countNonZero(cv2.inRange(pixels, np.full(3, WHITE), np.full(3, 255))) if highest >= WHITE else 0
    # Green at half size: sensor noise and JPEG blocks would pass for detail at full size.
    height, width = pixels.shape[0] // 2, pixels.shape[1] // 2
    whole = cv2.extractChannel(pixels, 1)[: 2 * height, : 2 * width].astype(np.float32)
    green = cv2.resize(whole, (width, height), interpolation=cv2.INTER_AREA)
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


def faults(scores: Floats, thresholds: dict[Reason, float]) -> dict[Reason, Flags]:
    """Return (...) for each of FAULTS, from (..., 5) scores. A nearly black picture is too dark by any threshold."""
    found = {fault: scores[..., place] > thresholds.get(fault, np.inf) for place, fault in enumerate(FAULTS)}
    found[Reason.TOO_DARK] |= scores[..., -1] < DARKEST_USABLE
    return found
