"""`imaging.field_of_view`, as operators that TensorRT accepts too."""

from functools import partial, reduce

import numpy as np
from onnx import TensorProto

from edge_uq.export.graph.editing import Builder, flag, places
from edge_uq.imaging import field_of_view
from edge_uq.imaging.input_spec import InputSpec, Surround


def field_box(op: Builder, channels: list[str], size: str) -> tuple[str, str]:
    """Return the corner and the size of `field_of_view.field_box`, from a frame's three (width, 1, height) channels.

    Like the frame's `size`, each is int64 (x, y).
    """
    content, sides = _content(op, channels, axes=(0, 2)), op("Cast", size, to=TensorProto.FLOAT)
    starts, stops = [], []
    for axis, summed in ((0, [1, 2]), (1, [0, 1])):
        counts = op("ReduceSum", content, summed, keepdims=0)
        stray = op("Mul", op("Gather", sides, 1 - axis), field_of_view.STRAY_SHARE)
        filled, place = op("Greater", counts, stray), places(op, op("Gather", size, axis))
        starts.append(op("ReduceMin", op("Where", filled, place, op("Gather", sides, axis))))
        stops.append(op("Add", op("ReduceMax", op("Where", filled, place, -1.0)), 1.0))
    start, stop = op("Concat", *starts, axis=0), op("Concat", *stops, axis=0)
    found = op("Greater", op("ReduceMin", stop), 0.0)
    corner, extent = op("Where", found, start, 0.0), op("Where", found, op("Sub", stop, start), sides)
    return op("Cast", corner, to=TensorProto.INT64), op("Cast", extent, to=TensorProto.INT64)


def field_mask(op: Builder, spec: InputSpec, channels: list[str]) -> str:
    """Return `field_of_view.field_mask` of an input image, with ones where that gives None.

    It is (1, 1, height, width), as each of the three channels is.
    """
    if spec.surround is Surround.IGNORE:
        return op("Identity", np.ones((1, 1, spec.height, spec.width)))
    content = _content(op, channels, axes=(2, 3))
    # A product with a triangle of ones counts the content between each pixel and one edge.
    across, down = np.tri(spec.width), np.tri(spec.height)
    from_a_side = op("Min", op("MatMul", content, across), op("MatMul", content, across.T))
    from_an_end = op("Min", op("MatMul", down, content), op("MatMul", down.T, content))
    surround, margin = flag(op, "Less", op("Max", from_a_side, from_an_end), 0.5), field_of_view.MARGIN
    for kernel in ([2 * margin + 1, 1], [1, 2 * margin + 1]):
        surround = op("MaxPool", surround, kernel_shape=kernel, pads=[side // 2 for side in kernel] * 2)
    inside = op("Sub", 1.0, surround)
    return op("Max", inside, flag(op, "Less", op("ReduceMean", inside), field_of_view.MIN_FIELD_SHARE))


def _content(op: Builder, channels: list[str], axes: tuple[int, int]) -> str:
    """Return 0 for a black pixel if a corner is black, likewise for white, and otherwise 1.

    The channels are uint8 or float32, with the picture's sides along the `axes`.
    """

    def any_channel(comparison: str, level: str) -> str:
        level = op("CastLike", level, channels[0])
        return reduce(partial(op, "Or"), [op(comparison, channel, level) for channel in channels])

    corners = [op("Gather", op("Gather", one, [0, -1], axis=axes[0]), [0, -1], axis=axes[1]) for one in channels]
    corners = [op("Cast", corner, to=TensorProto.FLOAT) for corner in corners]
    black, white = float(field_of_view.BLACK), float(field_of_view.WHITE)
    lowest = op("Where", op("Greater", op("ReduceMin", op("Max", *corners), keepdims=0), black), 0.0, black + 1)
    highest = op("Where", op("Less", op("ReduceMax", op("Min", *corners), keepdims=0), white), 255.0, white - 1)
    content = op("And", any_channel("GreaterOrEqual", lowest), any_channel("LessOrEqual", highest))
    return op("Cast", content, to=TensorProto.FLOAT)
