"""Finding a dermatoscope's field of view within its surround: a black or white ring, or bars."""

from typing import cast

import cv2
import numpy as np
from PIL import Image

from edge_uq.arrays import Flags, Pixels
from edge_uq.imaging.input_spec import Box

BLACK, WHITE = 32, 245
"""A pixel is black when no channel is above the first level, and white when none is below the second."""
MARGIN = 3
"""The pixels beside the surround that resizing has blended with it."""
MIN_FIELD_SHARE = 0.2
"""With less of the input image left, it is a dark or burnt-out picture and has no field of view."""
# Hot pixels and JPEG ringing in a row of the surround.
STRAY_SHARE = 0.005


def field_box(frame: Image.Image) -> Box:
    """Return the frame without the rows and columns at its edges that hold nothing but surround."""
    whole = (0, 0, *frame.size)
    frame = frame if frame.mode == "RGB" else frame.convert("RGB")
    corners = [frame.getpixel((x, y)) for x in (0, frame.width - 1) for y in (0, frame.height - 1)]
    if not (ranges := _surround_ranges([bytes(cast(tuple[int, ...], corner)) for corner in corners])):
        return whole
    content = ~_within(np.asarray(frame), ranges)
    columns, rows = (np.flatnonzero(content.sum(axis, np.int32) > STRAY_SHARE * content.shape[axis]) for axis in (0, 1))
    if not (len(columns) and len(rows)):
        return whole
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1


def field_mask(image: Pixels) -> Flags | None:
    """Return (height, width), true inside the field of view; or None where the whole image is the field.

    The surround reaches each of its pixels from a side and also from the top or bottom. A black lesion or a patch of
    glare that touches one edge does not, so it stays in the field.
    """
    if not (ranges := _surround_ranges([image[y, x].tobytes() for y in (0, -1) for x in (0, -1)])):
        return None
    plain, run = _within(image, ranges), np.logical_and.accumulate
    across = run(plain, 1) | run(plain[:, ::-1], 1)[:, ::-1]
    down = run(plain, 0) | run(plain[::-1], 0)[::-1]
    inside = cv2.dilate((across & down).view(np.uint8), np.ones((2 * MARGIN + 1,) * 2, np.uint8)) == 0
    return inside if inside.mean() >= MIN_FIELD_SHARE else None


def _surround_ranges(corners: list[bytes]) -> list[tuple[int, int]]:
    """Return the ranges of levels that may be surround: black, white, both or neither, as the corners are."""
    return [
        (low, high)
        for low, high in ((0, BLACK), (WHITE, 255))
        if any(low <= min(corner) and max(corner) <= high for corner in corners)
    ]


def _within(image: Pixels, ranges: list[tuple[int, int]]) -> Flags:
    return np.any([cv2.inRange(image, np.full(3, low), np.full(3, high)) for low, high in ranges], axis=0)
