"""A quick input image of a camera frame, for a provisional answer. Its cost hardly grows with the frame's size."""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from edge_uq.arrays import Pixels
from edge_uq.imaging.field_of_view import field_box
from edge_uq.imaging.input_spec import Box, InputSpec, Surround
from edge_uq.imaging.loading import Channels, InputImage, load_input_image

# A frame with at least twice as many rows and columns is searched for its field of view in every n-th of them.
_SEARCHED_SIDE = 256


class Preview(NamedTuple):
    image: InputImage
    """Its `frame` and `magnification` are those of the true frame, and it has no hash."""
    shown: Box
    """The part of the frame that the network is shown."""


def preview(frame: Pixels, spec: InputSpec, channels: Channels) -> Preview:
    """Return nearly what `load_input_image` gives, from a copy of the field of view at twice the input's size."""
    left, top, right, bottom = _field(frame) if spec.surround is Surround.CROP else (0, 0, *frame.shape[1::-1])
    field, size = frame[top:bottom, left:right], (right - left, bottom - top)
    placement = spec.place(size)
    (x0, y0, x1, y1), magnification = placement.source, placement.magnification
    # Twice the input's size keeps the bundle's own filter in charge of sharpness. A smaller gain is not worth a copy.
    if (scale := 2 * magnification) < 0.7:
        field = _reduced(field, max(1, round(size[0] * scale)), max(1, round(size[1] * scale)))
    already_cut = spec.model_copy(update={"surround": Surround.IGNORE})
    image = load_input_image(field, already_cut, channels, identify=False)
    shown = (left + round(x0), top + round(y0), left + round(x1), top + round(y1))
    return Preview(replace(image, frame=size, magnification=magnification), shown)


def _field(frame: Pixels) -> Box:
    """Return the field of view, with each edge less than one step from `field_box`'s on the whole frame."""
    height, width = frame.shape[:2]
    step = max(1, min(height, width) // _SEARCHED_SIDE)
    columns, rows = width // step, height // step
    # The order of the channels does not matter to black or white.
    left, top, right, bottom = field_box(
        Image.fromarray(cv2.resize(frame, (columns, rows), None, 0, 0, cv2.INTER_NEAREST))
    )
    return left * width // columns, top * height // rows, right * width // columns, bottom * height // rows


def _reduced(pixels: Pixels, width: int, height: int) -> Pixels:
    # Averaging is fast only when it halves. The last step is by less than half, so it skips no pixel either.
    while pixels.shape[1] >= 2 * width and pixels.shape[0] >= 2 * height:
        pixels = np.asarray(cv2.resize(pixels, None, None, 0.5, 0.5, cv2.INTER_AREA))
    return np.asarray(cv2.resize(pixels, (width, height)))
