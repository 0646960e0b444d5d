"""`imaging.field_of_view`, as operators that TensorRT accepts too."""

import numpy as np

from edge_uq.export.standalone.values import Value, op, places
from edge_uq.imaging.field_of_view import BLACK, MARGIN, MIN_FIELD_SHARE, STRAY_SHARE, WHITE
from edge_uq.imaging.input_spec import InputSpec, Surround


def field_box(channels: list[Value], size: Value) -> tuple[Value, Value]:
    """Return the corner and the size of `field_of_view.field_box`, from a frame's three (width, height) channels.

    Like the frame's `size`, each is int64 (x, y).
    """
    content, sides = _content(channels, axes=(0, 1)), size.as_float()
    starts, stops = [], []
    for axis in (0, 1):
        filled = op("ReduceSum", content, [1 - axis], keepdims=0) > sides[1 - axis] * STRAY_SHARE
        place = places(size[axis])
        starts.append(op("Where", filled, place, sides[axis]).min())
        stops.append(op("Where", filled, place, -1.0).max() + 1)
    start, stop = op("Concat", *starts, axis=0), op("Concat", *stops, axis=0)
    found = stop.min() > 0
    return op("Where", found, start, 0.0).as_int(), op("Where", found, stop - start, sides).as_int()


def field_mask(channels: list[Value], spec: InputSpec) -> Value:
    """Return `field_of_view.field_mask` in a channel's shape, (1, 1, height, width). It is all ones for None."""
    if spec.surround is Surround.IGNORE:
        return channels[0].constant(np.ones((1, 1, spec.height, spec.width)))
    content = _content(channels, axes=(2, 3))
    # A product with a triangle of ones counts the content between each pixel and one edge.
    across, down = np.tri(spec.width), np.tri(spec.height)
    from_a_side = op("Min", content @ across, content @ across.T)
    from_an_end = op("Min", down @ content, down.T @ content)
    surround = (op("Max", from_a_side, from_an_end) < 0.5).as_float()
    for kernel in ([2 * MARGIN + 1, 1], [1, 2 * MARGIN + 1]):
        surround = op("MaxPool", surround, kernel_shape=kernel, pads=[side // 2 for side in kernel] * 2)
    inside = 1 - surround
    return inside.at_least((inside.mean() < MIN_FIELD_SHARE).as_float())


def _content(channels: list[Value], axes: tuple[int, int]) -> Value:
    """Return 0 for a black pixel if a corner is black, likewise for white, and otherwise 1.

    The channels are uint8 or float32, with the picture's sides along the `axes`.
    """
    red, green, blue = channels
    ends = [op("Gather", channel, [0, -1], axis=axes[0]) for channel in channels]
    corners = [op("Gather", end, [0, -1], axis=axes[1]).as_float() for end in ends]
    has_black, has_white = op("Max", *corners).min() <= BLACK, op("Min", *corners).max() >= WHITE
    lowest = op("CastLike", op("Where", has_black, BLACK + 1.0, 0.0), red)
    highest = op("CastLike", op("Where", has_white, WHITE - 1.0, 255.0), red)
    not_black = (red >= lowest) | (green >= lowest) | (blue >= lowest)
    not_white = (red <= highest) | (green <= highest) | (blue <= highest)
    return (not_black & not_white).as_float()
