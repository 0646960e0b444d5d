"""`imaging.field_of_view`, as operators that TensorRT accepts too. A channel is (1, 1, height, width)."""

import numpy as np
from onnx import TensorProto

from edge_uq.export.graph.editing import Builder, flag, places
from edge_uq.imaging import field_of_view
from edge_uq.imaging.input_spec import InputSpec, Surround


def extremes(op: Builder, channels: list[str]) -> tuple[str, str]:
    """Return each pixel's darkest and brightest level."""
    return op("Min", *channels), op("Max", *channels)


def field_box(op: Builder, channels: list[str], size: str) -> tuple[str, str]:
    """Return the corner and the size of `field_of_view.field_box`. Like the frame's `size`, each is int64 (x, y)."""
    content, sides = _content(op, *extremes(op, channels)), op("Cast", size, to=TensorProto.FLOAT)
    starts, stops = [], []
    for axis in (0, 1):
        counts = op("Reshape", op("ReduceSum", content, [2 + axis]), [-1])
        stray = op("Mul", op("Gather", sides, 1 - axis), field_of_view.STRAY_SHARE)
        filled, place = op("Greater", counts, stray), places(op, op("Gather", size, axis))
        starts.append(op("ReduceMin", op("Where", filled, place, op("Gather", sides, axis))))
        stops.append(op("Add", op("ReduceMax", op("Where", filled, place, -1.0)), 1.0))
    start, stop = op("Concat", *starts, axis=0), op("Concat", *stops, axis=0)
    found = op("Greater", op("ReduceMin", stop), 0.0)
    corner, extent = op("Where", found, start, 0.0), op("Where", found, op("Sub", stop, start), sides)
    return op("Cast", corner, to=TensorProto.INT64), op("Cast", extent, to=TensorProto.INT64)


def field_mask(op: Builder, spec: InputSpec, darkest: str, brightest: str) -> str:
    """Return `field_of_view.field_mask` of an input image as (1, 1, height, width), with ones where that gives None."""
    if spec.surround is Surround.IGNORE:
        return op("Identity", np.ones((1, 1, spec.height, spec.width)))
    content = _content(op, darkest, brightest)
    # A product with a triangle of ones counts the content between each pixel and one edge.
    across, down = np.tri(spec.width), np.tri(spec.height)
    from_a_side = op("Min", op("MatMul", content, across), op("MatMul", content, across.T))
    from_an_end = op("Min", op("MatMul", down, content), op("MatMul", down.T, content))
    surround, margin = flag(op, "Less", op("Max", from_a_side, from_an_end), 0.5), field_of_view.MARGIN
    for kernel in ([2 * margin + 1, 1], [1, 2 * margin + 1]):
        surround = op("MaxPool", surround, kernel_shape=kernel, pads=[side // 2 for side in kernel] * 2)
    inside = op("Sub", 1.0, surround)
    return op("Max", inside, flag(op, "Less", op("ReduceMean", inside), field_of_view.MIN_FIELD_SHARE))


def _content(op: Builder, darkest: str, brightest: str) -> str:
    """Return 0 for a black pixel if a corner is black, likewise for white, and otherwise 1."""

    def corners(levels: str) -> str:
        return op("Gather", op("Gather", levels, [0, -1], axis=2), [0, -1], axis=3)

    black, white = float(field_of_view.BLACK), float(field_of_view.WHITE)
    above = op("Where", op("Greater", op("ReduceMin", corners(brightest)), black), -1.0, black)
    below = op("Where", op("Less", op("ReduceMax", corners(darkest)), white), 256.0, white)
    return op("Cast", op("And", op("Greater", brightest, above), op("Less", darkest, below)), to=TensorProto.FLOAT)
