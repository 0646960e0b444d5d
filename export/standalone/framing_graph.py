"""`InputSpec` and `load_input_image`, from a frame of any size to the input image, as operators for TensorRT too.

No tensor's shape depends on the pixels. The field of view, the cut and the padding only move windows of a set length
along the frame's sides, and the weights within them. Sizes and corners are (2,): across, and then down.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from edge_uq.export.graph.editing import Builder, flag, places
from edge_uq.export.standalone.field_graph import field_box
from edge_uq.export.standalone.rounding_graph import rounded_product, rounded_quotient, walk_residues
from edge_uq.imaging import input_spec, tensor_resize
from edge_uq.imaging.input_spec import Fit, InputSpec, Interpolation, ResizeThenCrop, Surround

MAX_SIDE = 16384
"""A longer side is cut to this, and the frame is marked as oversized."""
_ANY_SIZE = ("height", "width")
# The resized pixels that share one window of the frame.
_BLOCK = 12
_REACH = {Interpolation.NEAREST: 1, Interpolation.BILINEAR: 1, Interpolation.BICUBIC: 2, Interpolation.LANCZOS: 3}
_FLOAT, _INT = TensorProto.FLOAT, TensorProto.INT64
_PILLOW_BITS = 22


class Framed(NamedTuple):
    """The graph's `InputImage`."""

    planes: str
    """float32 (1, 3, height, width), in whole levels."""
    frame: str
    """float32 (2,): the size of the frame that was fitted, which is the picture or its field of view."""
    magnification: str
    """float32 (1,)"""
    oversized: str
    """float32 (1,): 1 if part of the frame was dropped unseen."""


class _Placement(NamedTuple):
    """Along each side, `length` pixels from `start` are resized to `resized`, of which `shown` from `cut` are kept."""

    start: str
    length: str
    resized: str
    cut: str
    shown: str


class _Side(NamedTuple):
    """One side of the frame, and where the field of view lies along it. Each is an int64 scalar."""

    pixels: str
    corner: str
    field: str
    window: str
    """As many neighbouring pixels as a block of resized ones can be made from, wherever the field lies."""


def add_framing(op: Builder, spec: InputSpec, fixed: tuple[int, int] | None = None) -> Framed:
    """Add the input `image`, a uint8 frame of any or a `fixed` (height, width), and return what `spec` makes of it."""
    op.graph.input.append(helper.make_tensor_value_info("image", TensorProto.UINT8, [*(fixed or _ANY_SIZE), 3]))
    # Bytes are faster to move and compare, but TensorRT allows no operator on uint8 except the Cast.
    levels = "image" if fixed else op("Cast", "image", to=_FLOAT)
    longest = op("ReduceMax", op("Cast", op("Shape", levels), to=_FLOAT))
    if not fixed:
        levels = op("Slice", levels, [0, 0], [MAX_SIDE, MAX_SIDE], [0, 1])
    size = op("Gather", op("Shape", levels), [1, 0])
    columns = op("Transpose", op("Reshape", levels, [0, -1]), perm=[1, 0])
    columns = op("Reshape", columns, op("Concat", [-1, 3], op("Gather", size, [1]), axis=0))
    corner, frame = op("Mul", size, 0), size
    if spec.surround is Surround.CROP:
        corner, frame = field_box(op, [op("Gather", columns, [channel], axis=1) for channel in range(3)], size)

    target = _pair(op, spec.width, spec.height)
    if spec.two_steps:
        placed = _two_steps(op, frame, target, spec.two_steps, spec.fit)
    else:
        placed = _FITS[spec.fit](op, frame, target)
    sides = _Side(size, corner, frame, _windows(op, spec, size))

    def resized(lines: str, axis: int, outputs: int) -> tuple[str, str]:
        placement, side = ([op("Gather", part, axis) for part in parts] for parts in (placed, sides))
        return _resized(op, spec, lines, _Placement(*placement), _Side(*side), outputs)

    # Pillow rounds after each pass. It resizes the width first, unless a new release meets a very tall frame.
    narrowed, shown_columns = resized(op("Reshape", columns, [0, -1]), 0, spec.width)
    rows = op("Transpose", op("Reshape", narrowed, [3 * spec.width, -1]), perm=[1, 0])
    pixels, shown_rows = resized(rows, 1, spec.height)
    planes = op("Transpose", op("Reshape", pixels, [1, *spec.shape]), perm=[0, 3, 1, 2])
    if spec.fit is Fit.PAD or spec.two_steps:
        shown = op("And", shown_rows, op("Transpose", shown_columns, perm=[1, 0]))
        planes = op("Where", shown, planes, np.array(spec.fill, float).reshape(1, 3, 1, 1))
    magnification = op("ReduceMax", _ratio(op, placed.resized, placed.length))
    return Framed(planes, op("Cast", frame, to=_FLOAT), magnification, flag(op, "Greater", longest, MAX_SIDE))


