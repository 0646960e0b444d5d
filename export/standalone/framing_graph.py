"""`InputSpec` and `load_input_image`, from a frame of any size to the input image, as operators for TensorRT too.

No tensor's shape depends on the pixels. The field of view, the cut and the padding only move windows of a set length
along the frame's sides, and the weights within them. Sizes and corners are (2,): across, and then down.
"""

import math
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from edge_uq.export.graph.editing import Builder
from edge_uq.export.standalone.field_graph import field_box
from edge_uq.export.standalone.rounding_graph import rounded_product, rounded_quotient, walk_residues
from edge_uq.export.standalone.values import Value, op, places
from edge_uq.imaging import input_spec, tensor_resize
from edge_uq.imaging.input_spec import Fit, InputSpec, Interpolation, ResizeThenCrop, Surround

MAX_SIDE = 16384
"""A longer side is cut to this, and the frame is never accepted."""
# The resized pixels that share one window of the frame.
_BLOCK = 12
_REACH = {Interpolation.NEAREST: 1, Interpolation.BILINEAR: 1, Interpolation.BICUBIC: 2, Interpolation.LANCZOS: 3}
_PILLOW_BITS = 22
_SWAPPED = [1, 0]


class Framed(NamedTuple):
    """The graph's `InputImage`."""

    planes: Value
    """float32 (1, 3, height, width), in whole levels."""
    frame: Value
    """float32 (2,): the size of the frame that was fitted, which is the picture or its field of view."""
    magnification: Value
    """float32 (1,)"""
    longest_side: Value
    """float32 (1,): of the frame as it was given."""


class _Placement(NamedTuple):
    """Along each side, `length` pixels from `start` are resized to `resized`, of which `shown` from `cut` are kept."""

    start: Value
    length: Value
    resized: Value
    cut: Value
    shown: Value


class _Side(NamedTuple):
    """One side of the frame, and where the field of view lies along it. Each is an int64 scalar."""

    pixels: Value
    corner: Value
    field: Value
    window: Value
    """As many neighbouring pixels as a block of resized ones can be made from, wherever the field lies."""


def add_framing(builder: Builder, spec: InputSpec, fixed: tuple[int, int] | None = None) -> Framed:
    """Add the input `image`, a uint8 frame of any or a `fixed` (height, width), and return what `spec` makes of it."""
    shape: list[str | int] = [*fixed, 3] if fixed else ["height", "width", 3]
    builder.graph.input.append(helper.make_tensor_value_info("image", TensorProto.UINT8, shape))
    given = levels = Value(builder, "image", is_float=False)
    if not fixed:
        # Bytes are faster to move and compare, but TensorRT allows no operator on them except the Cast.
        given = given.as_float()
        levels = op("Slice", given, [0, 0], [MAX_SIDE, MAX_SIDE], [0, 1])
    size = op("Shape", levels)[_SWAPPED]
    # (width, 3 * height). With the channels as an axis, ONNX Runtime would move the Transpose to a slower place.
    columns = op("Reshape", _transposed(levels.reshape(0, -1)), size * [1, 3])
    corner, frame = size * 0, size
    if spec.surround is Surround.CROP:
        channels = [op("Slice", columns, size[[1]] * one, size[[1]] * (one + 1), [1]) for one in range(3)]
        corner, frame = field_box(channels, size)

    target = size.constant([spec.width, spec.height])
    placed = _two_steps(frame, target, spec.two_steps, spec.fit) if spec.two_steps else _FITS[spec.fit](frame, target)
    sides = _Side(size, corner, frame, _windows(spec, size))

    def resized(lines: Value, axis: int, outputs: int) -> tuple[Value, Value]:
        placement, side = _Placement(*(part[axis] for part in placed)), _Side(*(part[axis] for part in sides))
        return _resized(spec, lines, placement, side, outputs)

    # Pillow rounds after each pass. It resizes the width first, unless a new release meets a very tall frame.
    narrowed, shown_columns = resized(columns, 0, spec.width)
    pixels, shown_rows = resized(_transposed(narrowed.reshape(3 * spec.width, -1)), 1, spec.height)
    planes = op("Transpose", pixels.reshape(1, *spec.shape), perm=[0, 3, 1, 2])
    if spec.fit is Fit.PAD or spec.two_steps:
        fill = np.array(spec.fill, float).reshape(1, 3, 1, 1)
        planes = op("Where", shown_rows & _transposed(shown_columns), planes, fill)
    magnification = (placed.resized.as_float() / placed.length.as_float()).max()
    return Framed(planes, frame.as_float(), magnification, op("Shape", given).as_float().max())


