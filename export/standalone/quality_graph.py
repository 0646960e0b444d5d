"""`decision.quality` and the field of view's mask, as operators that TensorRT accepts too."""

import math

import numpy as np
from onnx import TensorProto

from edge_uq.decision import quality
from edge_uq.export.graph.editing import Builder
from edge_uq.imaging import field_of_view
from edge_uq.imaging.input_spec import InputSpec, Surround

# The four second differences, as kernels.
_BENDS = np.zeros((4, 3, 3), np.float32)
_BENDS[:, 1, 1] = -2
_BENDS[0, 1, ::2] = _BENDS[1, ::2, 1] = _BENDS[2, (0, 2), (0, 2)] = _BENDS[3, (0, 2), (2, 0)] = 1


def add_quality(op: Builder, spec: InputSpec) -> tuple[dict[str, str], str]:
    """Return the score of each check that needs only the input image, and the highest level. Each is (1,)."""
    planes = op(
        "Reshape", op("Transpose", op("Cast", "square", to=TensorProto.FLOAT), perm=[2, 0, 1]), [1, 3, *spec.shape[:2]]
    )
    darkest, brightest = (op(kind, planes, [1]) for kind in ("ReduceMin", "ReduceMax"))
    field = _field_mask(op, spec, darkest, brightest)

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

    green, cell = op("Gather", planes, [1], axis=1), quality.lesion_cell(spec)
    inner = op("Slice", _flag(op, "Greater", pooled(field, 2), 0.999), [1, 1], [-1, -1], [2, 3])
    bends = op("Abs", op("Conv", pooled(green, 2), _BENDS[:, None]))
    cells, inside = pooled(green, cell), _flag(op, "Greater", pooled(field, cell), 0.999)
    depth = op("Mul", op("Sub", mean_inside(cells, inside), cells), inside)
    contrast = op("Min", op("Mul", highest(depth), 0.5), float(quality.MAX_LESION_CONTRAST))
    scores = {
        "too-dark": op("Neg", op("ReduceMean", mean_inside(planes, field))),
        "too-bright": op("ReduceMean", mean_inside(_flag(op, "GreaterOrEqual", planes, quality.CLIPPED), field)),
        "glare": mean_inside(_flag(op, "GreaterOrEqual", darkest, quality.WHITE), field),
        "blurred": op("Neg", op("ReduceMin", mean_inside(bends, inner))),
        "small-lesion": op(
            "Mul", op("Sqrt", total(_flag(op, "Greater", depth, contrast))), -2 * cell / math.sqrt(math.pi)
        ),
    }
    return scores, highest(op("Mul", brightest, field))


def _flag(op: Builder, comparison: str, values: str, limit: str | float) -> str:
    return op("Cast", op(comparison, values, limit if isinstance(limit, str) else float(limit)), to=TensorProto.FLOAT)


def _field_mask(op: Builder, spec: InputSpec, darkest: str, brightest: str) -> str:
    """Return `field_of_view.field_mask` as (1, 1, height, width), with ones where that gives None."""
    if spec.surround is Surround.IGNORE:
        return op("Identity", np.ones((1, 1, spec.height, spec.width)))

    def if_in_a_corner(plain: str) -> str:
        corners = op("Gather", op("Gather", plain, [0, spec.height - 1], axis=2), [0, spec.width - 1], axis=3)
        return op("Mul", plain, op("ReduceMax", corners))

    black = if_in_a_corner(_flag(op, "LessOrEqual", brightest, field_of_view.BLACK))
    content = op(
        "Sub", 1.0, op("Max", black, if_in_a_corner(_flag(op, "GreaterOrEqual", darkest, field_of_view.WHITE)))
    )
    # A product with a triangle of ones counts the content between each pixel and one edge.
    across, down = np.tri(spec.width), np.tri(spec.height)
    from_a_side = op("Min", op("MatMul", content, across), op("MatMul", content, across.T))
    from_an_end = op("Min", op("MatMul", down, content), op("MatMul", down.T, content))
    surround, margin = _flag(op, "Less", op("Max", from_a_side, from_an_end), 0.5), field_of_view.MARGIN
    inside = op("Sub", 1.0, op("MaxPool", surround, kernel_shape=[2 * margin + 1] * 2, pads=[margin] * 4))
    return op("Max", inside, _flag(op, "Less", op("ReduceMean", inside), field_of_view.MIN_FIELD_SHARE))