def _windows(op: Builder, spec: InputSpec, size: str) -> str:
    """Return each side's `window`. A field that fills the frame is shrunk the most, so it needs the widest."""
    first_step, span = spec.two_steps or spec, _BLOCK + 2 * _REACH[spec.interpolation]
    widest = op("Div", op("Mul", size, span), [first_step.width, first_step.height])
    if spec.fit is Fit.PAD:
        # Both sides shrink as much as the one that must shrink more.
        widest = op("Max", widest, _swapped(op, widest))
    return op("Min", op("Add", op("Max", widest, span), 2), size)


def _resized(
    op: Builder, spec: InputSpec, lines: str, placement: _Placement, side: _Side, outputs: int
) -> tuple[str, str]:
    """Return (side, N) lines as float32 (outputs, N) in whole levels, and (outputs, 1) that is false for padding."""
    number = op("Sub", np.arange(outputs)[:, None], op("Div", op("Sub", outputs, placement.shown), 2))
    kept = op("Min", op("Max", number, 0), op("Sub", placement.shown, 1))
    uncut = op("Add", kept, placement.cut)
    place = _window(op, spec, placement, side, op("Gather", uncut, np.arange(outputs) // _BLOCK * _BLOCK))
    weights = _weights(op, spec, placement, side, uncut, place)
    sources = op("Min", op("Add", op("Cast", place, to=_INT), side.corner), op("Sub", side.pixels, 1))
    # One product for all blocks takes twice as long, since its operands no longer fit the cache.
    blocks = []
    for first in range(0, outputs, _BLOCK):
        near = op("Cast", op("Gather", lines, op("Gather", sources, first)), to=_FLOAT)
        blocks.append(op("MatMul", op("Slice", weights, [first], [first + _BLOCK], [0]), near))
    levels = op("Clip", op("Floor", op("Add", op("Concat", *blocks, axis=0), 0.5)), 0.0, 255.0)
    return levels, op("Equal", number, kept)


def _window(op: Builder, spec: InputSpec, placement: _Placement, side: _Side, number: str) -> str:
    """Return (N, window) places in the field of view, from the first that each of (N, 1) resized pixels may need."""
    scale = _ratio(op, placement.length, placement.resized)
    centre = op("Mul", op("Add", op("Cast", number, to=_FLOAT), 0.5), scale)
    first = op("Floor", op("Sub", centre, op("Mul", op("Max", scale, 1.0), float(_REACH[spec.interpolation]))))
    return op("Add", op("Relu", op("Add", first, op("Cast", placement.start, to=_FLOAT))), places(op, side.window))


def _pair(op: Builder, across: int, down: int) -> str:
    return op("Identity", [across, down])


def _ratio(op: Builder, above: str, below: str) -> str:
    return op("Div", op("Cast", above, to=_FLOAT), op("Cast", below, to=_FLOAT))


def _swapped(op: Builder, pair: str) -> str:
    return op("Gather", pair, [1, 0])


def _scaled(op: Builder, sides: str, above: str, below: str) -> str:
    """Return the sides times the smaller of the two ratios `above / below`, in whole pixels."""
    crossed = op("Mul", above, _swapped(op, below))
    # Not Where, which TensorRT cannot build for a square target's two equal constants.
    first_is_larger = op("Greater", op("Gather", crossed, [0]), op("Gather", crossed, [1]))
    above, below = (op("Gather", pair, op("Cast", first_is_larger, to=_INT)) for pair in (above, below))
    return op("Max", rounded_product(op, sides, above, below), 1)


def _crop(op: Builder, frame: str, target: str) -> _Placement:
    length = _scaled(op, target, frame, target)
    return _Placement(op("Div", op("Sub", frame, length), 2), length, target, _pair(op, 0, 0), target)


def _squash(op: Builder, frame: str, target: str) -> _Placement:
    return _Placement(_pair(op, 0, 0), frame, target, _pair(op, 0, 0), target)


def _pad(op: Builder, frame: str, target: str) -> _Placement:
    return _squash(op, frame, _scaled(op, frame, target, frame))


_FITS: dict[Fit, Callable[[Builder, str, str], _Placement]] = {Fit.CROP: _crop, Fit.SQUASH: _squash, Fit.PAD: _pad}


def _two_steps(op: Builder, frame: str, target: str, steps: ResizeThenCrop, fit: Fit) -> _Placement:
    def quotient(above: str, below: str | int, rounded: bool) -> str:
        return rounded_quotient(op, above, below) if rounded else op("Div", above, below)

    resized = _pair(op, steps.width, steps.height)
    if fit is not Fit.SQUASH:
        # Each side, were the other one held. To cover is to take the larger, and to fit within the smaller.
        free = quotient(op("Mul", frame, _swapped(op, resized)), _swapped(op, frame), steps.round_size)
        resized = op("Max" if fit is Fit.CROP else "Min", resized, op("Max", free, 1))
    shown = op("Min", resized, target)
    cut = quotient(op("Sub", resized, shown), 2, steps.round_offset)
    return _Placement(_pair(op, 0, 0), frame, resized, cut, shown)


def _exact_weights(op: Builder, spec: InputSpec, placement: _Placement, side: _Side, number: str, place: str) -> str:
    """Return the weight of each `place` of a window in the resized pixels that have these (N, 1) numbers."""
    # A centre's whole part is found in integers: far into a large frame, float32 has few digits left for the rest.
    above, below = op("Mul", op("Add", op("Mul", number, 2), 1), placement.length), op("Mul", placement.resized, 2)
    whole = op("Div", above, below)
    rest = op("Sub", above, op("Mul", whole, below))
    if spec.interpolation is Interpolation.NEAREST:
        whole = op("Sub", whole, _falls_short(op, spec, placement, number, rest))
    apart = op("Sub", place, op("Cast", op("Add", whole, placement.start), to=_FLOAT))
    if spec.interpolation is Interpolation.NEAREST:
        return flag(op, "Equal", apart, 0)
    apart = op("Abs", op("Add", apart, _ratio(op, op("Sub", placement.resized, rest), below)))
    distance = op("Div", apart, op("Max", _ratio(op, placement.length, placement.resized), 1.0))
    in_field = flag(op, "Less", place, op("Cast", side.field, to=_FLOAT))
    weights = op("Mul", _FILTERS[spec.interpolation](op, distance), in_field)
    return op("Div", weights, op("ReduceSum", weights, [1]))


def _weights(op: Builder, spec: InputSpec, placement: _Placement, side: _Side, number: str, place: str) -> str:
    """Return `_exact_weights`, rounded to as many bits as the resizing library keeps."""
    weights, unit = _exact_weights(op, spec, placement, side, number, place), op("Identity", 2.0**_PILLOW_BITS)
    if spec.two_steps and spec.two_steps.as_tensor and spec.interpolation in tensor_resize.FILTERS:
        # The largest weight must fit an int16. It is often at an edge, which may have been cut off.
        ends = op("Mul", op("Sub", placement.resized, 1), [[0], [1]])
        at_ends = _exact_weights(op, spec, placement, side, ends, _window(op, spec, placement, side, ends))
        both = op("Concat", weights, at_ends, axis=0)
        units = 2.0 ** np.arange(_PILLOW_BITS + 1)
        fits = flag(op, "Less", op("Mul", op("ReduceMax", both, keepdims=0), units), 2**15 - 0.5)
        unit = op("ReduceMax", op("Mul", fits, units))
    return op("Div", op("Floor", op("Add", op("Mul", weights, unit), 0.5)), unit)


def _falls_short(op: Builder, spec: InputSpec, placement: _Placement, number: str, rest: str) -> str:
    """Return 1 where a centre lies on a pixel's edge, and Pillow, which adds up its steps in doubles, stops short."""
    count = input_spec.MAX_RESIZED_SIDE if spec.two_steps else max(spec.height, spec.width)
    drift = walk_residues(op, placement.start, placement.length, placement.resized, count)
    short = op("Less", op("Gather", drift, op("Min", number, count - 1)), 0)
    return op("Cast", op("And", op("And", short, op("Equal", rest, 0)), op("Less", number, count)), to=_INT)


def _triangle(op: Builder, x: str) -> str:
    return op("Relu", op("Sub", 1.0, x))


def _cubic(op: Builder, x: str) -> str:
    """Keys' cubic with a = -0.5. Each of its two pieces is 0 at the ends to which its distance is clipped."""
    near, far = op("Min", x, 1.0), op("Sub", 2.0, op("Clip", x, 1.0, 2.0))
    inner = op("Add", op("Mul", op("Sub", op("Mul", near, 1.5), 2.5), op("Mul", near, near)), 1.0)
    return op("Add", inner, op("Mul", op("Mul", op("Sub", far, 1.0), 0.5), op("Mul", far, far)))


def _lanczos(op: Builder, x: str) -> str:
    angle = op("Mul", op("Clip", x, 1e-6, 3.0), math.pi)
    lobes = op("Div", op("Mul", op("Sin", angle), op("Sin", op("Div", angle, 3.0))), op("Mul", angle, angle))
    return op("Mul", op("Mul", lobes, 3.0), flag(op, "Less", x, 3))


_FILTERS = {Interpolation.BILINEAR: _triangle, Interpolation.BICUBIC: _cubic, Interpolation.LANCZOS: _lanczos}