def _transposed(matrix: Value) -> Value:
    # ONNX Runtime's mobile checker fails on a Transpose without `perm`.
    return op("Transpose", matrix, perm=_SWAPPED)


def _scaled(sides: Value, above: Value, below: Value) -> Value:
    """Return the sides times the smaller of the two ratios `above / below`, in whole pixels."""
    crossed = above * below[_SWAPPED]
    # Not Where, which TensorRT cannot build for a square target's two equal constants.
    smaller = (crossed[[0]] > crossed[[1]]).as_int()
    return rounded_product(sides, above[smaller], below[smaller]).at_least(1)


def _crop(frame: Value, target: Value) -> _Placement:
    length = _scaled(target, frame, target)
    return _Placement((frame - length) // 2, length, target, frame.constant([0, 0]), target)


def _squash(frame: Value, target: Value) -> _Placement:
    return _Placement(frame.constant([0, 0]), frame, target, frame.constant([0, 0]), target)


def _pad(frame: Value, target: Value) -> _Placement:
    return _squash(frame, _scaled(frame, target, frame))


_FITS = {Fit.CROP: _crop, Fit.SQUASH: _squash, Fit.PAD: _pad}


def _two_steps(frame: Value, target: Value, steps: ResizeThenCrop, fit: Fit) -> _Placement:
    resized = frame.constant([steps.width, steps.height])
    if fit is not Fit.SQUASH:
        # Each side, were the other one held. To cover is to take the larger, and to fit within the smaller.
        above, below = frame * resized[_SWAPPED], frame[_SWAPPED]
        free = rounded_quotient(above, below) if steps.round_size else above // below
        resized = op("Max" if fit is Fit.CROP else "Min", resized, free.at_least(1))
    shown = resized.at_most(target)
    cut = rounded_quotient(resized - shown, 2) if steps.round_offset else (resized - shown) // 2
    return _Placement(frame.constant([0, 0]), frame, resized, cut, shown)


def _windows(spec: InputSpec, size: Value) -> Value:
    """Return each side's `window`. A field that fills the frame is shrunk the most, so it needs the widest."""
    first_step, span = spec.two_steps or spec, _BLOCK + 2 * _REACH[spec.interpolation]
    widest = size * span // [first_step.width, first_step.height]
    if spec.fit is Fit.PAD:
        # Both sides shrink as much as the one that must shrink more.
        widest = widest.at_least(widest[_SWAPPED])
    return (widest.at_least(span) + 2).at_most(size)


def _resized(spec: InputSpec, lines: Value, placement: _Placement, side: _Side, outputs: int) -> tuple[Value, Value]:
    """Return (side, N) lines as float32 (outputs, N) in whole levels, and (outputs, 1) that is false for padding."""
    number = np.arange(outputs)[:, None] - (outputs - placement.shown) // 2
    kept = number.at_least(0).at_most(placement.shown - 1)
    uncut = kept + placement.cut
    place = _window(spec, placement, side, uncut[np.arange(outputs) // _BLOCK * _BLOCK])
    weights = _weights(spec, placement, side, uncut, place)
    sources = (place.as_int() + side.corner).at_most(side.pixels - 1)
    # One product for all blocks takes twice as long, since its operands no longer fit the cache.
    blocks = [
        op("Slice", weights, [first], [first + _BLOCK], [0]) @ lines[sources[first]].as_float()
        for first in range(0, outputs, _BLOCK)
    ]
    return op("Clip", op("Floor", op("Concat", *blocks, axis=0) + 0.5), 0.0, 255.0), number.equals(kept)


def _window(spec: InputSpec, placement: _Placement, side: _Side, number: Value) -> Value:
    """Return (N, window) places in the field of view, from the first that each of (N, 1) resized pixels may need."""
    scale = placement.length.as_float() / placement.resized.as_float()
    first = op("Floor", (number.as_float() + 0.5) * scale - scale.at_least(1) * _REACH[spec.interpolation])
    return (first + placement.start.as_float()).at_least(0) + places(side.window)


def _exact_weights(spec: InputSpec, placement: _Placement, side: _Side, number: Value, place: Value) -> Value:
    """Return the weight of each `place` of a window in the resized pixels that have these (N, 1) numbers."""
    # A centre's whole part is found in integers: far into a large frame, float32 has few digits left for the rest.
    above, below = (number * 2 + 1) * placement.length, placement.resized * 2
    centre, rest = placement.start + above // below, above % below
    if spec.interpolation is Interpolation.NEAREST:
        # Pillow adds up its steps in doubles, and may stop short of a centre that lies on a pixel's edge.
        count = input_spec.MAX_RESIZED_SIDE if spec.two_steps else max(spec.height, spec.width)
        drift = walk_residues(placement.start, placement.length, placement.resized, count)
        short = (drift[number.at_most(count - 1)] < 0) & rest.equals(0) & (number < count)
        return place.equals((centre - short.as_int()).as_float()).as_float()
    apart = place - centre.as_float() + (placement.resized - rest).as_float() / below.as_float()
    distance = op("Abs", apart) / (placement.length.as_float() / placement.resized.as_float()).at_least(1)
    weights = _FILTERS[spec.interpolation](distance) * (place < side.field.as_float()).as_float()
    return weights / op("ReduceSum", weights, [1])


def _weights(spec: InputSpec, placement: _Placement, side: _Side, number: Value, place: Value) -> Value:
    """Return `_exact_weights`, rounded to as many bits as the resizing library keeps."""
    weights, unit = _exact_weights(spec, placement, side, number, place), place.constant(2.0**_PILLOW_BITS)
    if spec.two_steps and spec.two_steps.as_tensor and spec.interpolation in tensor_resize.FILTERS:
        # The largest weight must fit an int16. It is often at an edge, which may have been cut off.
        ends = (placement.resized - 1) * [[0], [1]]
        at_ends = _exact_weights(spec, placement, side, ends, _window(spec, placement, side, ends))
        largest, units = weights.max().at_least(at_ends.max()), 2.0 ** np.arange(_PILLOW_BITS + 1)
        unit = ((largest * units < 2**15 - 0.5).as_float() * units).max()
    return op("Floor", weights * unit + 0.5) / unit


def _triangle(x: Value) -> Value:
    return (1 - x).at_least(0)


def _cubic(x: Value) -> Value:
    """Keys' cubic with a = -0.5. Each of its two pieces is 0 at the ends to which its distance is clipped."""
    near, far = x.at_most(1), 2 - op("Clip", x, 1.0, 2.0)
    return (near * 1.5 - 2.5) * (near * near) + 1 + (far - 1) * 0.5 * (far * far)


def _lanczos(x: Value) -> Value:
    angle = op("Clip", x, 1e-6, 3.0) * math.pi
    return op("Sin", angle) * op("Sin", angle / 3) / (angle * angle) * 3 * (x < 3).as_float()


_FILTERS = {Interpolation.BILINEAR: _triangle, Interpolation.BICUBIC: _cubic, Interpolation.LANCZOS: _lanczos}
