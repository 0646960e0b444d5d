"""`decision.quality`, as operators that TensorRT accepts too."""

import math

import numpy as np

from edge_uq.decision import quality
from edge_uq.export.graph.editing import Builder, flag
from edge_uq.export.standalone.field_graph import field_mask
from edge_uq.export.standalone.framing_graph import Framed
from edge_uq.imaging.input_spec import InputSpec

_DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))


def add_quality(op: Builder, image: Framed, spec: InputSpec) -> tuple[dict[str, str], str]:
    """Return the score of each check but `heavily-compressed`, and the highest level. Each is (1,)."""
    planes = image.planes
    channels = op.several("Split", 3, planes, axis=1, num_outputs=3)
    darkest, brightest = op("Min", *channels), op("Max", *channels)
    field = field_mask(op, spec, channels)

    def total(values: str) -> str:
        return op("ReduceSum", op("Reshape", values, [-1]))

    def highest(values: str) -> str:
        return op("ReduceMax", op("Reshape", values, [-1]))

    def mean_inside(values: str, inside: str) -> str:
        """Return the mean of each channel, as (channels,)."""
        return op(
            "Div", op("ReduceSum", op("Mul", values, inside), [0, 2, 3], keepdims=0), op("Max", total(inside), 1.0)
        )

    def pooled(values: str, cell: int) -> str:
        return op("AveragePool", values, kernel_shape=[cell, cell], strides=[cell, cell])

    def detail(cell: int) -> str:
        """Return the cells' mean second difference in each direction, as (4,)."""
        if min(spec.height, spec.width) < 3 * cell:
            return op("Identity", np.zeros(len(_DIRECTIONS)))
        cells, last = pooled(green, cell), np.array([spec.height, spec.width]) // cell - 1

        def shifted(values: str, step: np.ndarray) -> str:
            return op("Slice", values, 1 + step, last + step, [2, 3])

        steps, still = np.array(_DIRECTIONS), np.zeros(2, int)
        pairs = op("Concat", *(op("Add", shifted(cells, step), shifted(cells, -step)) for step in steps), axis=1)
        bends = op("Abs", op("Sub", pairs, op("Mul", shifted(cells, still), 2.0)))
        return mean_inside(bends, shifted(flag(op, "Greater", pooled(field, cell), 0.999), still))

    green, cell = channels[1], quality.lesion_cell(spec)
    fine, coarse = detail(2), detail(4)
    cells, inside = pooled(green, cell), flag(op, "Greater", pooled(field, cell), 0.999)
    depth = op("Mul", op("Sub", mean_inside(cells, inside), cells), inside)
    contrast = op("Min", op("Mul", highest(depth), 0.5), float(quality.MAX_LESION_CONTRAST))
    aspect = op("Div", op("ReduceMax", image.frame), op("ReduceMin", image.frame))
    scores = {
        "too-dark": op("Neg", op("ReduceMean", mean_inside(planes, field))),
        "too-bright": op("ReduceMean", mean_inside(flag(op, "GreaterOrEqual", planes, quality.CLIPPED), field)),
        "glare": mean_inside(flag(op, "GreaterOrEqual", darkest, quality.WHITE), field),
        "blurred": op("Neg", op("ReduceMin", fine)),
        "small-lesion": op(
            "Mul", op("Sqrt", total(flag(op, "Greater", depth, contrast))), -2 * cell / math.sqrt(math.pi)
        ),
        "low-resolution": image.magnification,
        "too-elongated": aspect,
        "too-square": op("Neg", aspect),
        "soft": op("Neg", op("ReduceMin", op("Div", fine, op("Add", coarse, quality.FLAT)))),
    }
    return scores, highest(op("Mul", brightest, field))
