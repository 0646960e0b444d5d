"""`decision.quality`, as operators that TensorRT accepts too."""

import math
from typing import cast

import numpy as np

from edge_uq.decision import quality
from edge_uq.export.standalone.field_graph import field_mask
from edge_uq.export.standalone.framing_graph import Framed
from edge_uq.export.standalone.values import Value, op
from edge_uq.imaging.input_spec import InputSpec

_DIRECTIONS = np.array([(0, 1), (1, 0), (1, 1), (1, -1)])


class Picture:
    """`quality.Picture`, in which a number is (1,) and a channel is (1, 1, height, width)."""

    def __init__(self, image: Framed, spec: InputSpec) -> None:
        self.levels, self.channels = image.planes, [op("Gather", image.planes, [one], axis=1) for one in range(3)]
        self.field, self._spec = field_mask(self.channels, spec), spec
        self.darkest = op("Min", *self.channels)
        self.fine_detail = self.detail(quality.FINE_CELL)
        self.aspect, self.magnification = image.frame.max() / image.frame.min(), image.magnification
        # Only the host sees a JPEG's tables. It gets their limit as the output `jpeg_limit`.
        self.jpeg_step = image.frame.constant([0.0])

    def mean(self, values: Value) -> Value:
        return _mean_inside(values.as_float(), self.field).mean()

    def detail(self, cell: int) -> Value:
        last = np.array([self._spec.height, self._spec.width]) // cell - 1
        if last.min() < 2:
            return self.levels.constant(np.zeros(len(_DIRECTIONS)))

        def shifted(values: Value, step: np.ndarray | int) -> Value:
            return op("Slice", values, np.ones(2, int) + step, last + step, [2, 3])

        cells, inside = self._cells(cell)
        pairs = op("Concat", *(shifted(cells, step) + shifted(cells, -step) for step in _DIRECTIONS), axis=1)
        return _mean_inside(op("Abs", pairs - 2 * shifted(cells, 0)), shifted(inside, 0))

    def lesion_span(self) -> Value:
        cell = quality.lesion_cell(self._spec)
        cells, inside = self._cells(cell)
        depth = (_mean_inside(cells, inside) - cells) * inside
        contrast = (depth.max() / 2).at_most(quality.MAX_LESION_CONTRAST)
        return 2 * cell * op("Sqrt", (depth > contrast).as_float().sum() / math.pi)

    def _cells(self, cell: int) -> tuple[Value, Value]:
        def pooled(plane: Value) -> Value:
            return op("AveragePool", plane, kernel_shape=[cell, cell], strides=[cell, cell])

        return pooled(self.channels[1]), (pooled(self.field) > 0.999).as_float()


def quality_scores(image: Framed, spec: InputSpec) -> dict[str, Value]:
    """Return the scores of `quality.by_name`, each as (1,)."""
    picture = Picture(image, spec)
    scores = {name: check.measure(cast(quality.Picture, picture)) for name, check in quality.CHECKS.items()}
    return scores | {quality.HIGHEST: (picture.levels * picture.field).max()}


def _mean_inside(values: Value, inside: Value) -> Value:
    """Return the mean of each channel, as (channels,)."""
    return op("ReduceSum", values * inside, [0, 2, 3], keepdims=0) / inside.sum().at_least(1)
